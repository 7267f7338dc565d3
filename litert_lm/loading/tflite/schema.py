"""The tables of a TFLite model that we need. Each is read on request, and weights stay views of the file."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph.ops import Shape
from litert_lm.loading.tflite.flatbuffer import I32, U8, U32, U64, Table, require, window
from litert_lm.loading.tflite.names import BUILTIN_OPERATORS, TENSOR_TYPES

MAX_RANK = 8
MAX_ELEMENTS = 2**34
_MAX_EXTERNAL_BUFFERS = 2**17
_MAX_SIGNATURES = 256
_BLOCKWISE = 2


class Quantization(NamedTuple):
    """real = (code - zero point) * scale, with one pair for the tensor or for each index along `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int


class BlockQuantization(NamedTuple):
    """The same, with one pair for each `block_size` elements of a row."""

    scales: "Tensor"
    zero_points: "Tensor | None"
    block_size: int


class Tensor(NamedTuple):
    shape: Shape
    type: str
    data: memoryview | None  # None unless it is a constant
    quantization: Quantization | BlockQuantization | None
    is_dynamic: bool  # some lengths are known only at run time
    name: memoryview  # undecoded, since few are read and some are very long

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Operator(NamedTuple):
    name: str  # of a builtin op, or "CUSTOM:" and the name of a custom one
    inputs: tuple[int, ...]  # -1 is an operand left out
    outputs: tuple[int, ...]
    options: Table | None


class Signature(NamedTuple):
    subgraph: "Subgraph"
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class TfliteModel:
    """`weight_groups` holds, by name, the bytes that external buffers may refer to."""

    def __init__(self, data: memoryview, weight_groups: Mapping[str, memoryview] | None = None) -> None:
        require(data[4:8] == b"TFL3", "a graph section holds no TFLite model")
        self._data = data
        self._weight_groups = weight_groups or {}
        self._root = Table(data)
        self._subgraphs = self._root.tables(2)
        self._buffers = self._root.tables(4)

    @cached_property
    def operator_names(self) -> dict[int, str]:
        return dict(enumerate(map(_operator_name, self._root.tables(1))))

    @cached_property
    def _signatures(self) -> dict[str, Table]:
        tables = self._root.tables(7)
        require(len(tables) <= _MAX_SIGNATURES, "a graph has too many signatures")
        return {table.text(2): table for table in tables}

    @property
    def signature_names(self) -> list[str]:
        return list(self._signatures)

    def signature(self, name: str) -> Signature:
        table = self._signatures[name]
        inputs, outputs = ({entry.text(0): entry.scalar(1, U32) for entry in table.tables(field)} for field in (0, 1))
        return Signature(self.subgraph(table.scalar(4, U32)), inputs, outputs)

    def subgraph(self, index: int) -> "Subgraph":
        return Subgraph(self, self._subgraphs[index])

    def metadata(self, name: str) -> memoryview | None:
        return next(
            (self.buffer(entry.scalar(1, U32)) for entry in self._root.tables(6) if entry.text(0) == name), None
        )

    def buffer(self, index: int) -> memoryview | None:
        table = self._buffers[index]
        offset = table.scalar(1, U64)
        return (window(self._data, offset, table.scalar(2, U64)) if offset > 1 else table.bytes(0)) or None

    @cached_property
    def _external_buffers(self) -> dict[int, Table]:
        tables = self._root.tables(9)
        require(len(tables) <= _MAX_EXTERNAL_BUFFERS, "a list is too long")
        return {tables[index].scalar(0, U32): tables[index] for index in range(len(tables))}

    def external_buffer(self, identifier: int) -> memoryview:
        require(identifier in self._external_buffers, "a tensor names a buffer that does not exist")
        table = self._external_buffers[identifier]
        group, packing = self._root.tables(8)[table.scalar(1, U32)].text(0), table.text(4)
        require(group in self._weight_groups, f"it lacks the weights that its graph calls {group!r}")
        if packing not in ("", "none", "unpacked"):
            raise UnsupportedModelError(f"its weights are packed as {packing!r}")
        return window(self._weight_groups[group], table.scalar(2, U64), table.scalar(3, U64))


def _operator_name(table: Table) -> str:
    code = max(table.scalar(0, U8), table.scalar(3, I32))  # the first field is the old one, which stops at 127
    name = BUILTIN_OPERATORS.get(code, f"number {code}")
    return f"CUSTOM:{table.text(1)}" if name == "CUSTOM" else name


class Subgraph:
    def __init__(self, model: TfliteModel, table: Table) -> None:
        self.model = model
        self.inputs, self.outputs = table.ints(1), table.ints(2)
        self._tensor_tables, self._operators = table.tables(0), table.tables(3)
        self._tensors: dict[int, Tensor] = {}

    @property
    def tensor_count(self) -> int:
        return len(self._tensor_tables)

    @property
    def operator_count(self) -> int:
        return len(self._operators)

    def operator(self, index: int) -> Operator:
        table = self._operators[index]
        name = self.model.operator_names.get(table.scalar(0, U32), "")
        require(name, "an op has a code that does not exist")
        return Operator(name, table.ints(1), table.ints(2), table.table(4) or table.table(12))

    def tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            self._tensors[index] = self._read_tensor(index, self._quantization)
        return self._tensors[index]

    def _read_tensor(
        self, index: int, read_quantization: Callable[[Table], Quantization | BlockQuantization | None]
    ) -> Tensor:
        table = self._tensor_tables[index]
        shape = table.ints(0)
        fits = len(shape) <= MAX_RANK and min(shape, default=0) >= 0 and math.prod(shape) <= MAX_ELEMENTS
        require(fits, "a tensor has an impossible shape")
        if table.table(6):
            raise UnsupportedModelError("it has sparse tensors")
        code, buffer, external = table.scalar(1, U8), table.scalar(2, U32), table.scalar(10, U32)
        data = self.model.external_buffer(external) if external else self.model.buffer(buffer) if buffer else None
        parameters = table.table(4)
        quantization = read_quantization(parameters) if parameters else None
        type_name = TENSOR_TYPES.get(code) or f"number {code}"
        return Tensor(shape, type_name, data, quantization, -1 in table.ints(7), table.bytes(3))

    def _quantization(self, table: Table) -> Quantization | BlockQuantization | None:
        if details := table.table(5):
            if table.scalar(4, U8) != _BLOCKWISE:
                raise UnsupportedModelError("it uses a custom or multi-axis quantisation")
            scales, zero_points = details.scalar(0, I32), details.scalar(1, I32)
            return BlockQuantization(
                self._read_tensor(scales, lambda _: None),
                self._read_tensor(zero_points, lambda _: None) if zero_points >= 0 else None,
                details.scalar(2, I32),
            )
        if not table.bytes(2):
            return None
        return Quantization(table.array(2, np.float32), table.array(3, np.int64), table.scalar(6, I32))
