"""The requirements in setup.cfg, on each platform and together with other libraries."""

from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from labelsets import LabelsetsError
from labelsets.match import encoder

ROOT = Path(__file__).parent.parent


def read_requirements(extra):
    parser = ConfigParser()
    parser.read(ROOT / "setup.cfg", "utf-8")
    return [Requirement(line) for line in parser["options.extras_require"][extra].strip().splitlines()]


@pytest.mark.parametrize(
    ("platform", "machine", "expected_train", "expected_gpu"),
    [
        ("linux", "x86_64", ["faiss-cpu"], ["faiss-gpu"]),
        ("linux", "aarch64", ["faiss-cpu"], ["faiss-cpu"]),
        ("darwin", "arm64", ["faiss-cpu"], ["faiss-cpu"]),
        ("darwin", "x86_64", ["faiss-cpu"], ["faiss-cpu"]),
        ("win32", "AMD64", [], []),
        ("win32", "ARM64", [], []),
    ],
)
def test_faiss_is_required_only_where_it_has_a_wheel(platform, machine, expected_train, expected_gpu):
    environment = {"sys_platform": platform, "platform_machine": machine}
    for extra, expected in (("train", expected_train), ("gpu", expected_gpu)):
        names = [item.name for item in read_requirements(extra) if not item.marker or item.marker.evaluate(environment)]
        assert [name for name in names if name.startswith("faiss")] == expected
        assert "torch" in names


def test_the_gpu_extra_differs_from_the_train_extra_only_in_faiss():
    train, gpu = ({item for item in read_requirements(extra) if "faiss" not in item.name} for extra in ("train", "gpu"))
    assert train == gpu


def test_the_match_extra_accepts_the_versions_that_transformers_requires():
    # The minimum versions of transformers 5.27, which also requires tokenizers<0.24.
    versions = {"huggingface-hub": "2.4.0", "safetensors": "0.8.0", "tokenizers": "0.23.1"}
    for requirement in read_requirements("match"):
        assert versions[requirement.name] in requirement.specifier


def test_the_installed_tokenizers_truncates_and_does_not_pad():
    pytest.importorskip("tokenizers")
    try:
        tokenizer = encoder.Encoder(encoder.EMBEDDING_MODEL).tokenizer
    except LabelsetsError as error:
        pytest.skip(str(error))
    start, dog, end = 101, 3899, 102  # [CLS], "dog" and [SEP] in BERT's uncased vocabulary
    short, long = (encoding.ids for encoding in tokenizer.encode_batch(["dog", "dog " * 200]))
    assert list(short) == [start, dog, end]
    assert list(long) == [start, *[dog] * (encoder.MAX_TOKENS - 2), end]
