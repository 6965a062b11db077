"""Images with more than 8 bits per sample are scaled by the range that they use."""

import numpy as np
import pytest
from format_samples import write_coco_file
from PIL import Image

from labelsets import load
from labelsets.convert import convert
from labelsets.images.io import read_image
from labelsets.merge import merge

RAMP = np.tile(np.linspace(0, 1, 200), (100, 1))


def assert_is_ramp(pixels, expected=RAMP):
    assert np.abs(pixels - 255 * expected).max() <= 2


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("12-bit.png", (RAMP * 4095).round().astype(np.uint16)),
        ("thermal.png", (29_000 + RAMP * 400).round().astype(np.uint16)),
        ("big-endian.tif", (RAMP * 1023).round().astype(">u2")),
        ("signed.tif", (RAMP * 3000 - 1000).round().astype(np.int32)),
        ("reflectance.tif", RAMP.astype(np.float32)),
        ("elevation.tif", (RAMP * 8000 - 400).astype(np.float32)),
    ],
)
def test_the_used_range_becomes_0_to_255(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert_is_ramp(np.asarray(read_image(tmp_path / name))[..., 0])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_color_images_are_scaled_too(tmp_path, name):
    cv2 = pytest.importorskip("cv2")
    expected = np.stack([RAMP, RAMP / 2, 1 - RAMP], axis=-1)
    cv2.imwrite(str(tmp_path / name), (expected[..., ::-1] * 4095).round().astype(np.uint16))
    assert_is_ramp(np.asarray(read_image(tmp_path / name)), expected)


@pytest.mark.parametrize("marker", [65535, -9999])
def test_missing_value_markers_do_not_compress_the_range(tmp_path, marker):
    values = (1000 + RAMP * 500).astype(np.float32)
    values[:10], values[0, 0] = marker, np.nan
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert len(np.unique(np.asarray(read_image(tmp_path / "a.tif"))[10:])) > 100


def test_deduplication_uses_the_full_depth_and_export_scales_as_training_does(tmp_path):
    for n, offset in enumerate((0, 0, 7)):
        Image.fromarray((9000 + offset + RAMP * 200).astype(np.uint16)).save(tmp_path / f"{n}.png", compress_level=n)
    dataset = load(write_coco_file(tmp_path / "a.json", {f"{n}.png": [("cat", [5, 5, 9, 9])] for n in range(3)}))
    assert merge(dataset, dedupe=True).images.file_name.tolist() == ["0.png", "2.png"]
    convert(dataset, "yolo", tmp_path / "yolo")
    assert_is_ramp(np.asarray(Image.open(tmp_path / "yolo/images/train/2.png"))[..., 0])
