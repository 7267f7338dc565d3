"""The two composites that go by their names, as in Google's kernels. Each returns None if its operands are unusual."""

import math
import struct
from collections.abc import Callable

from litert_lm.errors import ModelFormatError
from litert_lm.graph import DType, Value, build
from litert_lm.loading.tflite.arithmetic import times_transposed
from litert_lm.loading.tflite.constants import FLOAT_TYPES
from litert_lm.loading.tflite.node import Node, activation_scale
from litert_lm.loading.tflite.schema import Subgraph

_MAX_ATTRIBUTE_BYTES = 4096


def _runtime_bmm(node: Node, body: Subgraph) -> Value | None:
    """(a, cache, param_tensor) -> a times the transposed cache.

    A decomposition that reads param_tensor does so to skip the slots that the mask hides anyway.
    """
    operators = map(body.operator, range(min(body.operator_count, 64)))
    if len(body.inputs) != 3 or not any(body.inputs[2] in operator.inputs for operator in operators):
        return None
    if node.declared(1).type not in FLOAT_TYPES and not activation_scale(node.declared(1)):
        return None
    a, b = node.real(0), node.real(1)
    fits = a.dtype is b.dtype is DType.F32 and len(a.shape) == len(b.shape) >= 2 and a.shape[-1] == b.shape[-1]
    return times_transposed(a, b) if fits and node.shape == (*a.shape[:-1], b.shape[-2]) else None


def _scaled_dot_product_attention(node: Node, body: Subgraph) -> Value | None:
    """(queries [1, 1, heads, size], keys and values [1, slots, cache heads, size], an additive mask).

    With one cache head, the converter's decomposition reshapes the keys where it should transpose them.
    """
    if len(node.operator.inputs) != 4:
        return None
    queries, keys, values, mask = operands = [node.real(index) for index in range(4)]
    if any(x.dtype is not DType.F32 or len(x.shape) != 4 or x.shape[0] != 1 for x in operands):
        return None
    _, slots, heads, size = keys.shape
    if queries.shape[1::2] != (1, size) or values.shape != keys.shape or mask.shape != (1, 1, 1, slots):
        return None
    scale, cap = _numbers(node, "scale", "logit_cap")
    grouped = build.reshape(queries, (1, heads, queries.shape[2] // heads, size))
    scores = build.matmul(build.mul(grouped, scale or size**-0.5), build.transpose(keys, (0, 2, 3, 1)))
    weights = build.softmax(build.add(build.soft_cap(scores, cap) if cap else scores, mask))
    return build.matmul(weights, build.transpose(values, (0, 2, 1, 3)))


def _numbers(node: Node, *names: str) -> list[float]:
    """Attributes, which are 0 if absent."""
    from flatbuffers import flexbuffers

    assert node.operator.options
    data = bytes(node.operator.options.bytes(2)[:_MAX_ATTRIBUTE_BYTES])
    try:
        attributes = flexbuffers.GetRoot(data).AsMap
        keys = [key.AsKey for key, _ in zip(attributes.Keys, range(64), strict=False)]
        found = [attributes.Values[keys.index(name)] if name in keys else None for name in names]
        numbers = [item.AsFloat if item is not None and item.IsNumeric else 0.0 for item in found]
        if all(map(math.isfinite, numbers)):
            return numbers
    except (ValueError, TypeError, LookupError, struct.error):
        pass
    raise ModelFormatError("a composite op's attributes do not parse")


BY_NAME: dict[str, Callable[[Node, Subgraph], Value | None]] = {
    "odml.runtime_bmm": _runtime_bmm,
    "odml.scaled_dot_product_attention": _scaled_dot_product_attention,
}
