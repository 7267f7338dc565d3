"""The conformer of Gemma 4's and Gemma 3n's audio towers, which differ mostly in their modules' names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import DType, KvCache, Value
from litert_lm.graph import build as b
from litert_lm.graph.ops import UnaryFunction
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.layers import Norm, chunks, flatten

_CERTAIN = 200.0  # a score that leaves the others no weight at all
_NEVER_CLIPS = 1e9
_norm = Norm(1e-6)


class Block(NamedTuple):
    """One layer's modules."""

    first_mlp: Module
    attention_norm: Module
    attention: Module
    positions: Module
    attention_output: Module
    attended_norm: Module
    convolution: Module
    second_mlp: Module
    norm: Module


@dataclass(frozen=True)
class Conformer:
    """For one clip that starts at position 0."""

    linear: Callable[[Module, Value], Value]
    activation: UnaryFunction
    heads: int
    window: int  # the frames that each attends to, its own included
    key_scale: float
    soft_cap: float
    residual_weight: float
    limit: float  # of activations
    convolution_norm: Norm

    def __call__(self, block: Block, x: Value) -> Value:
        x = self._add_mlp(block.first_mlp, x)
        branch = self.linear(block.attention_output, self._attend(block, _norm(block.attention_norm, self._clip(x))))
        x = b.add(x, _norm(block.attended_norm, self._clip(branch)))
        x = b.add(x, self._convolve(block.convolution, x))
        return _norm(block.norm, self._clip(self._add_mlp(block.second_mlp, x)))

    def _clip(self, x: Value) -> Value:
        return x if self.limit >= _NEVER_CLIPS else b.binary("min", b.binary("max", x, -self.limit), self.limit)

    def _add_mlp(self, mlp: Module, x: Value) -> Value:
        hidden = self.linear(mlp["ffw_layer_1"], _norm(mlp["pre_layer_norm"], self._clip(x)))
        branch = self._clip(self.linear(mlp["ffw_layer_2"], b.unary(self.activation, hidden)))
        return b.add(x, b.rms_norm(branch, mlp["post_layer_norm"].array() * self.residual_weight, _norm.epsilon))

    def _attend(self, block: Block, x: Value) -> Value:
        """A key has a learned term for its distance added, so the few scores are worked out one by one."""
        size = x.size // self.heads
        q, k, v = (self.linear(block.attention[name], x) for name in ("q_proj", "k_proj", "v_proj"))
        gains = np.logaddexp(0, block.attention.array("per_dim_scale")) * size**-0.5 / math.log(2)
        q = b.mul(b.reshape(q, (self.heads, 1, size)), gains)
        keys, values = (_recent(b.reshape(each, (self.heads, size)), self.window) for each in (k, v))

        rates = 10_000.0 ** -(np.arange(x.size // 2) / max(x.size // 2 - 1, 1))
        angles = np.arange(self.window)[:, None] * rates
        sinusoids = np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
        by_distance = (sinusoids @ block.positions.matrix().to_float32().T).reshape(self.window, self.heads, size)
        keys = b.add(b.mul(keys, self.key_scale), np.ascontiguousarray(by_distance.swapaxes(0, 1)))

        scores = b.soft_cap(b.reshape(b.reduce("sum", b.mul(q, keys)), (self.heads, self.window)), self.soft_cap)
        weights = b.softmax(b.select(_exists(self.window), scores, -1e30))
        return flatten(b.reduce("sum", b.mul(b.reshape(weights, (self.heads, self.window, 1)), values), axis=1))

    def _convolve(self, module: Module, x: Value) -> Value:
        norm = self.convolution_norm
        x, gate = chunks(self.linear(module["linear_start"], norm(module["pre_layer_norm"], x)), x.size, x.size)
        x = b.reshape(b.mul(x, b.unary("sigmoid", gate)), (self.heads, x.size // self.heads))
        taps = module["depthwise_conv1d"].array().reshape(*x.shape, -1)[..., ::-1].swapaxes(1, 2)
        count = taps.shape[1]
        terms = b.mul(_recent(x, count), np.ascontiguousarray(taps))
        x = flatten(b.reduce("sum", b.select(b.reshape(_exists(count), (count, 1)), terms, 0), axis=1))
        return self.linear(module["linear_end"], b.unary(self.activation, norm(module["conv_norm"], self._clip(x))))


def _earlier_positions(count: int) -> Value:
    return b.binary("sub", b.position(), b.constant(np.arange(count), DType.I32))


def _exists(count: int) -> Value:
    return b.binary("ge", _earlier_positions(count), 0)


def _recent(x: Value, count: int) -> Value:
    """[heads, size] -> [heads, count, size]: the value in this row, the row before and so on, where those exist.

    Rows meet only in attention, so this is attention that is certain of its choice. A key marks its position modulo
    `count`, and each of `count` queries asks for one mark.
    """
    heads, size = x.shape
    if count > size:
        raise UnsupportedModelError(f"The audio encoder looks back {count} frames, which is more than its head size.")
    marks = b.reshape(b.binary("floor_mod", _earlier_positions(count), count), (count, 1))
    one_hot = b.cast(b.binary("eq", marks, np.arange(size)), DType.F32)
    keys = b.broadcast(b.narrow(one_hot, 0, 1, axis=0), x.shape)
    queries = b.reshape(b.broadcast(one_hot, (heads, count, size)), (heads * count, size))
    written = b.cache_write(KvCache(heads, size, count), keys, x)
    return b.reshape(b.attention(queries, written, _CERTAIN), (heads, count, size))
