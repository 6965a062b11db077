import pytest
import torch

from labelsets import load
from labelsets.data.synthetic import draw_shapes
from labelsets.engine import train
from labelsets.split import split

torch.set_num_threads(1)  # these models are too small to benefit from more threads


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """16 fully labeled images."""
    return draw_shapes(tmp_path_factory.mktemp("shapes"), 16)


@pytest.fixture(scope="session")
def split_directory(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    shapes.save(directory / "shapes.json")
    split(directory / "shapes.json", mode="disjoint", val=shapes).save(directory / "split")
    return directory / "split"


@pytest.fixture(scope="session")
def parts(split_directory):
    """The images of `shapes` as three label sets of two classes each."""
    return load(split_directory)


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    """60 fully labeled images that `detector` was not trained on."""
    return draw_shapes(tmp_path_factory.mktemp("unseen"), 60, seed=2)


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    """A Mask R-CNN that detects nearly every shape."""
    directory = tmp_path_factory.mktemp("detector")
    dataset = draw_shapes(directory / "images", 200, seed=1)
    return train(dataset, directory / "run", preset="demo", masks=True, settings={"max_steps": 300, "workers": 0})


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Give each test an empty feature cache, outside the user's."""
    monkeypatch.setenv("LABELSETS_CACHE", str(tmp_path / "cache"))
