"""FlatBuffer tables, read with every offset checked. The `flatbuffers` package checks none, and is far slower."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from litert_lm.errors import ModelFormatError

U8, U16, I32, U32, U64, F32 = (struct.Struct("<" + code) for code in "BHiIQf")
_MAX_FIELDS = 16  # no table that we read has more
_FIELD_OFFSETS = [struct.Struct(f"<{count}H") for count in range(_MAX_FIELDS + 1)]
_MAX_LIST = 4096
_OUTSIDE = "an offset points outside its section"


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ModelFormatError(fault)


def _read(layout: struct.Struct, data: memoryview, at: int) -> tuple[Any, ...]:
    if not 0 <= at <= len(data) - layout.size:
        raise ModelFormatError(_OUTSIDE)
    return layout.unpack_from(data, at)


def window(data: memoryview, start: int, length: int) -> memoryview:
    require(start + length <= len(data), _OUTSIDE)
    return data[start : start + length]


class Table:
    """Fields are numbered as in the schema, where a union counts twice: its type, then its value."""

    __slots__ = ("_at", "_data", "_offsets")

    def __init__(self, data: memoryview, reference: int = 0) -> None:
        """`reference` is the place of the offset that leads to the table. The root's is 0."""
        self._data = data
        self._at = at = reference + _read(U32, data, reference)[0]
        vtable = at - _read(I32, data, at)[0]
        count = _read(U16, data, vtable)[0] // 2 - 2
        self._offsets = _read(_FIELD_OFFSETS[min(max(count, 0), _MAX_FIELDS)], data, vtable + 4)

    def _place(self, field: int) -> int:
        """0 if the field is absent."""
        offset = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self._at + offset

    def scalar(self, field: int, layout: struct.Struct, default: Any = 0) -> Any:
        place = self._place(field)
        return _read(layout, self._data, place)[0] if place else default

    def table(self, field: int) -> "Table | None":
        place = self._place(field)
        return Table(self._data, place) if place else None

    def _vector(self, field: int, item_size: int) -> tuple[int, int]:
        """The place of the first item, and how many there are."""
        if not (place := self._place(field)):
            return 0, 0
        place += _read(U32, self._data, place)[0]
        (count,) = _read(U32, self._data, place)
        require(place + 4 + count * item_size <= len(self._data), _OUTSIDE)
        return place + 4, count

    def tables(self, field: int) -> "Tables":
        return Tables(self._data, *self._vector(field, 4))

    def bytes(self, field: int) -> memoryview:
        start, count = self._vector(field, 1)
        return self._data[start : start + count]

    def array(self, field: int, dtype: type[np.generic]) -> np.ndarray:
        start, count = self._vector(field, np.dtype(dtype).itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def ints(self, field: int) -> tuple[int, ...]:
        start, count = self._vector(field, 4)
        require(count <= _MAX_LIST, "a list is too long")
        return struct.unpack_from(f"<{count}i", self._data, start)

    def text(self, field: int) -> str:
        data = self.bytes(field)
        require(len(data) <= _MAX_LIST, "a name is too long")
        return str(data, "utf-8", "replace")


class Tables:
    """A vector of tables, each read when it is asked for."""

    def __init__(self, data: memoryview, start: int, count: int) -> None:
        self._data, self._start, self._count = data, start, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Table:
        require(0 <= index < self._count, "an index points outside its list")
        return Table(self._data, self._start + 4 * index)

    def __iter__(self) -> Iterator[Table]:
        require(self._count <= _MAX_LIST, "a list is too long")
        return map(self.__getitem__, range(self._count))
