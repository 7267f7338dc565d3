"""softmax(mask(queries @ keys)) @ values, over two states that each step writes one slot of."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from litert_lm.graph import KvCache, State, Value, build, ops
from litert_lm.graph.ops import Shape
from litert_lm.loading.tflite.lifting.matching import (
    MAX_DEPTH,
    either_order,
    operands,
    reduced_rows,
    row_statistic,
    scaled,
    unshaped,
)
from litert_lm.loading.tflite.lifting.positions import Positions

# A score this low counts as hidden. The converter's mildest mask is -10,000, whose exp is 0.
_HIDDEN = -1e4
_MAX_SLOTS = 2**21
_MAX_CACHE_LENGTHS = 8


class _Axis(NamedTuple):
    role: str  # "head", "slot", "element" or "copy"
    length: int


class _CacheView(NamedTuple):
    """An operand of a matmul that shows a state, after this step's write, with its axes rearranged."""

    entry: Value  # [heads, size]: what the step writes
    axes: list[list[_Axis]]  # what each axis of the operand is made of
    factor: float
    name: str  # the state's


class _Scores(NamedTuple):
    product: Value
    scale: float
    soft_cap: float | None
    window: int | None


class AttentionLifter:
    """`next_state` gives the value that a state is set to after the step, if that has been computed yet."""

    def __init__(self, context: int, next_state: Callable[[State], Value | None]) -> None:
        self._context = context
        self._next_state = next_state
        self._positions: dict[int, Positions] = {}
        self._entries: dict[tuple[Value, int], tuple[Value, int, State] | None] = {}
        self._writes: dict[tuple[Value, Value, int | None], Value] = {}

    def attention(self, value: Value) -> Value | None:
        slots = value.inputs[0].shape[-1]
        if not (masked := _softmax_input(value.inputs[0], slots)) or not self._prepare(slots):
            return None
        if not (scores := self._scores(masked, slots)) or scores.product.shape[-1] != slots:
            return None
        keys, values = self._view(scores.product.inputs[1], slots), self._view(value.inputs[1], slots)
        if not keys or not values or keys.entry.shape != values.entry.shape:
            return None
        heads, size = keys.entry.shape
        slot, element = [_Axis("slot", slots)], [_Axis("element", size)]
        if keys.axes[-2:] != [element, slot] or values.axes[-2:] != [slot, element]:
            return None
        if not _heads_lead(keys.axes[:-2]) or not _heads_lead(values.axes[:-2]):
            return None
        queries, factor = _unscaled_queries(scores.product.inputs[0])
        scale = scores.scale * keys.factor * factor
        if not 0 < scale < 1e30:
            return None
        key = keys.entry, values.entry, scores.window
        if key not in self._writes:  # layers that share a cache share its write
            cache = KvCache(heads, size, scores.window, (keys.name, values.name))
            self._writes[key] = build.cache_write(cache, keys.entry, values.entry)
        queries = build.reshape(queries, (queries.size // size, size))
        mixed = build.attention(queries, self._writes[key], scale, scores.soft_cap)
        return build.reshape(mixed if values.factor == 1 else build.mul(mixed, values.factor), value.shape)

    def _prepare(self, slots: int) -> bool:
        """Whether another proof over this many slots is within the limits."""
        if slots not in self._positions and slots <= _MAX_SLOTS and len(self._positions) < _MAX_CACHE_LENGTHS:
            self._positions[slots] = Positions(self._context, slots)
        return slots in self._positions and self._positions[slots].spend()

    def _scores(self, x: Value, slots: int) -> _Scores | None:
        positions = self._positions[slots]
        visible = np.ones(len(positions.ages), bool)
        x, scale = scaled(x)
        for _ in range(MAX_DEPTH):
            if not (step := _unmasked(x, scale, positions)):
                break
            visible &= step[1]
            x, factor = scaled(step[0])
            scale *= factor
        soft_cap = None
        if inner := operands(x, "tanh"):
            x, factor = scaled(inner[0])
            soft_cap, scale = scale, scale * factor
        # A slot is empty at a negative age. Otherwise it holds the position age % slots steps back.
        window = int(visible[slots - 1 : 2 * slots - 1].sum())
        is_window = window and np.array_equal(visible, (positions.ages >= 0) & (positions.ages % slots < window))
        if not is_window or not isinstance(x.op, ops.MatMul) or (soft_cap is not None and soft_cap <= 0):
            return None
        return _Scores(x, scale, soft_cap, window if window < self._context else None)

    def _view(self, operand: Value, slots: int) -> _CacheView | None:
        x, factor, steps = operand, 1.0, []
        for _ in range(MAX_DEPTH):
            x, more = scaled(x)
            factor *= more
            if not isinstance(x.op, ops.Transpose | ops.Broadcast | ops.Concat) or len(set(x.inputs)) > 1:
                break
            steps.append(x)
            x = x.inputs[0]
        if (x, slots) not in self._entries:
            self._entries[x, slots] = self._written_entry(x, slots)
        if not (written := self._entries[x, slots]):
            return None
        entry, slot_axis, state = written
        roles = ["head"] * (len(x.shape) - 2) + ["element"]
        roles.insert(slot_axis, "slot")
        axes: list[_Axis] | None = [_Axis(*pair) for pair in zip(roles, x.shape, strict=True) if pair[1] > 1]
        if sum(axis.role == "head" for axis in axes or ()) > 1:
            return None
        for step in reversed(steps):
            axes = axes and _rearrange(axes, step)
        groups = axes and _group(axes, operand.shape)
        return _CacheView(entry, groups, factor, state.name) if groups else None

    def _written_entry(self, updated: Value, slots: int) -> tuple[Value, int, State] | None:
        """(entry, slot axis, state) if `updated` is the next state: the old with slot position % slots replaced."""
        if not isinstance(updated.op, ops.UpdateSlice | ops.Select) or len(updated.shape) < 2:
            return None
        old = unshaped(updated.inputs[0 if isinstance(updated.op, ops.UpdateSlice) else 2])
        if not isinstance(old.op, ops.StateRead) or self._next_state(old.op.state) is not updated:
            return None
        positions = self._positions[slots]
        for axis in (axis for axis, length in enumerate(updated.shape) if length == slots):
            entry = _sliced_in(updated, axis, positions) or _selected_in(updated, axis, positions)
            if entry and entry.size * slots == updated.size:
                size = updated.shape[-2 if axis == len(updated.shape) - 1 else -1]
                return build.reshape(entry, (entry.size // size, size)), axis, old.op.state
        return None


def _softmax_input(x: Value, length: int) -> Value | None:
    if not (quotient := operands(x, "div")) or not (total := row_statistic(quotient[1], length)):
        return None
    weights = unshaped(quotient[0])
    if reduced_rows(total, "sum", length) is not weights or not (exponent := operands(weights, "exp")):
        return None
    difference = operands(exponent[0], "sub")  # taking any one number from a whole row changes nothing
    return difference[0] if difference and row_statistic(difference[1], length) else exponent[0]


def _unmasked(x: Value, scale: float, positions: Positions) -> tuple[Value, np.ndarray] | None:
    """(scores, which ages stay visible) if `x`, which the softmax sees times `scale`, is scores with a mask applied."""
    for scores, mask in either_order(x, "add"):
        added = positions.by_age(mask, 1)
        if added is not None and ((added == 0) | (added * scale <= _HIDDEN)).all():
            return scores, added == 0
    if isinstance(x.op, ops.Select) and (chosen := positions.by_age(x.inputs[0], 1)) is not None:
        for scores, filler, visible in ((x.inputs[1], x.inputs[2], chosen), (x.inputs[2], x.inputs[1], ~chosen)):
            filled = positions.by_age(filler, 1)
            if filled is not None and (filled * scale <= _HIDDEN).all():
                return scores, visible
    return None


def _sliced_in(updated: Value, axis: int, positions: Positions) -> Value | None:
    if not isinstance(updated.op, ops.UpdateSlice) or updated.op.axis != axis:
        return None
    starts = positions.by_position(updated.inputs[2])
    fits = starts is not None and np.array_equal(starts, positions.positions % updated.shape[axis])
    return updated.inputs[1] if fits else None


def _selected_in(updated: Value, axis: int, positions: Positions) -> Value | None:
    """select(is the slot, outer product of a one-hot vector and the entry, state), as rings are written."""
    if not isinstance(updated.op, ops.Select):
        return None
    slots, stride = updated.shape[axis], math.prod(updated.shape[axis + 1 :])
    is_slot = positions.ages % slots == 0
    chosen, spread = positions.by_age(updated.inputs[0], stride), unshaped(updated.inputs[1])
    if chosen is None or not np.array_equal(chosen, is_slot):
        return None
    if not isinstance(spread.op, ops.MatMul) or spread.inputs[0].shape[-1] != 1:
        return None
    if spread.shape[-2:] == (slots, stride):
        one_hot, entry = spread.inputs
    elif (spread.shape[-1], stride) == (slots, 1):
        entry, one_hot = spread.inputs
    else:
        return None
    weights = positions.by_age(one_hot, 1)
    return entry if weights is not None and (weights[is_slot] == 1).all() else None


def _group(axes: list[_Axis], shape: Shape) -> list[list[_Axis]] | None:
    """The axes that make up each axis of `shape`, unless it cuts one of them in two."""
    groups, rest = [], axes[::-1]
    for length in shape:
        group: list[_Axis] = []
        while rest and math.prod(axis.length for axis in group) < length:
            group.append(rest.pop())
        if math.prod(axis.length for axis in group) != length:
            return None
        groups.append(group)
    return groups


def _rearrange(axes: list[_Axis], step: Value) -> list[_Axis] | None:
    source = step.inputs[0].shape
    if not (groups := _group(axes, source)):
        return None
    if isinstance(step.op, ops.Transpose):
        return [axis for index in step.op.axes for axis in groups[index]]
    copies = ([_Axis("copy", new // old)] if new > old else [] for old, new in zip(source, step.shape, strict=True))
    return [axis for copy, group in zip(copies, groups, strict=True) for axis in copy + group]


def _heads_lead(batch: list[list[_Axis]]) -> bool:
    """Whether adjacent queries share a cache head, as Attention has it."""
    return all(axis.role == "copy" for axis in [axis for group in batch for axis in group][1:])


def _unscaled_queries(queries: Value) -> tuple[Value, float]:
    queries, factor = scaled(queries)
    if isinstance(queries.op, ops.Rope):
        source, more = scaled(queries.inputs[0])
        if more != 1:
            return Value(queries.op, (build.reshape(source, queries.shape),), queries.shape), factor * more
    return queries, factor
