"""Image decoding: modes, EXIF orientation, file names and invalid files."""

import os
import sys

import numpy as np
import pytest
from format_samples import make_exif, make_image, write_coco_file, write_file, write_image
from PIL import Image, ImageOps

from labelsets import LabelsetsError, load
from labelsets.formats.discovery import list_images
from labelsets.images.io import read_image, read_image_size


@pytest.mark.parametrize(
    ("name", "mode", "stored", "rgb"),
    [
        ("gray.png", "L", 90, (90, 90, 90)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("palette.png", "P", (200, 10, 30), (200, 10, 30)),
        ("alpha.png", "RGBA", (200, 10, 30, 128), (200, 10, 30)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("16-bit.png", "I;16", 90 * 257, (90, 90, 90)),
        ("16-bit.tif", "I;16B", 90 * 257, (90, 90, 90)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, mode, stored, rgb):
    Image.new(mode, (8, 6), stored).save(tmp_path / name)
    image = read_image(tmp_path / name)
    assert (image.mode, image.size, read_image_size(tmp_path / name)) == ("RGB", (8, 6), (8, 6))
    assert image.getpixel((3, 3)) == pytest.approx(rgb, abs=2)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_an_exif_rotation_is_applied(tmp_path, orientation, suffix):
    path = write_image(tmp_path / f"a.{suffix}", size=(24, 16), exif=make_exif(orientation))
    with Image.open(path) as stored:
        expected = ImageOps.exif_transpose(stored)
    assert read_image_size(path) == expected.size == ((16, 24) if 5 <= orientation <= 8 else (24, 16))
    assert read_image(path).tobytes() == read_image(path, expected.size).tobytes() == expected.tobytes()


def test_a_size_that_fits_only_the_stored_pixels_overrides_the_rotation(tmp_path):
    path = write_image(tmp_path / "a.png", exif=make_exif(6))
    assert read_image_size(path, (200, 100)) == (200, 100)
    assert read_image(path, (200, 100)).tobytes() == make_image().tobytes()
    square = write_image(tmp_path / "b.png", size=(50, 50), exif=make_exif(6))
    assert np.array_equal(read_image(square, (50, 50)), np.rot90(np.asarray(make_image(size=(50, 50))), -1))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"x" * 9000}, {"exif": b"Exif\0\0junk"}])
def test_jpeg_size_is_read_from_the_header(tmp_path, options):
    assert read_image_size(write_image(tmp_path / "a.jpg", size=(301, 17), **options)) == (301, 17)


def test_windows_separators_and_non_ascii_names_resolve(tmp_path):
    write_image(tmp_path / "my photos/猫 é.JPG")
    dataset = load(write_coco_file(tmp_path / "set/a.json", {"..\\my photos\\猫 é.JPG": []}))
    assert read_image(dataset.image_path(0)).size == (200, 100)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such a name")
def test_a_name_that_is_not_utf8_is_rejected(tmp_path):
    write_file(tmp_path / os.fsdecode(b"caf\xe9.jpg"), "")
    with pytest.raises(LabelsetsError, match="not UTF-8; rename"):
        list_images(tmp_path)


def test_the_error_for_an_invalid_image_names_the_file_and_the_cause(tmp_path):
    write_file(tmp_path / "truncated.jpg", write_image(tmp_path / "complete.jpg").read_bytes()[:1000])
    write_file(tmp_path / "text.jpg", "<html>404</html>")
    write_file(tmp_path / "script.jpg", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n")
    write_file(tmp_path / "oversized.ppm", "P5 20000 20000 255\n")
    causes = {
        "missing.jpg": "no such image",
        "truncated.jpg": "cannot decode",
        "text.jpg": "not an image",
        "script.jpg": "not an image",
        "oversized.ppm": "has more than the limit of 178,956,970 pixels",
    }
    for name, cause in causes.items():
        with pytest.raises(LabelsetsError, match=f"{name}: {cause}"):
            read_image(tmp_path / name)
