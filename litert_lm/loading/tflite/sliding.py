"""The TFLite ops that slide a window over a [batch, height, width, channels] tensor."""

import math
from collections.abc import Callable

from litert_lm.graph import Value, build
from litert_lm.loading.tflite.arithmetic import activate, typed
from litert_lm.loading.tflite.flatbuffer import I32, U8, require
from litert_lm.loading.tflite.movement import every, pad
from litert_lm.loading.tflite.node import Node

_MISFIT = "an op's operands do not fit together"
_VALID = 1
_MAX_TAPS = 64  # of a window that overlaps the next, since each costs a few ops


def _windows(node: Node, size: tuple[int, ...], dilation_field: int | None) -> Value:
    """[batch, output height, output width, taps, channels]."""
    x, strides = typed(node, 0), (node.option(2, I32, 1), node.option(1, I32, 1))
    require(len(x.shape) == len(node.shape) == 4 and min(*size, *strides) > 0, _MISFIT)
    if dilation_field and (node.option(dilation_field, I32, 1), node.option(dilation_field + 1, I32, 1)) != (1, 1):
        raise node.unsupported("a dilation")
    (batch, height, width, _), channels = node.shape, x.shape[3]
    spans = (height - 1) * strides[0] + size[0], (width - 1) * strides[1] + size[1]
    if node.option(0, U8) != _VALID:
        down, across = (max(span - length, 0) for span, length in zip(spans, x.shape[1:3], strict=True))
        x = pad(x, [0, 0, down // 2, down - down // 2, across // 2, across - across // 2, 0, 0])
    x, shape = (
        build.block(x, (0, 0, 0, 0), (batch, *spans, channels)),
        (batch, height, width, math.prod(size), channels),
    )
    if spans == (height * size[0], width * size[1]) and (strides == size or height == width == 1):
        blocks = build.reshape(x, (batch * height, size[0], width, size[1] * channels))
        return build.reshape(build.transpose(blocks, (0, 2, 1, 3)), shape)
    if math.prod(size) > _MAX_TAPS:
        raise node.unsupported(f"a sliding window of more than {_MAX_TAPS} taps")
    node.context.spend(math.prod(size) * 4096)
    rows = [every(x, range(at, at + spans[0] - size[0] + 1, strides[0]), 1) for at in range(size[0])]
    taps = [every(row, range(at, at + spans[1] - size[1] + 1, strides[1]), 2) for row in rows for at in range(size[1])]
    return build.reshape(build.concat(taps), shape)


def _biased(node: Node, y: Value, activation_field: int) -> Value:
    return activate(node, build.add(y, node.real(2)) if node.has(2) else y, activation_field)


def _convolution(node: Node) -> Value:
    kernel = node.operand(1)
    if isinstance(kernel, Value) or len(kernel.shape) != 4:
        raise node.unsupported("a filter that is computed at run time")
    columns, windows = math.prod(kernel.shape[1:]), _windows(node, kernel.shape[1:3], 4)
    if windows.shape[-1] != kernel.shape[3]:
        raise node.unsupported("groups")
    weight = node.context.weight(kernel._replace(shape=(kernel.shape[0], columns)))
    return _biased(node, build.linear(build.reshape(windows, (windows.size // columns, columns)), weight), 3)


def _depthwise_convolution(node: Node) -> Value:
    taps = typed(node, 1)
    require(len(taps.shape) == 4, _MISFIT)
    windows = _windows(node, taps.shape[1:3], 5)
    # Each channel may have several filters.
    taps = build.reshape(taps, (*windows.shape[3:], taps.shape[3] // windows.shape[4]))
    sums = build.reduce("sum", build.mul(build.reshape(windows, (*windows.shape, 1)), taps), 3)
    return _biased(node, build.reshape(sums, node.shape), 4)


def _average_pool(node: Node) -> Value:
    size = node.option(4, I32), node.option(3, I32)
    if node.option(0, U8) != _VALID and size != (1, 1):
        raise node.unsupported("padding")
    return activate(node, build.mean(_windows(node, size, None), 3), 5)


OPERATORS: dict[str, Callable[[Node], Value]] = {
    "AVERAGE_POOL_2D": _average_pool,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise_convolution,
}
