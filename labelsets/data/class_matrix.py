"""A boolean matrix with one row per image and one column per class, such as C⁺. It stores one bit per entry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from .taxonomy import remap_class_mask

MAX_DENSE_ENTRIES = 1 << 22  # unpacked at a time; a million images of a thousand classes would take a gigabyte


@dataclass(frozen=True, eq=False)
class ClassMatrix:
    """Immutable bool [N, C]. The operators also accept a dense mask that broadcasts, such as [C] or [N, 1]."""

    _bits: np.ndarray = field(repr=False)  # uint8 [N, ceil(C / 8)], with zeros after the last class
    class_count: int

    @classmethod
    def from_dense(cls, mask: np.ndarray) -> "ClassMatrix":
        return cls(np.packbits(mask, axis=-1), mask.shape[-1])

    @classmethod
    def from_pairs(cls, rows: ArrayLike, labels: ArrayLike, shape: tuple[int, int]) -> "ClassMatrix":
        """Return the matrix of `shape` that is true at each (row, label)."""
        rows, labels = np.asarray(rows, np.int64), np.asarray(labels, np.int64)
        bits = np.zeros((shape[0], -(-shape[1] // 8)), np.uint8)
        np.bitwise_or.at(bits, (rows, labels >> 3), (128 >> (labels & 7)).astype(np.uint8))
        return cls(bits, shape[1])

    @classmethod
    def full(cls, shape: tuple[int, int], value: bool) -> "ClassMatrix":
        return cls(np.tile(np.packbits(np.full(shape[1], value)), (shape[0], 1)), shape[1])

    @classmethod
    def concatenate(cls, parts: Sequence["ClassMatrix"]) -> "ClassMatrix":
        return cls(np.concatenate([part._bits for part in parts]), parts[0].class_count)

    def __len__(self) -> int:
        return len(self._bits)

    def __getitem__(self, rows: np.ndarray | slice) -> "ClassMatrix":
        return ClassMatrix(self._bits[rows], self.class_count)

    def __and__(self, other: "ClassMatrix | np.ndarray") -> "ClassMatrix":
        return ClassMatrix(self._bits & self._pack_operand(other), self.class_count)

    def __or__(self, other: "ClassMatrix | np.ndarray") -> "ClassMatrix":
        return ClassMatrix(self._bits | self._pack_operand(other), self.class_count)

    def __xor__(self, other: "ClassMatrix | np.ndarray") -> "ClassMatrix":
        return ClassMatrix(self._bits ^ self._pack_operand(other), self.class_count)

    def __invert__(self) -> "ClassMatrix":
        return self ^ np.ones(self.class_count, bool)

    def _pack_operand(self, other: "ClassMatrix | np.ndarray") -> np.ndarray:
        if isinstance(other, ClassMatrix):
            return other._bits
        if other.shape[-1] == 1:
            return np.packbits(np.ones(self.class_count, bool)) * other
        return np.packbits(other, axis=-1)

    def to_dense(self, rows: int | np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.unpackbits(self._bits[rows], axis=-1, count=self.class_count).view(bool)

    def tobytes(self) -> bytes:
        """Return the packed rows. The checksums in stored splits and runs depend on this layout."""
        return self._bits.tobytes()

    def get_entries(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the value at each (row, label)."""
        return self._bits[rows, labels >> 3] & (128 >> (labels & 7)) > 0

    def any_per_row(self) -> np.ndarray:
        return self._bits.any(axis=1)

    def count_per_row(self) -> np.ndarray:
        return np.bitwise_count(self._bits).sum(axis=1)

    def count_per_class(self) -> np.ndarray:
        return np.sum([mask.sum(axis=0) for mask in self._iter_dense_chunks()], axis=0)

    def merge_rows(self, sources: np.ndarray, targets: np.ndarray) -> "ClassMatrix":
        """Return a copy in which each row in `targets` is its union with the corresponding row in `sources`."""
        bits = self._bits.copy()
        np.bitwise_or.at(bits, targets, bits[sources])
        return ClassMatrix(bits, self.class_count)

    def remap(self, targets: np.ndarray, class_count: int, reduction: np.ufunc) -> "ClassMatrix":
        """Apply `remap_class_mask` to every row."""
        masks = (remap_class_mask(mask, targets, class_count, reduction) for mask in self._iter_dense_chunks())
        return self.concatenate([self.from_dense(mask) for mask in masks])

    def _iter_dense_chunks(self) -> Iterator[np.ndarray]:
        row_count = MAX_DENSE_ENTRIES // max(self.class_count, 1)
        return (self.to_dense(slice(start, start + row_count)) for start in range(0, max(len(self), 1), row_count))
