"""Small COCO documents for tests, and summaries of a dataset as built-in Python values."""

import json
from collections import Counter
from pathlib import Path

from PIL import Image

ANIMALS = ("cat", "dog", "cow", "hen", "owl", "fox", "elk", "ram", "yak", "bee", "ant")


def make_document(classes=("cat", "dog"), objects=(("a.png", "cat"), ("b.png", "dog")), images=None, **fields):
    """A clean COCO document. Each object is (file name, class) or (file name, class, box)."""
    names = list(images or dict.fromkeys(name for name, *_ in objects))
    annotations = []
    for n, (name, label, *box) in enumerate(objects):
        x, y, w, h = box[0] if box else (2 + 9 * (n % 6), 2 + 9 * (n // 6 % 4), 8, 8)
        ids = {"id": n + 1, "image_id": names.index(name) + 1, "category_id": list(classes).index(label) + 1}
        annotations.append({**ids, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
    return {
        "info": {},
        "licenses": [],
        "images": [{"id": n, "file_name": name, "width": 64, "height": 48} for n, name in enumerate(names, 1)],
        "annotations": annotations,
        "categories": [{"id": n, "name": name} for n, name in enumerate(classes, 1)],
        **fields,
    }


def write_document(path, content, with_images=False):
    """Save a document and, with `with_images`, its images in the same directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), "utf-8")
    for image in content["images"] if with_images else ():
        Image.new("L", (64, 48)).save(path.parent / image["file_name"])
    return path


def save_and_parse(dataset, path):
    dataset.save(path)
    return json.loads(path.read_bytes())


def make_random_document(rng, prefix="", label_sets=False):
    """Up to 11 classes, so that C⁺ spans two bytes. With `label_sets`, C⁺ differs from image to image."""
    classes = rng.sample(ANIMALS, rng.randint(3, len(ANIMALS)))
    images = [f"{prefix}{n}.png" for n in range(rng.randint(5, 9))]
    objects = [(rng.choice(images), rng.choice(classes)) for _ in range(rng.randint(1, 20))]
    content = make_document(classes, objects, images)
    if label_sets:
        sets = [{"name": f"{prefix}set{n}", "classes": rng.sample(classes, rng.randint(1, 3))} for n in range(2)]
        content |= {"labelsets_format": 1, "label_sets": sets}
        for image in content["images"]:
            image["label_set"] = rng.choice(sets)["name"]
            if rng.random() < 0.4:
                image_classes = rng.sample(classes, rng.randint(1, len(classes)))
                image |= {"annotated_classes": image_classes[1:], "incomplete_classes": image_classes[:1]}
    return content


def compute_expected_summary(content):
    """Compute the result of `summarize_dataset` from a document, by docs/format.md and without the library."""
    name_of = {category["id"]: category["name"] for category in content["categories"]}
    sets = {entry["name"]: entry["classes"] for entry in content.get("label_sets", ())}
    result = {}
    for image in content["images"]:
        annotations = [a for a in content["annotations"] if a["image_id"] == image["id"]]
        objects = Counter((name_of[a["category_id"]], *a["bbox"]) for a in annotations)
        annotated = set(image.get("annotated_classes", sets.get(image.get("label_set"), name_of.values())))
        present = {label for label, *_ in objects} | set(image.get("incomplete_classes", ()))
        result[image["file_name"]] = annotated, present - annotated, objects
    return result


def summarize_dataset(dataset):
    """Each image's C⁺, incomplete classes and objects, by file name."""
    result = {}
    for row, name in enumerate(dataset.images.file_name.tolist()):
        objects = dataset.objects[dataset.objects.image == row]
        boxes = zip(objects.label, objects.box.round(2).tolist(), strict=True)
        masks = dataset.annotated(row), dataset.incomplete(row)
        sets = [{label for label, is_in in zip(dataset.classes, mask, strict=True) if is_in} for mask in masks]
        result[Path(name).name] = *sets, Counter((dataset.classes[label], *box) for label, box in boxes)
    assert len(result) == len(dataset.images)
    return result


def get_annotated_classes(dataset):
    return {name: classes for name, (classes, _, _) in summarize_dataset(dataset).items()}
