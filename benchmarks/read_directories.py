"""Time reading large VOC and YOLO directories as processes, in labelsets, supervision, globox and hotcoco.

    python benchmarks/read_directories.py make VOC_DIRECTORY WORK --files 100000
    python benchmarks/read_directories.py time WORK --peers PYTHON

`make` repeats the annotations of a real VOC dataset under new names, and hard-links their images. `PYTHON` is an
interpreter that has the other three tools. Every reader returns boxes in pixels, so the YOLO readers also
read each image's size.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from xml.etree import ElementTree

# Each program prints its object count, to verify that they all read the same annotations.
READERS = {
    "voc": {
        "labelsets": "import labelsets; print(len(labelsets.load('voc').objects))",
        "hotcoco": "import hotcoco; print(len(hotcoco.COCO.from_voc('voc').get_ann_ids()))",
        "globox": "import globox; print(globox.AnnotationSet.from_pascal_voc('voc/Annotations').nb_boxes())",
        "supervision": "import supervision as sv;"
        "dataset = sv.DetectionDataset.from_pascal_voc('voc/JPEGImages', 'voc/Annotations');"
        "print(sum(map(len, dataset.annotations.values())))",
    },
    "yolo": {
        "labelsets": "import labelsets; print(len(labelsets.load('yolo/data.yaml').objects))",
        "hotcoco": "import hotcoco;"
        "print(len(hotcoco.COCO.from_yolo('yolo/labels', images_dir='yolo/images').get_ann_ids()))",
        "globox": "import globox;"
        "print(globox.AnnotationSet.from_yolo_v5('yolo/labels', image_folder='yolo/images').nb_boxes())",
        "supervision": "import supervision as sv;"
        "dataset = sv.DetectionDataset.from_yolo('yolo/images', 'yolo/labels', 'yolo/data.yaml');"
        "print(sum(map(len, dataset.annotations.values())))",
    },
}


def make_datasets(source: Path, work_directory: Path, file_count: int) -> None:
    for subdirectory in ("originals", "voc/Annotations", "voc/JPEGImages", "yolo/labels", "yolo/images"):
        (work_directory / subdirectory).mkdir(parents=True)
    label_by_name: dict[str, int] = {}
    samples = []
    for xml_path in sorted(source.glob("Annotations/*.xml")):
        stem = xml_path.stem
        image_path = shutil.copyfile(source / f"JPEGImages/{stem}.jpg", work_directory / f"originals/{stem}.jpg")
        samples.append((stem, xml_path.read_text(), convert_to_yolo(xml_path, label_by_name), image_path))
    for index, (stem, xml, yolo_labels, image_path) in enumerate(islice(cycle(samples), file_count)):
        name = f"{index:07}"
        (work_directory / f"voc/Annotations/{name}.xml").write_text(xml.replace(f"{stem}.jpg", f"{name}.jpg"))
        (work_directory / f"yolo/labels/{name}.txt").write_text(yolo_labels)
        os.link(image_path, work_directory / f"voc/JPEGImages/{name}.jpg")
        os.link(image_path, work_directory / f"yolo/images/{name}.jpg")
    names_yaml = f"nc: {len(label_by_name)}\nnames: [{', '.join(label_by_name)}]\n"
    (work_directory / "yolo/data.yaml").write_text(f"train: images\n{names_yaml}")
    (work_directory / "yolo/labels/data.yaml").write_text(names_yaml)  # hotcoco reads it from the label directory


def convert_to_yolo(xml_path: Path, label_by_name: dict[str, int]) -> str:
    """Return the YOLO labels for a VOC file, and add its new classes to `label_by_name`."""
    root = ElementTree.parse(xml_path).getroot()
    width, height = (float(root.findtext(f"size/{tag}", "")) for tag in ("width", "height"))
    lines = []
    for element in root.findall("object"):
        x0, y0, x1, y1 = (float(element.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax"))
        box = ((x0 - 1 + x1) / 2 / width, (y0 - 1 + y1) / 2 / height, (x1 - x0 + 1) / width, (y1 - y0 + 1) / height)
        label = label_by_name.setdefault(element.findtext("name", ""), len(label_by_name))
        lines.append(f"{label} {' '.join(f'{value:.6f}' for value in box)}\n")
    return "".join(lines)


def measure_process(interpreter: str, code: str, work_directory: Path) -> tuple[float, float, str]:
    """Return the duration in seconds, the peak memory of the largest process in MB, and the standard output."""
    start = time.perf_counter()
    with subprocess.Popen([interpreter, "-c", code], cwd=work_directory, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output.strip() or "failed"


def compare_readers(
    work_directory: Path, peer_interpreter: str, formats: list[str], tools: list[str], repeat_count: int
) -> None:
    for format_name in formats:
        baseline_seconds = None
        for tool in tools:
            interpreter, code = sys.executable if tool == "labelsets" else peer_interpreter, READERS[format_name][tool]
            measurements = [measure_process(interpreter, code, work_directory) for _ in range(repeat_count)]
            seconds, peak_mb, object_count = min(measurements)
            baseline_seconds = baseline_seconds or seconds
            timing = f"{seconds:7.2f} s{seconds / baseline_seconds:7.1f}×"
            print(f"{format_name:5}{tool:12}{timing}{peak_mb:7.0f} MB  {object_count} objects", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True)
    make_parser, time_parser = subparsers.add_parser("make"), subparsers.add_parser("time")
    make_parser.add_argument("source", type=Path)
    make_parser.add_argument("work_directory", type=Path)
    make_parser.add_argument("--files", type=int, default=100_000)
    time_parser.add_argument("work_directory", type=Path)
    time_parser.add_argument(
        "--peers", type=lambda name: Path(shutil.which(name) or name).absolute(), default=sys.executable
    )
    time_parser.add_argument("--formats", nargs="+", default=list(READERS))
    time_parser.add_argument("--tools", nargs="+", default=list(READERS["voc"]))
    time_parser.add_argument("--repeats", type=int, default=3, help="runs of each tool; the fastest is reported")
    args = parser.parse_args()
    if args.command == "make":
        make_datasets(args.source, args.work_directory, args.files)
    else:
        compare_readers(args.work_directory, args.peers, args.formats, args.tools, args.repeats)
