"""Reading Pascal VOC: XML variants, image lists, masks and errors."""

import random
from xml.etree import ElementTree

import numpy as np
import pytest
from format_samples import (
    join_stems,
    list_boxes,
    make_bndbox_xml,
    make_object_xml,
    make_voc_xml,
    write_file,
    write_image,
    write_voc_dataset,
)
from PIL import Image
from pycocotools import mask as codec

from labelsets import LabelsetsError, load

CAT_BOXES = [("a.jpg", "cat", [10, 20, 40, 40])]
VALID_XML = make_voc_xml(make_object_xml())


def load_xml(root, content):
    """Load a dataset with one image, whose XML file has `content`."""
    write_file(write_voc_dataset(root) / "Annotations/a.xml", content)
    return load(root)


@pytest.mark.parametrize(
    ("box_xyxy", "expected_box"),
    [
        ((1, 1, 200, 100), [0, 0, 200, 100]),
        ((7, 9, 7, 9), [6, 8, 1, 1]),
        ((1.5, "2.25", "10,5", "2e1"), [0.5, 1.25, 10, 18.75]),
        ((-3, 2, 123456, "007"), [-4, 1, 123460, 6]),
        ((50, 21, 11, 60), [10, 20, 40, 40]),
    ],
)
def test_coordinates_are_one_based_and_inclusive(tmp_path, box_xyxy, expected_box):
    dataset = load_xml(tmp_path, make_voc_xml(make_object_xml(box_xyxy=box_xyxy)))
    assert list_boxes(dataset) == [("a.jpg", "cat", expected_box)]


def test_parts_are_not_objects_and_difficult_objects_are_ignored(tmp_path):
    part = f"<part><name>head</name>{make_bndbox_xml((1, 2, 3, 4))}</part>"
    flags = ["<difficult>1</difficult>", "<difficult>True</difficult>", "<Difficult>1</Difficult>", "<difficult/>", ""]
    dataset = load_xml(tmp_path, make_voc_xml(*(make_object_xml(more=children) for children in [part, *flags])))
    assert list_boxes(dataset) == CAT_BOXES * 6
    assert dataset.objects.crowd.tolist() == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VALID_XML.replace("\n", "\r\n"),
        '\n<?xml version="1.0" encoding="UTF-8"?>\n' + VALID_XML,
        VALID_XML.encode("utf-16"),
        VALID_XML.replace("</annotation>", f"<!-- {make_object_xml('dog')} --></annotation>"),
        VALID_XML.replace("cat", "<![CDATA[cat]]>"),
        VALID_XML.replace("cat", "\n  c&#97;t\n").replace(">11<", "> 11 <"),
        VALID_XML.replace("<xmin>", '<xmin type="int">').replace("<annotation>", '<annotation verified="yes">'),
        VALID_XML.replace("<annotation>", '<annotation xmlns="urn:voc">'),
        VALID_XML.replace("<xmin>11</xmin><ymin>21</ymin>", "<ymin>21</ymin><xmin>11</xmin>"),
        VALID_XML.replace("<filename>", "<owner><name>Ann</name></owner><path>R&D > 图</path><filename>").encode("gbk"),
    ],
    ids=["bom", "declared", "utf-16", "comment", "cdata", "spaces", "attributes", "xmlns", "order", "gbk-path"],
)
def test_equivalent_xml_variants_give_the_same_boxes(tmp_path, content):
    assert list_boxes(load_xml(tmp_path, content)) == CAT_BOXES


def test_class_names_are_decoded(tmp_path):
    assert load_xml(tmp_path, make_voc_xml(make_object_xml("&lt;é&gt; &amp;copy"))).classes == ("<é> &copy",)
    latin1_xml = '<?xml version="1.0" encoding="ISO-8859-1"?>' + make_voc_xml(make_object_xml("café"))
    assert load_xml(tmp_path, latin1_xml.encode("latin-1")).classes == ("café",)


def test_random_layouts_match_elementtree(tmp_path, monkeypatch):
    monkeypatch.setattr("labelsets.formats.voc.xml.FILE_BATCH_SIZE", 40)
    rng, expected = random.Random(0), []

    def make_random_object():
        x, y = rng.randrange(1, 2000), rng.choice([rng.randrange(1, 99), rng.randrange(1, 99) + 0.5])
        children = [
            f"<name>{rng.choice(['cat', 'b52', 'dining table', '猫'])}</name>",
            make_bndbox_xml((x, y, x + rng.randrange(300), y + rng.randrange(300))),
            rng.choice(["", "<difficult>0</difficult>", "<difficult>1</difficult>"]),
            rng.choice(["", "", "<pose>Left</pose>", f"<part><name>foot</name>{make_bndbox_xml((1, 1, 2, 2))}</part>"]),
        ]
        if rng.random() < 0.2:
            rng.shuffle(children)
        return f"<object>{rng.choice(['', ' ', '<!-- -->']).join(children)}</object>"

    for index in range(200):
        text = make_voc_xml(*(make_random_object() for _ in range(rng.randrange(3))), file_name=f"{index:03}.jpg")
        for element in ElementTree.parse(write_file(tmp_path / f"{index:03}.xml", text)).findall("object"):
            x0, y0, x1, y1 = (float(value.text) for value in element.find("bndbox"))
            box = [x0 - 1, y0 - 1, x1 - x0 + 1, y1 - y0 + 1]
            expected.append(((f"{index:03}.jpg", element.findtext("name"), box), element.findtext("difficult") == "1"))
    dataset = load(tmp_path)
    assert list(zip(list_boxes(dataset), dataset.objects.crowd.tolist(), strict=True)) == expected
    assert dataset.images.id.tolist() == list(range(200))


def test_polygons_rotations_and_classes_are_consistent_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("labelsets.formats.voc.xml.FILE_BATCH_SIZE", 1)
    polygon = "<polygon><x1>10</x1><y1>20</y1><x2>50</x2><y2>20</y2><x3>50</x3><y3>60</y3></polygon>"
    rotation = "<attributes><attribute><name>rotation</name><value>180</value></attribute></attributes>"
    write_file(tmp_path / "a.xml", make_voc_xml(make_object_xml("dog"), make_object_xml("dog")))
    write_file(tmp_path / "b.xml", make_voc_xml(make_object_xml(more=polygon), make_object_xml(more=rotation)))
    dataset = load(tmp_path)
    assert dataset.classes == ("cat", "dog")
    assert (dataset.objects.image.tolist(), dataset.objects.label.tolist()) == ([0, 0, 1, 1], [1, 1, 0, 0])
    expected = [None, None, [[10, 20, 50, 20, 50, 60]], [[50, 60, 10, 60, 10, 20, 50, 20]]]
    assert [dataset.segmentation(row) for row in range(4)] == expected


def test_flat_labelimg_directory(tmp_path, caplog):
    write_file(tmp_path / "my cat é.XML", make_voc_xml(make_object_xml(), file_name="my cat é.JPG"))
    write_file(tmp_path / "._my cat é.xml", b"\0\5\26\7")
    write_file(tmp_path / "project.xml", "<project><name>x</name></project>")
    image_path = write_image(tmp_path / "my cat é.JPG")
    dataset = load(tmp_path)
    assert list_boxes(dataset) == [("my cat é.JPG", "cat", [10, 20, 40, 40])]
    assert dataset.image_path(0) == image_path
    assert "project.xml" in caplog.text


@pytest.mark.parametrize(
    "content", [make_voc_xml(make_object_xml(), size=(0, 0)), f"<annotation>{make_object_xml()}</annotation>"]
)
def test_missing_size_is_read_from_the_image(tmp_path, content, caplog):
    dataset = load_xml(tmp_path, content)
    assert (dataset.images.width.tolist(), dataset.images.height.tolist()) == ([200], [100])
    assert caplog.text.count("read from the image") == 1


@pytest.mark.parametrize("declared_name", ["a", "old name.png", "C:\\photos\\a.jpg", "b.jpg", "", "a.png"])
def test_stem_overrides_an_incorrect_filename(tmp_path, declared_name):
    write_file(
        write_voc_dataset(tmp_path, "ab") / "Annotations/a.xml",
        make_voc_xml(make_object_xml(), file_name=declared_name),
    )
    assert load(tmp_path).images.file_name.tolist() == ["a.jpg", "b.jpg"]


def test_filename_is_used_if_no_image_has_the_stem(tmp_path):
    write_file(tmp_path / "labels/first.xml", VALID_XML)
    image_path = write_image(tmp_path / "elsewhere/a.jpg")
    assert load(tmp_path, images=image_path.parent).image_path(0) == image_path


@pytest.mark.parametrize(
    ("lists", "expected_train", "expected_val"),
    [
        ({"trainval": "abc", "train": "ab", "val": "c", "test": "d"}, "abc", "d"),
        ({"trainval": "abc", "train": "ab", "val": "c"}, "ab", "c"),
        ({"trainval": "abc", "train": "ab", "val": "c", "test": "c"}, "ab", "c"),
        ({"trainval": "abc", "train": "ab", "val": "c", "test": ""}, "ab", "c"),
        ({"trainval": "abc", "train": "ab", "val": "c", "test": "xy"}, "ab", "c"),
        ({"trainval": "abd", "train": "ab", "val": "c", "test": "d"}, "ab", "c"),
        ({"val": "c", "test": "d"}, "ab", "c"),
        ({"Train": "ab", "TEST": ["JPEGImages/d.jpg"]}, "ab", "d"),
    ],
)
@pytest.mark.parametrize("subdirectory", ["", "Annotations"])
def test_held_out_images_are_excluded_from_training(tmp_path, lists, expected_train, expected_val, subdirectory):
    path = write_voc_dataset(tmp_path, "abcd", **lists) / subdirectory
    assert (join_stems(load(path)), join_stems(load(path, role="val"))) == (expected_train, expected_val)


@pytest.mark.parametrize("list_directory", ["", "ImageSets", "imagesets/main", "ImageSets/Segmentation"])
def test_lists_apply_in_every_standard_directory(tmp_path, list_directory):
    list_path = write_file(
        write_voc_dataset(tmp_path, "abc") / list_directory / "test.txt", "./JPEGImages/c.jpg ./Annotations/c.xml\n"
    )
    assert (join_stems(load(tmp_path)), join_stems(load(list_path))) == ("ab", "c")


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train": "ab", "test": ["b.jpg"]}, r"train.txt and test.txt share images \(b\)"),
        ({"train": "ab", "val": "c", "test": "b"}, "share images"),
        ({"test": "abc"}, "all its images are held out"),
        ({"train": "az"}, "no XML file.*: z"),
    ],
)
def test_lists_without_a_valid_training_set_are_rejected(tmp_path, lists, message):
    with pytest.raises(LabelsetsError, match=message):
        load(write_voc_dataset(tmp_path, "abc", **lists))


def test_explicit_list_path_is_read_regardless_of_role(tmp_path):
    write_voc_dataset(tmp_path, "abc", test="ab", cat_val=["c -1", "a  1", "a  1"])
    assert join_stems(load(tmp_path / "ImageSets/Main/test.txt")) == "ab"
    assert join_stems(load(tmp_path / "ImageSets/Main/cat_val.txt")) == "ca"


def test_one_directory_per_subset(tmp_path):
    for subset, stem in (("train", "a"), ("valid", "b"), ("test", "c")):
        write_file(tmp_path / subset / f"{stem}.xml", make_voc_xml(make_object_xml(), file_name=f"{stem}.jpg"))
    assert (join_stems(load(tmp_path)), join_stems(load(tmp_path, role="val"))) == ("a", "b")


@pytest.mark.parametrize(
    ("directory", "cat_value", "dog_value"),
    [("SegmentationObject", 1, 2), ("SegmentationObject", 2, 1), ("SegmentationClass", 8, 12)],
)
def test_masks_are_read_from_the_instance_or_class_png(tmp_path, directory, cat_value, dog_value):
    pixels = np.zeros((100, 200), np.uint8)
    pixels[20:60, 10:50], pixels[10:30, 100:150] = cat_value, dog_value
    pixels[30:40, 20:30], pixels[20, 10:50] = 0, 255  # a hole and a void border
    png = Image.fromarray(pixels)
    png.putpalette([channel for value in range(256) for channel in (255 - value, value, 0)])
    (tmp_path / directory).mkdir()
    png.save(tmp_path / directory / "a.png")
    dataset = load_xml(
        tmp_path,
        make_voc_xml(
            make_object_xml(), make_object_xml("dog", (101, 11, 150, 30)), make_object_xml("bird", (160, 70, 190, 90))
        ),
    )
    assert (codec.decode(dataset.segmentation(0)) == (pixels == cat_value)).all()
    assert (codec.decode(dataset.segmentation(1)) == (pixels == dog_value)).all()
    assert dataset.segmentation(2) is None
    assert dataset.objects.area[:2].tolist() == [39 * 40 - 100, 20 * 50]


def test_instance_png_in_a_subdirectory_separates_objects_of_one_class(tmp_path):
    pixels = np.zeros((100, 200), np.uint8)
    pixels[20:60, 10:50], pixels[10:30, 100:150] = 1, 2
    (tmp_path / "SegmentationObject/site").mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "SegmentationObject/site/a.png")
    xml = make_voc_xml(make_object_xml(), make_object_xml("cat", (101, 11, 150, 30)))
    write_file(tmp_path / "Annotations/site/a.xml", xml)
    write_image(tmp_path / "JPEGImages/site/a.jpg")
    dataset = load(tmp_path)
    assert [(codec.decode(dataset.segmentation(row)) == (pixels == row + 1)).all() for row in (0, 1)] == [True, True]


def test_corrupt_png_is_skipped_and_boxes_are_kept(tmp_path, caplog):
    write_file(tmp_path / "SegmentationObject/a.png", "not an image")
    assert list_boxes(load_xml(tmp_path, VALID_XML)) == CAT_BOXES
    assert "a.png" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cannot be read as XML"),
        (VALID_XML[:-30], "cannot be read as XML"),
        (VALID_XML.replace("</name>", "</nom>"), "mismatched tag: line 3"),
        (
            make_voc_xml(make_object_xml(), make_object_xml(box_xyxy=(1, "two", 3, 4))),
            "object 2: <ymin> is 'two', not a number",
        ),
        (VALID_XML.replace("<xmax>50</xmax>", ""), "object 1: <xmax> is missing"),
        (make_voc_xml(make_object_xml(" ")), "object 1 has no <name>"),
        (make_voc_xml(make_object_xml("café")).encode("latin-1"), "not UTF-8"),
        (make_voc_xml(make_object_xml("c<b>a</b>t")), "<name> contains the element <b>"),
        (make_voc_xml("<object><name>cat</name></object>"), "object 1 has no <bndbox>"),
        (make_voc_xml(make_object_xml(more=make_bndbox_xml((1, 2, 3, 4)))), "object 1 has 2 <bndbox>"),
        (make_voc_xml(f"<objects>{make_object_xml()}</objects>"), "not in <annotation><object><bndbox>"),
        (make_voc_xml(make_object_xml(more="<difficult>2</difficult>")), "<difficult> is '2'"),
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + make_voc_xml(make_object_xml("&x;")), "DOCTYPE"),
        (make_voc_xml("<a>" * 5000 + "</a>" * 5000), "nested more than 32"),
        (VALID_XML + " " * (17 << 20), "limit of 16 MB"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_error_names_the_file_and_the_cause(tmp_path, content, message):
    write_file(write_voc_dataset(tmp_path, "ab") / "Annotations/b.xml", content)
    with pytest.raises(LabelsetsError, match=rf"b\.xml: .*{message}"):
        load(tmp_path)
