"""How kernels read a `Weight` where it lies, and share its rows between threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litert_lm.backends.cpu.compiled.jit import F16, F32, I8, I16, I32, I64, Code, Expr, Variable
from litert_lm.graph import Weight

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# A product's input starts with two counters, of rows claimed and rows done, each in a cache line of its own.
HEADER_BYTES = 128
_MOST_SPINS = 200_000


class Format(NamedTuple):
    """What a kernel is compiled for. Types are numpy's names; that of an absent plane is empty."""

    bits: int
    data: str
    scales: str
    offsets: str
    group: int  # 0 where a row has one scale

    @classmethod
    def of(cls, weight: Weight) -> "Format":
        data, scales, offsets = ("" if plane is None else plane.dtype.name for plane in planes(weight))
        return cls(weight.bits, data, scales, offsets, weight.group_size * (weight.group_size < weight.columns))

    @property
    def zero(self) -> int:
        """What is added to a code to make it unsigned."""
        return 2 ** (self.bits - 1)

    @property
    def block(self) -> int:
        """Columns that share a scale, and are unpacked together."""
        return 16 if self.group % 32 else 32


def planes(weight: Weight) -> tuple[np.ndarray | None, ...]:
    return weight.data, weight.scales, weight.offsets


def describe(weight: Weight) -> np.ndarray:
    """What `Stored` reads."""
    places = [(0, 0) if plane is None else (plane.ctypes.data, plane.strides[0]) for plane in planes(weight)]
    return np.array([(weight.rows, weight.columns), *places], np.int64)


def load_floats(address: Expr, dtype: str, lanes: int = 0) -> Expr:
    if dtype == "bfloat16":
        return (address.load(I16, lanes).convert("zext", I32) << 16).view(F32)
    return address.load(F16, lanes).convert("fpext", F32) if dtype == "float16" else address.load(F32, lanes)


class Stored:
    def __init__(self, format: Format, description: Expr) -> None:
        self.format = format
        self.rows, self.columns, *places = ((description + 8 * index).load(I64) for index in range(8))
        self._data, self._scales, self._offsets = zip(places[::2], places[1::2], strict=True)
        self.row_bytes = self._data[1]

    def address(self, row: Expr, column: Expr) -> Expr:
        bits = self.format.bits
        return self._data[0] + row * self.row_bytes + (column // (8 // bits) if bits < 8 else column * (bits // 8))

    def scales(self, row: Expr, column: Expr, count: int = 0) -> Expr:
        return self._group_values(self._scales, self.format.scales, row, column, count)

    def offsets(self, row: Expr, column: Expr, count: int = 0) -> Expr:
        return self._group_values(self._offsets, self.format.offsets, row, column, count)

    def _group_values(self, plane: tuple[Expr, Expr], dtype: str, row: Expr, column: Expr, count: int) -> Expr:
        within = column // self.format.group * FLOAT_BYTES[dtype] if self.format.group else 0
        return load_floats(plane[0] + row * plane[1] + within, dtype, count)

    def unsigned_codes(self, row: Expr, column: Expr) -> Expr:
        """A block's, one to a byte."""
        bits, width = self.format.bits, 8
        codes = self.address(row, column).load(I8, self.format.block * bits // 8)
        while width > bits:
            width //= 2
            interleaved = (lane // 2 + lane % 2 * codes.lanes for lane in range(2 * codes.lanes))
            codes = (codes & (2**width - 1)).shuffle(interleaved, codes >> width)
        return codes ^ self.format.zero


@dataclass(frozen=True)
class Progress:
    """Every thread calls a product with the same input, whose header says which rows are left."""

    code: Code
    header: Expr

    def reset(self) -> None:
        self.header.store(self.code.constant(None, I8, HEADER_BYTES))

    def claims(self, rows: Expr, count: Expr | int) -> Iterator[tuple[Expr, Expr]]:
        for first in self.code.while_below(lambda: self.header.atomic_add(count), rows):
            end = (first + count).min(rows)
            yield first, end
            (self.header + 64).atomic_add(end - first)

    def rows_left(self, rows: Expr, waits: Expr) -> Expr:
        """If `waits` is 1, gives the others a moment to finish, which is much quicker than sleeping."""
        spins = Variable(waits * _MOST_SPINS)

        def left() -> Expr:
            return rows - (self.header + 64).atomic_load()

        for _ in self.code.while_below(lambda: self.code.constant(0) - left().min(spins.get()), 0):
            spins.set(spins.get() - 1)
        return left()
