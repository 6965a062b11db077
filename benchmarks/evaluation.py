"""Time box AP in labelsets and pycocotools, both as a process and without the imports.

python benchmarks/evaluation.py GROUND_TRUTH.json RESULTS.json
"""

import json
import os
import subprocess
import sys
import time

# For each tool: its imports, and the timed code, which assigns `ap`.
PROGRAMS = {
    "labelsets": (
        "from labelsets import load; from labelsets.evaluation import evaluate, read_results",
        "gt = load(sys.argv[1], role='val'); ap = evaluate(gt, read_results(sys.argv[2], gt)).bbox.AP",
    ),
    "pycocotools": (
        "from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval",
        "gt = COCO(sys.argv[1]); evaluator = COCOeval(gt, gt.loadRes(sys.argv[2]), 'bbox');"
        "evaluator.evaluate(); evaluator.accumulate(); evaluator.summarize(); ap = evaluator.stats[0]",
    ),
}


def measure_program(imports: str, timed_code: str, paths: list[str]) -> tuple[float, float, float, float]:
    """Return the AP, the seconds spent in `timed_code`, the seconds of the process, and its peak memory in GB."""
    print_code = "print(json.dumps([ap, time.perf_counter() - start]))"
    code = f"import json, sys, time; {imports}; start = time.perf_counter(); {timed_code}; {print_code}"
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code, *paths], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        ap, call_seconds = json.loads(process.stdout.readlines()[-1])
        usage = os.wait4(process.pid, 0)[2]
    return ap, call_seconds, time.perf_counter() - start, usage.ru_maxrss / 1e6


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    measurements = {tool: measure_program(*program, sys.argv[1:]) for tool, program in PROGRAMS.items()}
    for tool, (ap, call_seconds, process_seconds, peak_gb) in measurements.items():
        print(f"{tool:12} AP {ap:.12f}  call {call_seconds:6.2f} s  process {process_seconds:6.2f} s  {peak_gb:.2f} GB")
    candidate, baseline = measurements.values()
    print(f"{baseline[1] / candidate[1]:.0f}× faster, or {baseline[2] / candidate[2]:.0f}× as a process")
