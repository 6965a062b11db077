"""Reading and writing the variants of COCO and LVIS files that occur in practice."""

import json
import random

import numpy as np
import pytest
from coco_cases import (
    compute_expected_summary,
    get_annotated_classes,
    make_document,
    save_and_parse,
    summarize_dataset,
    write_document,
)
from PIL import Image
from pycocotools import mask as codec
from pycocotools.coco import COCO

from labelsets import LabelsetsError, load
from labelsets.formats.coco import lvis, reader, scanner
from labelsets.formats.coco import records as coco_records
from labelsets.split import split

TRIANGLE = [[2, 2, 10, 2, 10, 10]]


@pytest.fixture
def load_document(tmp_path):
    return lambda content: load(write_document(tmp_path / "in.json", content))


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.json"


def test_missing_fields_are_computed_and_written(load_document, output_path):
    content = make_document(objects=[("a.png", "cat")] * 4)
    del content["info"], content["licenses"]
    for annotation in content["annotations"]:
        del annotation["area"], annotation["iscrowd"]
    content["annotations"][1]["segmentation"] = TRIANGLE
    content["annotations"][2] |= {"segmentation": TRIANGLE, "bbox": None}
    content["annotations"][3] |= {"segmentation": {"size": [48, 64], "counts": [50, 5, 3017]}, "bbox": []}
    written = save_and_parse(load_document(content), output_path)
    assert (written["info"], written["licenses"]) == ({}, [])
    assert [(a["area"], a["iscrowd"]) for a in written["annotations"]] == [(64, 0), (32, 0), (32, 0), (5, 0)]
    assert [a["bbox"] for a in written["annotations"][2:]] == [[2, 2, 8, 8], [1, 2, 1, 5]]


def convert_to_strings(value):
    if isinstance(value, list):
        return list(map(convert_to_strings, value))
    return {key: convert_to_strings(item) for key, item in value.items()} if isinstance(value, dict) else str(value)


def update_annotations(content, **fields):
    changed = [{**a, **{key: change(a) for key, change in fields.items()}} for a in content["annotations"]]
    return {**content, "annotations": changed}


ENCODERS = {
    "booleans": lambda content: json.dumps(update_annotations(content, iscrowd=lambda a: bool(a["iscrowd"]))).encode(),
    "floats": lambda content: json.dumps(json.loads(json.dumps(content), parse_int=float)).encode(),
    "strings": lambda content: json.dumps(convert_to_strings(content)).encode(),
    "nulls": lambda content: json.dumps(
        {
            **update_annotations(content, iscrowd=lambda a: a["iscrowd"] or None, id=lambda a: None),
            "info": None,
            "licenses": None,
        }
    ).encode(),
    "bom": lambda content: json.dumps(content).encode("utf-8-sig"),
    "utf-16": lambda content: json.dumps(content).encode("utf-16"),
    "indented": lambda content: json.dumps(content, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(),
    "spaced": lambda content: json.dumps(content, separators=(" , ", " : ")).encode(),
}


@pytest.mark.parametrize("variant", ENCODERS)
def test_nonstandard_encodings_are_normalized(variant, tmp_path, output_path):
    standard = update_annotations(make_document(), iscrowd=lambda a: a["id"] - 1, segmentation=lambda a: TRIANGLE)
    (tmp_path / "in.json").write_bytes(ENCODERS[variant](standard))
    dataset = load(tmp_path / "in.json")
    assert summarize_dataset(dataset) == compute_expected_summary(standard)
    written = save_and_parse(dataset, output_path)
    assert [{**a, "image_id": int(a["image_id"])} for a in written["annotations"]] == standard["annotations"]
    assert (written["info"], written["licenses"], written["categories"]) == ({}, [], standard["categories"])


@pytest.mark.parametrize("ids", [["frame-a", "007"], [0, 2**40], [2**64 + 1, 2**63], [5, "x"]])
def test_image_ids_are_kept_and_annotation_ids_made_unique(ids, load_document, output_path):
    content = make_document(objects=[("a.png", "cat"), ("b.png", "dog"), ("b.png", "cat")])
    for image, id_ in zip(content["images"], ids, strict=True):
        image["id"] = id_
    for annotation, id_ in zip(content["annotations"], [0, 7, 7], strict=True):
        annotation |= {"id": id_, "image_id": ids[annotation["image_id"] - 1]}
    load_document(content).save(output_path)
    coco = COCO(output_path)
    assert list(coco.imgs) == ids
    assert [len(coco.imgToAnns[id_]) for id_ in ids] == [1, 2]
    assert {id_: a.get("source_id") for id_, a in coco.anns.items()} == {8: 0, 7: None, 9: 7}


def test_classes_are_merged_by_name(tmp_path, output_path):
    a, b = make_document(), make_document(("dog", "cow"), [("c.png", "dog"), ("d.png", "cow")])
    for content in (a, b):
        for category, annotation, id_ in zip(content["categories"], content["annotations"], [0, 17], strict=True):
            category["id"] = annotation["category_id"] = id_
    written = save_and_parse(
        load(write_document(tmp_path / "a.json", a), write_document(tmp_path / "b.json", b)), output_path
    )
    assert compute_expected_summary(written) == compute_expected_summary(a) | compute_expected_summary(b)
    assert written["categories"] == [*a["categories"], {"id": 18, "name": "cow", "source_id": 17}]


@pytest.mark.parametrize("root", ["pets", "cat"])
def test_roboflow_root_category_is_dropped(root, load_document):
    content = make_document()
    children = [{**category, "supercategory": root} for category in content["categories"]]
    dataset = load_document({**content, "categories": [{"id": 0, "name": root, "supercategory": "none"}, *children]})
    assert (dataset.classes, dataset.category_ids) == (("cat", "dog"), (1, 2))
    assert summarize_dataset(dataset) == compute_expected_summary(content)


@pytest.mark.parametrize("segmentation", [[], [[]], [[1, 2, 3, 4]], None, {}, ""])
def test_objects_with_a_degenerate_segmentation_are_box_only(segmentation, load_document):
    dataset = load_document(
        update_annotations(
            make_document(), segmentation=lambda a: segmentation if a["id"] == 1 else [[1, 2], *TRIANGLE]
        )
    )
    assert [dataset.segmentation(0), dataset.segmentation(1)] == [None, TRIANGLE]


def test_split_and_merge_preserve_masks_crowds_and_unknown_fields(load_document, tmp_path, output_path):
    ring = np.zeros((48, 64), np.uint8, order="F")
    ring[5:30, 5:30], ring[10:20, 10:20] = 1, 0
    rle = {"size": [48, 64], "counts": codec.encode(ring)["counts"].decode()}
    content = make_document(
        objects=[("a.png", "cat"), ("b.png", "dog"), ("c.png", "dog")], info={"year": 1}, rig=[{"x": 1}]
    )
    content["licenses"] = [{"id": 4, "name": "CC BY", "url": "u"}]
    content["images"][0] |= {"license": 4, "camera": {"iso": [100, None]}}
    content["categories"][0]["skeleton"] = [[1, 2]]
    content["annotations"][0] |= {"segmentation": rle, "attributes": {"note": 'a "}" \\'}}
    content["annotations"][1] |= {"segmentation": {"size": [48, 64], "counts": [50, 5, 3017]}, "iscrowd": 1}
    split(load_document(content), mode="disjoint", parts=2).save(tmp_path / "split")
    written = save_and_parse(load(tmp_path / "split"), output_path)
    assert sorted(written["annotations"], key=lambda a: a["id"]) == content["annotations"]
    images = [{key: image[key] for key in image.keys() - {"source", "label_set"}} for image in written["images"]]
    assert sorted(images, key=lambda image: image["id"]) == content["images"]
    for key in ("info", "rig", "licenses", "categories"):
        assert written[key] == content[key]


def test_license_ids_are_remapped_and_dangling_ids_stay_unresolved(tmp_path, output_path):
    paths = []
    for name, license_names in (("a", ["MIT"]), ("b", ["CC0", "MIT"]), ("c", [])):
        licenses = [{"id": id_, "name": text} for id_, text in enumerate(license_names, 1)]
        content = make_document(
            objects=[(f"{name}1", "cat"), (f"{name}2", "dog")], licenses=licenses, info={"by": name}
        )
        for image in content["images"]:
            image["license"] = image["id"]
        paths.append(write_document(tmp_path / f"{name}.json", content))
    written = save_and_parse(load(*paths), output_path)
    license_names = {entry["id"]: entry["name"] for entry in written["licenses"]}
    assert [license_names.get(image.get("license")) for image in written["images"]] == [
        "MIT",
        None,
        "CC0",
        "MIT",
        None,
        None,
    ]
    assert sorted(license_names.values()) == ["CC0", "MIT"]
    assert [written["info"], *(s["header"]["info"] for s in written["sources"][1:])] == [{"by": n} for n in "abc"]


def test_invalid_boxes_are_skipped_or_clipped_and_counted(load_document, caplog):
    boxes = [(1, 1, 0, 5), (float("nan"), 1, 2, 2), (60, -3, 10, 10), (70, 1, 5, 5), (1, 2, 3, 4), *[(1, 1, 1, 1)] * 2]
    content = make_document(objects=[("a.png", "cat", box) for box in boxes])
    content["annotations"][5]["image_id"] = content["annotations"][6]["category_id"] = 99
    dataset = load_document(content)
    rows, boxes_xyxy = dataset.get_valid_boxes()
    assert len(dataset.objects) == 5
    assert (rows.tolist(), boxes_xyxy.tolist()) == ([2, 4], [[60, 0, 64, 7], [1, 2, 4, 6]])
    for message in ("image is not listed: 1 (annotations[5])", "class is not listed: 1", "skipped: 3", "the image: 1"):
        assert message in caplog.text


def test_a_box_repeated_in_one_source_is_kept(tmp_path):
    path = write_document(tmp_path / "a.json", make_document(["cat"], [("a.png", "cat", (1, 1, 9, 9))] * 2))
    assert len(load(path).objects) == len(load(path, path).objects) == 2


def test_spellings_of_a_name_are_one_class_but_synonyms_are_not(tmp_path, caplog):
    caplog.set_level("INFO", "labelsets")
    names = ["Dining Table", "diningtable", "dining_table", "DINING-TABLE ", "table", "Café", "cafe\u0301"]
    dataset = load(
        *(write_document(tmp_path / f"{n}.json", make_document([c], [(f"{n}.png", c)])) for n, c in enumerate(names))
    )
    assert dataset.classes == ("Dining Table", "table", "Café")
    assert dataset.objects.label.tolist() == [0, 0, 0, 0, 1, 2, 2]
    assert "diningtable = Dining Table" in caplog.text


def make_lvis_document():
    content = make_document(("cat", "dog", "cow", "hen"), [("a", "cat"), ("a", "dog"), ("b", "hen")])
    for image, negative, not_exhaustive in zip(content["images"], ([3], []), ([2], []), strict=True):
        image["coco_url"] = f"http://example.org/val2017/{image.pop('file_name')}.jpg"
        image |= {"neg_category_ids": negative, "not_exhaustive_category_ids": not_exhaustive}
    for annotation in content["annotations"]:
        del annotation["iscrowd"]
    return content


def test_lvis_coverage_is_per_image(load_document):
    dataset = load_document(make_lvis_document())
    assert dataset.images.file_name.tolist() == ["val2017/a.jpg", "val2017/b.jpg"]
    assert [summary[:2] for summary in summarize_dataset(dataset).values()] == [
        ({"cat", "cow"}, {"dog"}),
        ({"hen"}, set()),
    ]


def test_lvis_lists_round_trip_through_coco(load_document, tmp_path, output_path):
    content = make_lvis_document()
    load_document(content).save(output_path)
    lvis.write_dataset(load(output_path), tmp_path / "lvis.json")
    written = json.loads((tmp_path / "lvis.json").read_bytes())
    for key in ("neg_category_ids", "not_exhaustive_category_ids"):
        assert [image[key] for image in written["images"]] == [image[key] for image in content["images"]]


def test_lvis_output_marks_crowds_as_its_evaluator_expects(load_document, output_path):
    lvis.write_dataset(load_document(update_annotations(make_document(), iscrowd=lambda a: a["id"] - 1)), output_path)
    assert [(a["iscrowd"], a.get("ignore")) for a in json.loads(output_path.read_bytes())["annotations"]] == [
        (0, None),
        (1, 1),
    ]


@pytest.mark.parametrize(
    ("file", "image_directory", "argument"),
    [
        ("annotations/instances_train2017.json", "train2017", "."),
        ("annotations/instances_default.json", "images/default", "."),
        ("train/_annotations.coco.json", "train", "."),
        ("labels.json", "data", "labels.json"),
    ],
)
def test_images_are_found_in_exporter_layouts(file, image_directory, argument, tmp_path):
    content = make_document(objects=[("é 1.png", "cat")])
    content["images"][0] |= {"width": 0, "height": None}
    write_document(tmp_path / file, content)
    (tmp_path / image_directory).mkdir(parents=True, exist_ok=True)
    Image.new("L", (30, 20)).save(tmp_path / image_directory / "é 1.png")
    dataset = load(tmp_path / argument)
    assert dataset.image_path(0) == tmp_path / image_directory / "é 1.png"
    assert (dataset.images.width[0], dataset.images.height[0]) == (30, 20)


def test_official_coco_layout_selects_the_instances_file_by_role(tmp_path):
    for name in ("instances_train2017", "instances_val2017", "captions_train2017", "person_keypoints_val2017"):
        write_document(tmp_path / "annotations" / f"{name}.json", make_document())
    assert load(tmp_path).sources[0].name == "instances_train2017"
    assert load(tmp_path, role="val").sources[0].name == "instances_val2017"
    write_document(tmp_path / "annotations" / "instances_train2014.json", make_document())
    with pytest.raises(LabelsetsError, match="several JSON files"):
        load(tmp_path)


def test_stale_paths_are_reduced_to_basenames_unless_ambiguous(load_document, tmp_path):
    names = [f"{n}.png" for n in range(40)]
    write_document(tmp_path / "in.json", make_document(images=names, objects=[]), with_images=True)
    paths = [f"C:\\data\\{name}" for name in names]
    assert load_document(make_document(images=paths, objects=[])).image_path(1) == tmp_path / "1.png"
    dataset = load_document(make_document(images=[*paths, "C:\\other\\1.png"], objects=[]))
    assert [row for row in range(41) if not dataset.image_path(row).exists()] == [1, 40]


def test_sizes_are_read_despite_a_corrupt_image(load_document, tmp_path):
    content = make_document()
    write_document(tmp_path / "in.json", content, with_images=True)
    (tmp_path / "a.png").write_text("not an image")
    content["images"] = [{**image, "width": 0} for image in content["images"]]
    assert load_document(content).images.width.tolist() == [0, 64]


def test_equal_file_names_in_two_sources_are_two_images(tmp_path):
    dataset = load(
        *(write_document(tmp_path / name / "labels.json", make_document(), with_images=True) for name in "xy")
    )
    assert [dataset.image_path(row).parent.name for row in range(4)] == ["x", "x", "y", "y"]
    assert len(set(dataset.images.id)) == 4


def test_an_image_without_objects_keeps_its_classes(load_document):
    dataset = load_document(make_document(images=["a.png", "b.png", "empty.png"]))
    assert get_annotated_classes(dataset)["empty.png"] == {"cat", "dog"}


def test_repair_message_counts_all_records_and_names_the_first_three(load_document, caplog):
    load_document(update_annotations(make_document(objects=[("a.png", "cat")] * 5), area=lambda a: None))
    assert "areas computed: 5 (annotations[0], annotations[1], annotations[2] and 2 more)" in caplog.text


def test_file_without_images_is_decoded_once(load_document, monkeypatch):
    monkeypatch.setattr(reader, "open_lenient", lambda path: pytest.fail("decoded twice"))
    assert len(load_document(make_document(objects=[]))) == 0


@pytest.mark.parametrize("seed", range(20))
def test_records_are_located_when_strings_contain_json_syntax(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(scanner, "CHUNK_SIZE", 64)  # so that escapes and strings cross chunks

    def make_text():
        return "".join(rng.choices(["{", "}", '"', "\\", ",", "é", '"images":[', "]", "~"], k=rng.randint(0, 30)))

    content = make_document(
        objects=[("a.png", "cat"), ("b.png", "dog")] * 3, info={"images": [{make_text(): make_text()}]}
    )
    content['x"images'] = [{"id": make_text()}]
    for record in content["images"] + content["annotations"]:
        record[make_text()] = {"annotations": [{}, {make_text(): make_text()}]}
    path = tmp_path / "in.json"
    path.write_text(json.dumps(content, indent=rng.choice([None, 1]), ensure_ascii=seed % 2), "utf-8")
    document = scanner.open_document(path)
    lists = {
        "images": json.loads(document.images.to_json_array()),
        "annotations": json.loads(document.annotations.to_json_array()),
    }
    assert document.fields | lists == content


def test_large_files_are_decoded_in_parallel_with_the_same_result(load_document, monkeypatch):
    monkeypatch.setattr(coco_records, "LARGE_RECORD_COUNT", 10)
    monkeypatch.setattr(coco_records, "BLOCK_SIZE", 2)
    content = make_document(objects=[(f"{n % 7}.png", ("cat", "dog")[n % 2]) for n in range(99)])
    content["annotations"][70]["iscrowd"] = False
    assert summarize_dataset(load_document(content)) == compute_expected_summary(content)
    content["annotations"][81]["bbox"] = "x"
    with pytest.raises(LabelsetsError, match=r"annotations\[81\]\.bbox"):
        load_document(content)
