import json

import numpy as np
import pytest
from cli_helpers import run_cli
from pycocotools.coco import COCO

from labelsets import Dataset, LabelsetsError, load
from labelsets.convert import convert
from labelsets.data.supervision import estimate_annotation_cost
from labelsets.data.synthetic import draw_shapes
from labelsets.merge import merge
from labelsets.split import split
from labelsets.stats import stats
from labelsets.weaken import sample_point, sample_scribble, weaken


@pytest.fixture(scope="module")
def masks_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("masks")
    draw_shapes(directory / "images", 20).save(directory / "masks.json")
    return directory / "masks.json"


def run_weaken(input_path, output_path, *options):
    result = run_cli("weaken", input_path, "-o", output_path, *options)
    assert result.exit_code == 0, result.output
    return COCO(output_path)


def list_image_labels(coco):
    return sorted((a["image_id"], a["category_id"]) for a in coco.anns.values())


def test_boxes_keep_no_mask_information(masks_path, tmp_path):
    before, after = COCO(masks_path), run_weaken(masks_path, tmp_path / "weak.json", "--to", "boxes")
    assert {id_: a["bbox"] for id_, a in after.anns.items()} == {id_: a["bbox"] for id_, a in before.anns.items()}
    assert all("segmentation" not in a and a["area"] == a["bbox"][2] * a["bbox"][3] for a in after.anns.values())


@pytest.mark.parametrize("level", ["point", "squiggle"])
@pytest.mark.parametrize("per_instance", [False, True])
def test_sparse_labels_are_inside_their_masks_and_have_no_box(masks_path, tmp_path, level, per_instance):
    before = COCO(masks_path)
    after = run_weaken(masks_path, tmp_path / "weak.json", "--to", f"{level}s", *["--per-instance"] * per_instance)
    assert list_image_labels(after) == (
        list_image_labels(before) if per_instance else sorted(set(list_image_labels(before)))
    )
    for key, annotation in after.anns.items():
        x, y = np.reshape(annotation[level], (-1, 2)).astype(int).T
        assert before.annToMask(before.anns[key])[y, x].all()
        assert annotation["bbox"][2:] == [0, 0] and not annotation["area"] and "segmentation" not in annotation


@pytest.mark.parametrize("seed", range(20))
def test_scribble_stays_inside_an_irregular_mask(seed):
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.random((5, 6)) < 0.5, np.ones((1 + seed, 1 + seed), bool))
    mask[0, 0] = True
    scribble = sample_scribble(mask, rng)
    segment_points = scribble[:-1] + np.linspace(0, 1, 7)[1:-1, None, None] * np.diff(scribble, axis=0)
    x, y = np.concatenate([scribble, sample_point(mask, rng)]).astype(int).T
    assert mask[y, x].all()
    x, y = segment_points.reshape(-1, 2).astype(int).T
    assert (~mask[y, x]).sum() <= 1  # a segment may cross the corner of a pixel


def test_tags_are_incomplete_classes_and_the_rest_stays_annotated(masks_path, tmp_path):
    before, after = COCO(masks_path), run_weaken(masks_path, tmp_path / "weak.json", "--to", "tags")
    assert not after.anns
    names = {category["name"] for category in before.cats.values()}
    for key, image in after.imgs.items():
        present = {before.cats[a["category_id"]]["name"] for a in before.imgToAnns[key]}
        assert (set(image["incomplete_classes"]), set(image["annotated_classes"])) == (present, names - present)


def test_keep_masks_keeps_a_fraction_and_the_seed_determines_the_output(masks_path, tmp_path):
    for name, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        run_weaken(masks_path, tmp_path / f"{name}.json", "--to", "points", "--keep-masks", "0.25", "--seed", seed)
    a, b, c = ((tmp_path / f"{name}.json").read_bytes() for name in "abc")
    assert a == b != c
    assert stats(load(tmp_path / "a.json")).levels == [
        {"level": "masks", "images": 5, "hours": round(5 * 239.7 / 3600, 3)},
        {"level": "points", "images": 15, "hours": round(15 * 22.1 / 3600, 3)},
    ]


@pytest.mark.parametrize(
    ("to", "options", "image_count"),
    [
        ("tags", {}, 18),
        ("points", {}, 16),
        ("points", {"per_instance": True}, 15),
        ("boxes", {}, 10),
        ("boxes", {"keep_masks": 1}, 1),
    ],
)
def test_budget_limits_the_image_count(masks_path, to, options, image_count):
    assert len(weaken(load(masks_path), to, budget=0.1, **options)) == image_count


@pytest.mark.parametrize("to", ["squiggles", "points", "tags"])
def test_levels_are_saved_after_a_split_and_rejected_by_box_formats(masks_path, tmp_path, to):
    split(load(masks_path), mode="disjoint").save(tmp_path / "split")
    parts = load(tmp_path / "split")
    weakened = weaken(parts, to)
    assert not (weakened.annotated() & ~parts.annotated()).any()
    merge(weakened).save(tmp_path / "weak.json")
    weakened = load(tmp_path / "weak.json")
    assert [row["level"] for row in estimate_annotation_cost(weakened)] == [to]
    with pytest.raises(LabelsetsError, match=f"only {to}"):
        convert(weakened, "yolo", tmp_path / "yolo")
    assert not (tmp_path / "yolo").exists()


def test_weaken_accepts_a_path(masks_path, tmp_path):
    weaken(masks_path, "points").save(tmp_path / "function.json")
    run_weaken(masks_path, tmp_path / "command.json", "--to", "points")
    assert (tmp_path / "function.json").read_bytes() == (tmp_path / "command.json").read_bytes()


def test_point_annotations_need_no_box(tmp_path):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 9, "height": 9}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "point": [3, 4]}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    load(tmp_path / "a.json").save(tmp_path / "b.json")
    assert estimate_annotation_cost(load(tmp_path / "b.json"))[0]["level"] == "points"
    document["annotations"][0]["point"] = [3]
    (tmp_path / "c.json").write_text(json.dumps(document))
    with pytest.raises(LabelsetsError, match=r"annotation 1: .*point"):
        estimate_annotation_cost(load(tmp_path / "c.json"))


def test_points_need_masks():
    boxes = Dataset.from_columns(
        name="a", classes=["cat"], file_name=["a"], width=4, height=4, image=[0], label=[0], box=[[0, 0, 2, 2]]
    )
    with pytest.raises(LabelsetsError, match="no masks to sample points from"):
        weaken(boxes, "points")
    with pytest.raises(LabelsetsError, match="not enough to annotate one image"):
        weaken(boxes, "tags", budget=0.001)
