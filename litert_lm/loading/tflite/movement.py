"""The TFLite ops that move elements and compute nothing."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from litert_lm.graph import DType, Value, build, ops
from litert_lm.loading.tflite.flatbuffer import I32, U8, require
from litert_lm.loading.tflite.node import MISFIT, Node, activation_scale, dtype_of


def element(x: Value, index: int) -> Value:
    """One element as a scalar, traced to its source. Graphs pack positions into vectors only to pick them out again."""
    casts = []
    for _ in range(64):
        match x.op:
            case ops.Constant(array):
                x, index = build.constant(array.flat[index], x.dtype), 0
                break
            case ops.Cast():
                casts.append(x.dtype)
                x = x.inputs[0]
            case ops.Reshape():
                x = x.inputs[0]
            case ops.Slice(starts):
                place = np.add(np.unravel_index(index, x.shape), starts)
                x = x.inputs[0]
                index = int(np.ravel_multi_index(tuple(place), x.shape))
            case ops.Concat(axis) if math.prod(x.shape[:axis]) == 1 and len(x.inputs) <= 16:
                parts = iter(x.inputs)
                while index >= (x := next(parts)).size:
                    index -= x.size
            case _:
                break
    found = build.reshape(build.narrow(build.reshape(x, [x.size]), index, 1), ())
    return functools.reduce(build.cast, reversed(casts), found)


def _starts(node: Node, index: int, x: Value, shape: Sequence[int]) -> dict[int, Value]:
    """By axis, the start of a block of `x`. Starts are clamped, so an axis that the block spans needs none."""
    starts = node.held(index)
    require(starts.size == len(shape) == len(x.shape) and starts.dtype is DType.I32, MISFIT)
    return {axis: element(starts, axis) for axis in range(len(shape)) if shape[axis] != x.shape[axis]}


def _slice(node: Node) -> Value:
    x, shape = node.held(0), node.shape
    if not isinstance(node.operand(1), Value):
        part = build.block(x, node.ints(1), shape)
        return element(part, 0) if part.size == 1 and part.dtype is DType.I32 else part
    for axis, start in _starts(node, 1, x, shape).items():
        x = build.dynamic_slice(x, start, shape[axis], axis)
    return x


def _strided_slice(node: Node) -> Value:
    x, begins, ends, strides = node.held(0), node.ints(1), node.ints(2), node.ints(3)
    open_begins, open_ends, ellipsis, new_axes, dropped_axes, relative = (node.option(field, U8) for field in range(6))
    require(len(begins) == len(ends) == len(strides) <= len(x.shape), MISFIT)
    if ellipsis or new_axes or relative or min(strides) < 1:
        raise node.unsupported("an ellipsis, a new axis or a backward stride")
    for axis, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        chosen = range(x.shape[axis])[None if open_begins >> axis & 1 else begin :]
        if dropped_axes >> axis & 1:
            chosen = chosen[:1]
        else:
            chosen = range(chosen.start, range(x.shape[axis])[: None if open_ends >> axis & 1 else end].stop, stride)
        x = every(x, chosen, axis)
    return x


def every(x: Value, chosen: range, axis: int) -> Value:
    require(chosen, MISFIT)
    if chosen.step == 1 or len(chosen) == 1:
        return build.narrow(x, chosen.start, len(chosen), axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    head = build.narrow(x, chosen.start, (len(chosen) - 1) * chosen.step, axis)
    head = build.narrow(build.reshape(head, (*before, len(chosen) - 1, chosen.step, *after)), 0, 1, axis + 1)
    head = build.reshape(head, (*before, len(chosen) - 1, *after))
    return build.concat([head, build.narrow(x, chosen[-1], 1, axis)], axis)


def _update_slice(node: Node) -> Value:
    x, update = node.held(0), node.held(1)
    starts = _starts(node, 2, x, update.shape)
    blocks = [x]
    for axis, start in starts.items():
        blocks.append(build.dynamic_slice(blocks[-1], start, update.shape[axis], axis))
    for (axis, start), block in reversed(list(zip(starts.items(), blocks, strict=False))):
        update = build.update_slice(block, update, start, axis)
    return update


def _concatenate(node: Node) -> Value:
    if node.option(1, U8):
        raise node.unsupported("a fused activation")
    return build.concat(node.all_held(), node.option(0, I32))


def _pack(node: Node) -> Value:
    parts = node.all_held()
    axis = node.option(1, I32) % (len(parts[0].shape) + 1)
    return build.concat([build.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def _split(node: Node, x: Value, axis: int) -> list[Value]:
    require(-len(x.shape) <= axis < len(x.shape), MISFIT)
    parts, start = [], 0
    for index in node.operator.outputs:
        length = math.prod(node.context.shape(node.subgraph.tensor(index))) * x.shape[axis] // x.size
        parts.append(build.narrow(x, start, length, axis))
        start += length
    return parts


def _tile(node: Node) -> Value:
    x, shape = node.held(0), node.shape
    require(len(shape) == len(x.shape), MISFIT)
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
        before, rest = x.shape[:axis], x.shape[axis:]
        repeated = build.broadcast(build.reshape(x, (*before, 1, *rest)), (*before, want // have, *rest))
        x = build.reshape(repeated, (*before, want, *rest[1:]))
    return x


def pad(x: Value, amounts: Sequence[int], filler: Value | None = None) -> Value:
    """`amounts` holds, for each axis, how much goes before and how much after."""
    require(len(amounts) == 2 * len(x.shape) and min(amounts, default=0) >= 0, MISFIT)
    filler = build.reshape(filler or build.constant(0, x.dtype), ())
    for axis in range(len(x.shape)):
        before, after = (
            [build.broadcast(filler, (*x.shape[:axis], amount, *x.shape[axis + 1 :]))] if amount else []
            for amount in amounts[2 * axis : 2 * axis + 2]
        )
        x = build.concat([*before, x, *after], axis)
    return x


def _cast(node: Node) -> Value:
    if node.output.type in ("INT8", "INT16"):
        raise node.unsupported(f"a result of type {node.output.type}")
    x, parameters = node.held(0), activation_scale(node.declared(0))
    return build.cast(build.add(x, parameters[1]) if parameters else x, dtype_of(node.output))


OPERATORS: dict[str, Callable[[Node], Value | list[Value]]] = {
    **dict.fromkeys(["RESHAPE", "SQUEEZE", "EXPAND_DIMS"], lambda node: node.held(0)),
    "BROADCAST_TO": lambda node: build.broadcast(node.held(0), node.shape),
    "CAST": _cast,
    "CONCATENATION": _concatenate,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "FILL": lambda node: build.broadcast(node.held(1), node.shape),
    "PACK": _pack,
    "PAD": lambda node: pad(node.held(0), node.ints(1)),
    "PADV2": lambda node: pad(node.held(0), node.ints(1), node.held(2)),
    "SLICE": _slice,
    "SPLIT": lambda node: _split(node, node.held(1), node.ints(0)[0]),
    "SPLIT_V": lambda node: _split(node, node.held(0), node.ints(2)[0]),
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TRANSPOSE": lambda node: build.transpose(node.held(0), node.ints(1)),
    "UNPACK": lambda node: _split(node, node.held(0), node.option(1, I32)),
    "ZEROS_LIKE": lambda node: build.broadcast(build.constant(0, dtype_of(node.output)), node.shape),
}
