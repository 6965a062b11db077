"""Decoding of COCO's compressed RLE counts."""

import numpy as np
import pytest
from pycocotools import mask as codec

from labelsets.geometry.masks import decode_run_lengths


@pytest.mark.parametrize("seed", range(5))
def test_decoding_inverts_the_compression_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    run_lengths = rng.integers(1, 10 ** rng.integers(1, 5, 30))
    width = int(run_lengths.sum())
    rle = codec.frPyObjects({"size": [1, width], "counts": run_lengths.tolist()}, 1, width)
    assert decode_run_lengths(rle["counts"].decode()).tolist() == run_lengths.tolist()
