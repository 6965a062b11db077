"""Deduplication loses no label, and never merges different images."""

import numpy as np
import pytest
from coco_cases import make_document, write_document
from PIL import Image, ImageDraw

from labelsets import Dataset, LabelsetsError, load
from labelsets.merge import merge


def make_background(size=(64, 48)):
    coarse = np.random.default_rng(3).integers(40, 200, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def make_source(directory, name, **columns):
    rows = [0] * len(columns["box"])
    defaults = {"classes": ["cat"], "file_name": ["a.png"], "width": 64, "height": 48, "image_root": directory}
    return Dataset.from_columns(name=name, image=rows, label=rows, **defaults, **columns)


@pytest.mark.parametrize("crowd_flags", [(True, False), (False, True)])
def test_an_object_is_preferred_to_an_ignore_region(tmp_path, crowd_flags):
    sources = [make_source(tmp_path, str(crowd), box=[[5, 5, 20, 20]], crowd=crowd) for crowd in crowd_flags]
    assert merge(*sources).objects.crowd.tolist() == [False]


def test_every_distinct_point_is_kept(tmp_path):
    sources = [
        make_source(tmp_path, name, box=np.full((2, 4), np.nan), extra=[{"point": point} for point in points])
        for name, points in (("a", [[1, 2], [3, 4]]), ("b", [[3, 4], [5, 6]]))
    ]
    dataset = merge(*sources)
    assert [dataset.field(row, "point") for row in range(len(dataset.objects))] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("size", [(300, 100), (128, 96)])
def test_sources_that_declare_different_sizes_for_one_file_are_an_error(tmp_path, size):
    first, second = make_document(objects=[("1.png", "cat")]), make_document(objects=[("1.png", "dog")])
    second["images"][0] |= {"width": size[0], "height": size[1]}
    paths = write_document(tmp_path / "a.json", first, with_images=True), write_document(tmp_path / "b.json", second)
    with pytest.raises(LabelsetsError, match=r"a declares 64×48 and b declares {}×{}.*images:".format(*size)):
        load(*paths)


@pytest.mark.parametrize(
    ("object_xs", "label_xs", "image_count"),
    [((5, 40), (5, 40), 2), ((5, None), (5, None), 2), ((5, 5), (5, None), 1), ((5, 5), (5, 6), 1)],
    ids=["moved", "removed", "unlabeled duplicate", "duplicate"],
)
def test_labels_distinguish_frames_that_differ_by_a_low_contrast_object(tmp_path, object_xs, label_xs, image_count):
    for n, x in enumerate(object_xs):
        image = make_background()
        if x is not None:
            ImageDraw.Draw(image, "RGBA").rectangle((x, 10, x + 11, 21), (255, 255, 255, 16))
        image.save(tmp_path / f"{n}.jpg", quality=90 + n)
    objects = [(f"{n}.jpg", "cat", (x, 10, 12, 12)) for n, x in enumerate(label_xs) if x is not None]
    dataset = load(write_document(tmp_path / "a.json", make_document(["cat"], objects, ["0.jpg", "1.jpg"])))
    assert len(merge(dataset, dedupe=True)) == image_count


def test_points_and_squiggles_of_a_resized_duplicate_are_rescaled(tmp_path):
    make_background().save(tmp_path / "a.png")
    make_background((128, 96)).save(tmp_path / "b.png")
    resized = make_document(["dog"], [("b.png", "dog", (0, 0, 0, 0))] * 2)
    resized["images"][0] |= {"width": 128, "height": 96, "background_squiggles": [[[2, 4], [6, 8]]]}
    resized["annotations"][0]["point"], resized["annotations"][1]["squiggle"] = [100, 80], [[10, 20], [30, 40]]
    paths = (
        write_document(tmp_path / "a.json", make_document(["cat"], [("a.png", "cat")])),
        write_document(tmp_path / "b.json", resized),
    )
    dataset = merge(*map(load, paths), dedupe=True)
    assert (dataset.field(1, "point"), dataset.field(2, "squiggle")) == ([50, 40], [[5, 10], [15, 20]])
    assert dataset.images.records.get_fields(0)["background_squiggles"] == [[[1, 2], [3, 4]]]
