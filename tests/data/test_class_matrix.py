"""Every `ClassMatrix` operation against dense numpy, on random matrices."""

import operator

import numpy as np
import pytest

from labelsets.data import class_matrix
from labelsets.data.class_matrix import ClassMatrix

SHAPES = [(13, class_count) for class_count in (1, 7, 8, 9, 16, 21)] + [(1, 11), (0, 11), (5, 0)]


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture(params=SHAPES, ids=str)
def dense(request, rng, monkeypatch):
    """A random mask whose rows range from all false to all true. Most masks span several chunks."""
    monkeypatch.setattr(class_matrix, "MAX_DENSE_ENTRIES", 50)
    return rng.random(request.param) < rng.choice([0, 0.2, 0.5, 1], (request.param[0], 1))


def assert_matrix_equal(matrix, expected):
    assert (len(matrix), matrix.class_count) == expected.shape
    np.testing.assert_array_equal(matrix.to_dense(), expected, strict=True)
    assert matrix.tobytes() == np.packbits(expected, axis=1).tobytes()  # the padding bits must be zero


def sample_rows(rng, dense):
    """Return random rows, with repeats."""
    return rng.choice(len(dense), 2 * len(dense))


def test_constructors(dense):
    assert_matrix_equal(ClassMatrix.from_dense(dense), dense)
    rows, labels = np.tile(np.nonzero(dense), 2)  # each pair twice
    assert_matrix_equal(ClassMatrix.from_pairs(rows.tolist(), labels.tolist(), dense.shape), dense)
    for value in (False, True):
        assert_matrix_equal(ClassMatrix.full(dense.shape, value), np.full(dense.shape, value))


def test_concatenate(dense):
    parts = [dense, dense[:0], ~dense[::2]]
    assert_matrix_equal(ClassMatrix.concatenate([*map(ClassMatrix.from_dense, parts)]), np.concatenate(parts))


def test_row_indexing(dense, rng):
    matrix = ClassMatrix.from_dense(dense)
    for rows in (sample_rows(rng, dense), rng.random(len(dense)) < 0.5, slice(1, None, 2)):
        assert_matrix_equal(matrix[rows], dense[rows])
        np.testing.assert_array_equal(matrix.to_dense(rows), dense[rows], strict=True)
    assert [matrix.to_dense(row).tolist() for row in range(len(dense))] == dense.tolist()


@pytest.mark.parametrize("operation", [operator.and_, operator.or_, operator.xor])
def test_binary_operators(dense, rng, operation):
    matrix, other = ClassMatrix.from_dense(dense), rng.random(dense.shape) < 0.5
    assert_matrix_equal(operation(matrix, ClassMatrix.from_dense(other)), operation(dense, other))
    for operand in (other, rng.random(dense.shape[1]) < 0.5, rng.random((len(dense), 1)) < 0.5):
        assert_matrix_equal(operation(matrix, operand), operation(dense, operand))
    assert_matrix_equal(matrix, dense)


def test_invert(dense):
    assert_matrix_equal(~ClassMatrix.from_dense(dense), ~dense)


def test_get_entries(dense):
    rows, labels = np.indices(dense.shape).reshape(2, -1)
    assert ClassMatrix.from_dense(dense).get_entries(rows, labels).tolist() == dense.ravel().tolist()


def test_reductions(dense):
    matrix = ClassMatrix.from_dense(dense)
    assert matrix.any_per_row().tolist() == dense.any(axis=1).tolist()
    assert matrix.count_per_row().tolist() == dense.sum(axis=1).tolist()
    assert matrix.count_per_class().tolist() == dense.sum(axis=0).tolist()


def test_counts_do_not_overflow_a_byte():
    matrix = ClassMatrix.full((300, 301), True)
    assert set(matrix.count_per_row().tolist()) == {301} and set(matrix.count_per_class().tolist()) == {300}


def test_merge_rows(dense, rng):
    matrix, expected = ClassMatrix.from_dense(dense), dense.copy()
    sources, targets = sample_rows(rng, dense), sample_rows(rng, dense)
    for source, target in zip(sources, targets, strict=True):
        expected[target] |= dense[source]
    assert_matrix_equal(matrix.merge_rows(sources, targets), expected)
    assert_matrix_equal(matrix, dense)


@pytest.mark.parametrize("reduction", [np.logical_and, np.logical_or])
@pytest.mark.parametrize("class_count", [3, 8, 30])
def test_remap(dense, rng, reduction, class_count):
    targets = rng.integers(-1, class_count, dense.shape[1])
    expected = np.zeros((len(dense), class_count), bool)
    for label in set(targets.tolist()) - {-1}:
        expected[:, label] = reduction.reduce(dense[:, targets == label], axis=1)
    assert_matrix_equal(ClassMatrix.from_dense(dense).remap(targets, class_count, reduction), expected)
