"""Time stats, split and merge as processes, and compare them with hotcoco and pycocotools.

    python benchmarks/large_files.py train.json other.json

The two COCO files must have the same categories, or hotcoco will not merge them. hotcoco has no split by class, so its
workload is smaller: it filters to every second class, and writes one file.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HOTCOCO_IMPORTS = "import sys; from hotcoco import COCO; "
PROGRAMS = {
    "stats": {
        "labelsets": ["-m", "labelsets.cli", "stats", "{first}"],
        "hotcoco": ["-c", HOTCOCO_IMPORTS + "COCO(sys.argv[1]).stats()", "{first}"],
    },
    "split": {
        "labelsets": ["-m", "labelsets.cli", "split", "{first}", "--mode", "overlap", "-o", "{output}"],
        "hotcoco": [
            "-c",
            HOTCOCO_IMPORTS + "coco = COCO(sys.argv[1]);"
            "coco.filter(cat_ids=sorted(coco.get_cat_ids())[::2]).save(sys.argv[2])",
            *("{first}", "{output}"),
        ],
    },
    "merge": {
        "labelsets": ["-m", "labelsets.cli", "merge", "{first}", "{second}", "-o", "{output}"],
        "hotcoco": [
            "-c",
            HOTCOCO_IMPORTS + "COCO.merge([COCO(sys.argv[1]), COCO(sys.argv[2])]).save(sys.argv[3])",
            *("{first}", "{second}", "{output}"),
        ],
    },
    "load": {"pycocotools": ["-c", "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])", "{first}"]},
}


def measure_process(arguments: list[str], first_path: Path, second_path: Path) -> tuple[float, float]:
    """Return the duration of one process in seconds, and its peak memory in GB."""
    with tempfile.TemporaryDirectory(dir=first_path.parent) as directory:
        paths = {"{first}": first_path, "{second}": second_path, "{output}": Path(directory) / "out.json"}
        command = [sys.executable, *(str(paths.get(argument, argument)) for argument in arguments)]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first_path", type=Path)
    parser.add_argument("second_path", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each tool; the fastest is reported")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()

    for job in args.jobs:
        tools = [tool for tool in PROGRAMS[job] if tool == "labelsets" or not args.no_peers]
        measurements = [
            [measure_process(PROGRAMS[job][tool], args.first_path, args.second_path) for tool in tools]
            for _ in range(args.repeats)
        ]
        fastest = dict(zip(tools, map(min, zip(*measurements, strict=True)), strict=True))
        for tool, (seconds, peak_gb) in fastest.items():
            ratio = f"{seconds / fastest['labelsets'][0]:6.2f}× labelsets' time" if "labelsets" in fastest else ""
            print(f"{job:6} {tool:12} {seconds:6.2f} s {peak_gb:6.2f} GB {ratio}", flush=True)


if __name__ == "__main__":
    main()
