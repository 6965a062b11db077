"""Small files in each format, written without the library, and summaries of the datasets read from them."""

import json

import numpy as np
from PIL import Image


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def make_image(seed=0, size=(200, 100)):
    """A smooth image, different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_image(path, seed=0, size=(200, 100), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed, size).save(path, **options)
    return path


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def make_bndbox_xml(box_xyxy):
    tags = ("xmin", "ymin", "xmax", "ymax")
    return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in zip(tags, box_xyxy, strict=True))}</bndbox>"


def make_object_xml(name="cat", box_xyxy=(11, 21, 50, 60), more="<difficult>0</difficult>"):
    return f"\t<object><name>{name}</name>{more}{make_bndbox_xml(box_xyxy)}</object>\n"


def make_voc_xml(*objects, file_name="a.jpg", size=(200, 100)):
    head = f"<filename>{file_name}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n\t{head}\n{''.join(objects)}</annotation>\n"


def write_voc_dataset(root, stems="a", **lists):
    """A VOC directory with a cat in each image. Each keyword is a list in ImageSets/Main."""
    for stem in stems:
        write_file(root / f"Annotations/{stem}.xml", make_voc_xml(make_object_xml(), file_name=f"{stem}.jpg"))
        write_image(root / f"JPEGImages/{stem}.jpg", seed=ord(stem[0]))
    for name, listed in lists.items():
        write_file(root / f"ImageSets/Main/{name}.txt", "".join(f"{stem}\n" for stem in listed))
    return root


def write_coco_file(path, images, classes=("cat",), size=(200, 100), **fields):
    """`images` gives each file name its objects, as (class, box) or (class, box, further fields)."""
    objects = [
        {"image_id": n, "category_id": classes.index(name) + 1, "bbox": box, **dict(*more)}
        for n, annotations in enumerate(images.values(), 1)
        for name, box, *more in annotations
    ]
    document = {
        "images": [{"id": n, "file_name": f, "width": size[0], "height": size[1]} for n, f in enumerate(images, 1)],
        "annotations": [{"id": n, **record} for n, record in enumerate(objects, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(classes, 1)],
    }
    return write_file(path, json.dumps(document | fields))


def list_boxes(dataset):
    """Each object as (file name, class, xywh)."""
    objects = dataset.objects
    columns = dataset.images.file_name[objects.image].tolist(), objects.label.tolist(), objects.box.round(2).tolist()
    return [(name, dataset.classes[label], box) for name, label, box in zip(*columns, strict=True)]


def join_stems(dataset):
    return "".join(name.rpartition("/")[2].rpartition(".")[0] for name in dataset.images.file_name.tolist())


def get_classes_by_stem(dataset, mask):
    """For each image's stem, the classes at which `mask` is true."""
    names = [name.rpartition("/")[2].rpartition(".")[0] for name in dataset.images.file_name.tolist()]
    return {name: {dataset.classes[n] for n in np.flatnonzero(row)} for name, row in zip(names, mask, strict=True)}
