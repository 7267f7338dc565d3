"""The matrix type that every file format maps to without loss. ggml.py has its one more compact form."""

import mmap
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from litert_lm.errors import UnsupportedModelError

CODE_BITS = (2, 4, 8)
GROUP_MULTIPLE = 16


@dataclass(frozen=True, eq=False)
class Weight:
    """A row-major [rows, columns] matrix, of floats or of integer codes.

    Floats: `data` is float32, float16 or bfloat16, and `scales` is None.

    Codes: `data` is uint8 [rows, ceil(columns * bits / 8)], two's complement, first element in the lowest bits, as
    TFLite stores them. An element is `code * scale + offset`, with one scale and optional offset (float16 or float32,
    [rows, groups]) for each `group_size` columns.

    `data` is usually a view of a mapped file. Back ends share storage by identity, so tied weights are one object.
    """

    data: np.ndarray
    columns: int
    bits: int
    scales: np.ndarray | None = None
    offsets: np.ndarray | None = None
    group_size: int = 0

    @classmethod
    def of_floats(cls, data: np.ndarray) -> Self:
        return cls(data, data.shape[1], data.itemsize * 8)

    @classmethod
    def of_codes(
        cls, codes: np.ndarray, bits: int, scales: np.ndarray, group_size: int, offsets: np.ndarray | None = None
    ) -> Self:
        """Packs signed codes that are given one to an element."""
        rows, columns = codes.shape
        per_byte = 8 // bits
        fields = np.pad(codes.astype(np.int8), ((0, 0), (0, -columns % per_byte))).view(np.uint8) & (2**bits - 1)
        packed = np.zeros((rows, fields.shape[1] // per_byte), np.uint8)
        for index in range(per_byte):
            packed |= fields[:, index::per_byte] << (index * bits)
        return cls(packed, columns, bits, scales, offsets, group_size)

    def __post_init__(self) -> None:
        if self.scales is None:
            return
        if self.bits not in CODE_BITS:
            raise UnsupportedModelError(f"Weights of {self.bits} bits are not supported; use one of {CODE_BITS}.")
        if self.group_size < self.columns and (self.group_size <= 0 or self.group_size % GROUP_MULTIPLE):
            raise UnsupportedModelError(
                f"Weights quantised in groups of {self.group_size} are not supported; "
                f"use a multiple of {GROUP_MULTIPLE}, or one scale a row."
            )

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def is_consistent(self) -> bool:
        """Whether the arrays are as described above. Kernels read them without checks."""
        if self.data.ndim != 2 or not self.data.size:
            return False
        if self.scales is None:
            return self.data.dtype.name in ("float32", "float16", "bfloat16") and self.data.shape[1] == self.columns
        shapes = (self.rows, 1), (self.rows, -(-self.columns // max(self.group_size, 1)))
        planes = [plane for plane in (self.scales, self.offsets) if plane is not None]
        return (
            (self.data.dtype, self.data.shape[1]) == (np.uint8, -(-self.columns * self.bits // 8))
            and self.scales.shape in shapes
            and all(plane.shape == self.scales.shape and plane.dtype in (np.float16, np.float32) for plane in planes)
        )

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in (self.data, self.scales, self.offsets) if plane is not None)

    def take(self, rows: slice | np.ndarray) -> Self:
        """Some of the rows, in the same format."""
        scales, offsets = (None if plane is None else plane[rows] for plane in (self.scales, self.offsets))
        return replace(self, data=self.data[rows], scales=scales, offsets=offsets)

    def codes(self) -> np.ndarray:
        """The signed codes, one to an int8 element."""
        per_byte = 8 // self.bits
        codes = np.empty((*self.data.shape, per_byte), np.int8)
        for index in range(per_byte):
            codes[..., index] = (self.data << (8 - self.bits * (index + 1))).view(np.int8) >> (8 - self.bits)
        return codes.reshape(self.rows, -1)[:, : self.columns]

    def to_float32(self) -> np.ndarray:
        if self.scales is None:
            return self.data.astype(np.float32, copy=False)
        values = self.codes() * self._per_column(self.scales)
        return values if self.offsets is None else values + self._per_column(self.offsets)

    def _per_column(self, plane: np.ndarray) -> np.ndarray:
        plane = plane.astype(np.float32)
        return plane if plane.shape[1] == 1 else plane.repeat(self.group_size, axis=1)[:, : self.columns]


def release_pages(array: np.ndarray) -> None:
    """Lets the system drop the pages behind a view of a read-only mapped file. They return if it is read again."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not hasattr(owner, "madvise") or not array.size:
        return
    whole = np.frombuffer(owner, np.uint8)
    if whole.flags.writeable:  # dropping a private page would lose what was written to it
        return
    begin, end = (address - whole.ctypes.data for address in np.lib.array_utils.byte_bounds(array))
    begin -= begin % mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, begin, end - begin)
