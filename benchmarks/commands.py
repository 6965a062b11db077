"""Time each command as a process, and as a Python call that includes loading DATA but not the imports.

    python benchmarks/commands.py DATA [--model RUN] [--jobs stats check]

`merge` and `match` receive DATA twice, and `eval` scores the ground truth boxes. `check` and `yolo` need the images.
With a detector as --model, the commands that use a model are timed. `complete` receives a disjoint split of DATA.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from labelsets import engine, load
from labelsets.check import check
from labelsets.convert import convert
from labelsets.evaluation import Detections, evaluate, read_results, write_results
from labelsets.match import match
from labelsets.report import analyze
from labelsets.split import split
from labelsets.stats import stats
from labelsets.weaken import weaken


def evaluate_results(dataset_path: Path, results_path: Path) -> None:
    ground_truth = load(dataset_path)
    evaluate(ground_truth, read_results(results_path, ground_truth))


# For each job: the command line, and the equivalent call on the paths DATA, OUT and, in MODEL_JOBS, RUN.
JOBS = {
    "stats": ("stats DATA", lambda path, _: stats(load(path))),
    "check": ("check DATA", lambda path, _: check(load(path))),
    "match": ("match DATA DATA --spelling-only", lambda path, _: match(path, path, spelling_only=True)),
    "merge": ("merge DATA DATA -o OUT", lambda path, output: load(path, path).save(output)),
    "split": ("split DATA --mode overlap -o OUT", lambda path, output: split(load(path), mode="overlap").save(output)),
    "weaken": ("weaken DATA --to boxes -o OUT", lambda path, output: weaken(load(path), "boxes").save(output)),
    "lvis": ("convert DATA --to lvis -o OUT", lambda path, output: convert(load(path), "lvis", output)),
    "yolo": ("convert DATA --to yolo -o OUT", lambda path, output: convert(load(path), "yolo", output)),
    "eval": ("eval DATA --results OUT", evaluate_results),
}
MODEL_JOBS = {
    "predict": (
        "predict RUN DATA -o OUT",
        lambda path, output, run: engine.load_model(run).predict_files([path], output),
    ),
    "score": ("eval DATA --model RUN", lambda path, _, run: engine.load_model(run).evaluate(load(path))),
    "complete": (
        "complete DATA --model RUN -o OUT",
        lambda path, output, run: engine.complete(load(path), engine.load_model(run)).data.save(output),
    ),
    "analyze": (
        "analyze RUN DATA --no-umap -o OUT",
        lambda path, output, run: analyze(run, load(path), output, umap=False),
    ),
}


def write_ground_truth_as_results(dataset_path: Path, output_path: Path) -> None:
    ground_truth = load(dataset_path)
    objects = ground_truth.objects
    detections = Detections(
        classes=ground_truth.classes,
        image=objects.image,
        label=objects.label,
        box=objects.box,
        score=np.ones(len(objects)),
    )
    write_results(detections, ground_truth, output_path)


def time_python_process(*arguments: object) -> float:
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode and "Faults:" not in process.stdout:  # `check` exits with 1 if it reports faults
        sys.exit(process.stderr)
    return time.perf_counter() - start


def time_job(job: str, dataset_path: Path, run_directory: Path | None, as_command: bool) -> float:
    command, call = (JOBS | MODEL_JOBS)[job]
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory) / "out.json"
        if job == "eval":
            write_ground_truth_as_results(dataset_path, output_path)
        if job == "complete":
            split(load(dataset_path), mode="disjoint").save(dataset_path := Path(directory) / "split")
        if as_command:
            paths = {"DATA": dataset_path, "OUT": output_path, "RUN": run_directory}
            return time_python_process("-m", "labelsets.cli", *(paths.get(word, word) for word in command.split()))
        if job in MODEL_JOBS:
            call = partial(call, run=run_directory)
            engine.load_model(run_directory)  # so that its imports are not timed
        start = time.perf_counter()
        call(dataset_path, output_path)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, metavar="DATA")
    parser.add_argument("--model", type=Path, metavar="RUN")
    parser.add_argument("--jobs", nargs="+", choices=JOBS | MODEL_JOBS)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each job; the fastest is reported")
    args = parser.parse_args()
    startup_commands = ("-m", "labelsets.cli", "--help"), ("-c", "import click, numpy")
    startup_times = [[time_python_process(*command) for command in startup_commands] for _ in range(10)]
    print("--help {:.3f} s; importing click and numpy {:.3f} s".format(*np.min(startup_times, axis=0)))
    for job in args.jobs or (MODEL_JOBS if args.model else JOBS):
        times = [
            min(time_job(job, args.dataset, args.model, as_command) for _ in range(args.repeats))
            for as_command in (True, False)
        ]
        print("{:9}command {:6.2f} s   call {:6.2f} s".format(job, *times), flush=True)


if __name__ == "__main__":
    main()
