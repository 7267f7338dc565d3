"""Works out values that depend only on the position, for every position at once.

A mask has an element for each position and cache slot: a billion of them in a context of 32,000. But a causal or
sliding mask depends only on the age, position - slot. So a value is a table over one of those three variables, and an
op that mixes positions with slots is followed only where its result provably depends on the age alone.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from litert_lm.graph import DType, Value, ops
from litert_lm.loading.tflite.lifting.matching import MAX_DEPTH, unshaped

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum, "floor_mod": np.mod,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "neg": np.negative, "abs": np.abs,
    "sign": np.sign,
}  # fmt: skip
_MAX_WORK = 2**29  # table entries


class Table(NamedTuple):
    over: Literal["nothing", "position", "slot", "age"]
    entries: np.ndarray


class Positions:
    """For one context and one cache length. Slots run along the axis with a given stride, or none if that is None."""

    def __init__(self, context: int, slots: int) -> None:
        self._slots = slots
        self.positions = np.arange(context, dtype=np.int32)
        self.ages = np.arange(1 - slots, context, dtype=np.int32)
        self._work = 0
        self._tables: dict[tuple[Value, int | None], Table | None] = {}

    def spend(self) -> bool:
        """Counts one pass over a table, and says whether the work is still within its limit."""
        self._work += len(self.ages)
        return self._work <= _MAX_WORK

    def by_position(self, x: Value) -> np.ndarray | None:
        return self._entries(self._table(x, None, 0), "position", self.positions)

    def by_age(self, x: Value, stride: int) -> np.ndarray | None:
        return self._entries(self._table(x, stride, 0), "age", self.ages)

    @staticmethod
    def _entries(table: Table | None, over: str, domain: np.ndarray) -> np.ndarray | None:
        return np.broadcast_to(table.entries, domain.shape) if table and table.over in (over, "nothing") else None

    def _table(self, x: Value, stride: int | None, depth: int) -> Table | None:
        if (x, stride) not in self._tables:
            if depth > 2 * MAX_DEPTH or not self.spend():
                self._tables[x, stride] = None
                return None
            self._tables[x, stride] = self._evaluate(x, stride, depth + 1)
        return self._tables[x, stride]

    def _evaluate(self, x: Value, stride: int | None, depth: int) -> Table | None:
        match x.op:
            case ops.Position():
                return Table("position", self.positions)
            case ops.Constant(array):
                return self._constant(array, stride)
            case ops.Reshape():
                return self._table(x.inputs[0], stride, depth)
            case ops.Broadcast() | ops.Concat() if len(set(x.inputs)) == 1:
                return self._repeated(x, stride, depth)
            case ops.DynamicSlice(axis=0) if (x.size, stride) == (self._slots, 1):
                return self._looked_up(unshaped(x.inputs[0]), self._table(x.inputs[1], None, depth))
            case ops.Cast():
                return self._apply(x, lambda entries: entries, stride, depth)
            case ops.Select():
                return self._apply(x, np.where, stride, depth)
            case ops.Unary(function) | ops.Binary(function) if function in _FUNCTIONS:
                return self._apply(x, _FUNCTIONS[function], stride, depth)
        return None

    def _constant(self, array: np.ndarray, stride: int | None) -> Table | None:
        self._work += array.size
        if array.size == 1 or (array == array.flat[0]).all():
            return Table("nothing", np.asarray(array.flat[0]))
        if stride is None:
            return None
        lines = array.reshape(-1, self._slots, stride)
        return Table("slot", lines[0, :, 0]) if (lines == lines[:1, :, :1]).all() else None

    def _looked_up(self, source: Value, row: Table | None) -> Table | None:
        """The position's row of a stored mask, whose diagonals each hold one value."""
        if not isinstance(source.op, ops.Constant) or not row or not np.array_equal(row.entries, self.positions):
            return None
        rows = source.op.array.reshape(-1, self._slots)[: len(self.positions)]
        self._work += rows.size
        if row.over != "position" or len(rows) < len(self.positions) or not (rows[1:, 1:] == rows[:-1, :-1]).all():
            return None
        return Table("age", np.concatenate([rows[0, :0:-1], rows[:, 0]]))

    def _repeated(self, x: Value, stride: int | None, depth: int) -> Table | None:
        source = x.inputs[0]
        for axis in range(len(x.shape)):
            if source.shape[axis] == self._slots and math.prod(x.shape[axis + 1 :]) == stride:
                return self._table(source, math.prod(source.shape[axis + 1 :]), depth)
        return self._table(source, None, depth)

    def _apply(self, x: Value, function: Callable[..., np.ndarray], stride: int | None, depth: int) -> Table | None:
        tables = []
        for source in x.inputs:
            if not (table := self._table(source, stride, depth)):
                return None
            tables.append(table)
        variables = {table.over for table in tables} - {"nothing"}
        if variables == {"position", "slot"} and isinstance(x.op, ops.Binary) and x.inputs[0].dtype is DType.I32:
            entries = self._mixed(x.op.function, *tables)
            return None if entries is None else Table("age", entries)
        if len(variables) > 1:
            return None
        entries = np.asarray(function(*(table.entries for table in tables))).astype(x.dtype.value)
        if (entries == entries.flat[0]).all():  # such as a step's end less its start
            return Table("nothing", np.asarray(entries.flat[0]))
        return Table(variables.pop() if variables else "nothing", entries)

    def _mixed(self, function: str, left: Table, right: Table) -> np.ndarray | None:
        """A difference or comparison of position + a and slot + b, or a test of position % slots against the slot."""
        by_position, by_slot = (left, right) if left.over == "position" else (right, left)
        a, b = int(by_position.entries[0]), int(by_slot.entries[0])
        if max(abs(a), abs(b)) > 2**28 or not np.array_equal(by_slot.entries, np.arange(b, b + self._slots)):
            return None
        if (function == "sub" or function in ops.COMPARISONS) and np.array_equal(
            by_position.entries, self.positions + a
        ):
            pair = self.ages + a, b
            return _FUNCTIONS[function](*(pair if by_position is left else pair[::-1]))
        if function in ("eq", "ne") and np.array_equal(by_position.entries, self.positions % self._slots + b):
            return _FUNCTIONS[function](self.ages % self._slots, 0)
        return None
