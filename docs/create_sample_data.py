"""Write the synthetic datasets that the manual's examples use: python docs/create_sample_data.py DIRECTORY"""

import argparse
import json
import logging
import shutil
import tempfile
from pathlib import Path

from labelsets import Dataset
from labelsets.convert import convert
from labelsets.data.synthetic import draw_shapes

IMAGE_COUNT = 30
# The shapes that each dataset labels, and its names for them. The other shapes in its images are unlabeled.
CLASS_NAMES = {
    "coco": {"circle": "circle", "square": "square", "triangle": "triangle"},
    "voc": {"circle": "Circles", "star": "star"},
    "yolo": {"square": "box", "cross": "cross", "corner": "corner"},
}


def draw_partial_dataset(name: str, image_directory: Path, seed: int) -> Dataset:
    dataset = draw_shapes(image_directory, IMAGE_COUNT, seed=seed)
    return dataset.rename_classes([CLASS_NAMES[name].get(shape) for shape in dataset.classes])


def save_standard_coco(dataset: Dataset, path: Path) -> None:
    """Save `dataset` without the label set fields, as another tool would."""
    dataset.save(path)
    document = json.loads(path.read_bytes())
    for image in document["images"]:
        del image["source"], image["label_set"]
    path.write_text(json.dumps({key: document[key] for key in ("categories", "images", "annotations")}))


def create_sample_data(directory: Path) -> None:
    directory.mkdir(parents=True)
    image_directory = directory / "images"
    save_standard_coco(draw_partial_dataset("coco", image_directory, seed=1), directory / "coco.json")
    for seed, name in enumerate(("voc", "yolo"), 2):
        with tempfile.TemporaryDirectory() as temporary_directory:
            convert(draw_partial_dataset(name, Path(temporary_directory), seed), name, directory / name)
        (directory / name / "labelsets.json").unlink()  # as if another tool had exported it
    save_standard_coco(draw_shapes(image_directory, 3 * IMAGE_COUNT, seed=4), directory / "shapes.json")
    validation = draw_shapes(image_directory, 2 * IMAGE_COUNT, seed=5)
    save_standard_coco(validation, directory / "val.json")
    shutil.copy(validation.image_path(0), directory / "yolo/images/train/copy.png")  # a leak for `check` to find
    shutil.copy(draw_shapes(directory / "photos", 3, seed=6).image_path(0), directory / "photo.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="The directory to create.")
    output_directory = parser.parse_args().directory
    if output_directory.exists():
        parser.error(f"{output_directory} already exists")
    logging.disable(logging.WARNING)  # convert reports that it skips masks, which is intended here
    create_sample_data(output_directory)
    logging.disable(logging.NOTSET)
