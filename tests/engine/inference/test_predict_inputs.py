"""For both tasks, `predict` gives the same result for a path, a PIL image and a uint8 array."""

import numpy as np
import pytest
from model_harness import train_tiny_model
from PIL import Image

from labelsets import LabelsetsError
from labelsets.predictions import Prediction


@pytest.fixture(scope="module", params=["detection", "semantic"])
def predictor(request, shapes, tmp_path_factory):
    if request.param == "detection":
        return request.getfixturevalue("detector")
    return train_tiny_model(shapes, tmp_path_factory.mktemp("segmenter"), 80, {"epochs": 20}, task="semantic")


def read_array(path):
    return np.array(Image.open(path))


def get_outputs(result):
    """Return the content of a `Prediction` or a `Segmentation`, which must have a class, as comparable values."""
    assert result.names
    if isinstance(result, Prediction):
        return result.size, result.names, result.boxes.tolist(), result.scores.tolist(), result.rles
    return result.labels.tolist()


def add_alpha_channel(array):
    return np.dstack([array, np.random.default_rng(0).integers(256, size=array.shape[:2], dtype=np.uint8)])


CONVERSIONS = {
    "PIL RGB": Image.fromarray,
    "PIL RGBA": lambda array: Image.fromarray(add_alpha_channel(array)),
    "RGB": np.copy,
    "RGBA": add_alpha_channel,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "column-major": np.asfortranarray,
    "strided": lambda array: array.repeat(2, axis=1)[:, ::2],
    "reversed BGR": lambda array: array[..., ::-1].copy()[..., ::-1],
    "transposed CHW": lambda array: array.transpose(2, 0, 1).copy().transpose(1, 2, 0),
}


@pytest.mark.parametrize("convert_array", CONVERSIONS.values(), ids=CONVERSIONS)
def test_an_image_in_memory_gives_the_result_of_its_file(predictor, unseen, convert_array):
    path = unseen.image_path(0)
    result, expected = predictor.predict(convert_array(read_array(path))), predictor.predict(path)
    assert get_outputs(result) == get_outputs(expected)
    assert result.draw().tobytes() == expected.draw().tobytes()


def test_the_channel_order_affects_the_result(predictor, unseen):
    """Otherwise the other tests could not detect swapped channels."""
    array = read_array(unseen.image_path(0))
    assert get_outputs(predictor.predict(array[..., ::-1])) != get_outputs(predictor.predict(array))


def test_a_grayscale_image_gives_the_result_of_its_file(predictor, unseen, tmp_path):
    image = Image.open(unseen.image_path(0)).convert("L")
    image.save(tmp_path / "gray.png")
    array, expected = np.array(image), get_outputs(predictor.predict(tmp_path / "gray.png"))
    for source in (image, array, array[..., None], np.dstack([array] * 3)):
        assert get_outputs(predictor.predict(source)) == expected


def test_several_images_give_a_list_in_their_order(predictor, unseen):
    paths = [unseen.image_path(row) for row in range(3)]
    arrays, expected = [*map(read_array, paths)], [*map(get_outputs, predictor.predict(paths))]
    assert expected[0] != expected[1] != expected[2]
    for images in (arrays, np.stack(arrays), iter(arrays), (str(paths[0]), Image.open(paths[1]), arrays[2])):
        assert [*map(get_outputs, predictor.predict(images))] == expected


@pytest.mark.parametrize("image_count", [0, 1])
def test_a_4d_array_always_gives_a_list(predictor, image_count):
    results = predictor.predict(np.zeros((image_count, 96, 128, 3), np.uint8))
    assert isinstance(results, list)
    assert len(results) == image_count


def test_a_result_is_independent_of_later_writes_to_its_array(predictor, unseen):
    array = read_array(unseen.image_path(0))
    result = predictor.predict(array)
    expected_bytes = result.draw().tobytes()
    assert np.array_equal(array, read_array(unseen.image_path(0)))
    array[:] = 0
    assert result.draw().tobytes() == expected_bytes


@pytest.mark.parametrize(
    ("images", "description"),
    [
        (np.zeros((96, 128, 3), np.float32), "dtype float32 and shape (96, 128, 3)"),
        (np.zeros((96, 128)), "dtype float64 and shape (96, 128)"),
        (np.zeros((3, 96, 128), np.uint8), "dtype uint8 and shape (3, 96, 128)"),
        (np.zeros((2, 3, 96, 128), np.uint8), "dtype uint8 and shape (3, 96, 128)"),
        ([np.zeros((96, 128, 3), np.uint8), np.zeros((96, 128, 3))], "dtype float64 and shape (96, 128, 3)"),
        (np.zeros((0, 128, 3), np.uint8), "dtype uint8 and shape (0, 128, 3)"),
    ],
    ids=["float", "float grayscale", "channels first", "channels-first batch", "float in a list", "empty"],
)
def test_the_error_for_an_invalid_array_names_the_expected_and_actual_layout(predictor, images, description):
    with pytest.raises(LabelsetsError, match=r"uint8 array of shape \(height, width, 3\)") as error:
        predictor.predict(images)
    assert str(error.value).endswith(description)
    assert "\n" not in str(error.value)
