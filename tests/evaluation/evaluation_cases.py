"""Small ground truth datasets and detections for the evaluation tests."""

import json
from dataclasses import replace

import numpy as np
from pycocotools import mask as rle

from labelsets import load
from labelsets.data.taxonomy import SourceClasses
from labelsets.evaluation import Detections

BOX_A, BOX_B, BOX_C = [10, 10, 40, 40], [100, 100, 40, 40], [10, 150, 30, 30]  # disjoint
IMAGE_SIZE = 256


def make_diamond(box):
    x, y, w, h = box
    return [[x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]]


def encode_diamond(box):
    mask = rle.merge(rle.frPyObjects(make_diamond(box), IMAGE_SIZE, IMAGE_SIZE))
    return {"size": mask["size"], "counts": mask["counts"].decode()}


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def load_ground_truth(directory, classes, images, objects, category=(), **header):
    """Write and load ground_truth.json. `images` are extra fields, and `objects` are (image, class, box[, fields])."""
    document = {
        "categories": [{"id": id_, "name": name, **dict(category)} for id_, name in enumerate(classes, 1)],
        "images": [
            {"id": id_, "file_name": f"a{id_}.jpg", "width": IMAGE_SIZE, "height": IMAGE_SIZE, **fields}
            for id_, fields in enumerate(images)
        ],
        "annotations": [
            {"id": id_, "image_id": image, "category_id": classes.index(name) + 1, "bbox": box, **dict(*fields)}
            for id_, (image, name, box, *fields) in enumerate(objects, 1)
        ],
        **header,
    }
    return load(write_json(directory / "ground_truth.json", document), role="val")


def make_detections(classes, rows, with_masks=False):
    """Each of `rows` is (image, class, box), in order of descending score."""
    return Detections(
        classes=tuple(classes),
        image=np.array([row[0] for row in rows], int),
        label=np.array([classes.index(row[1]) for row in rows], int),
        box=np.array([row[2] for row in rows], np.float32).reshape(-1, 4),
        score=np.linspace(0.9, 0.1, len(rows), dtype=np.float32),
        masks=[encode_diamond(row[2]) for row in rows] if with_masks else None,
    )


def make_perfect_detections(dataset):
    objects = dataset.objects
    scores = np.linspace(0.9, 0.5, len(objects))
    return Detections(classes=dataset.classes, image=objects.image, label=objects.label, box=objects.box, score=scores)


def with_renames(detections, **renames):
    return replace(detections, sources=(SourceClasses("training", tuple(renames), renames),))
