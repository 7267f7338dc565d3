"""The parts that families share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from litert_lm.graph import Graph, KvCache, Value
from litert_lm.graph import build as b
from litert_lm.graph.ops import UnaryFunction
from litert_lm.graph.weight import release_pages
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.rope import Rope

# (a layer's index, its module, the normed residual) -> what to add to the residual
Branch: TypeAlias = Callable[[int, Module, Value], Value]

_ACTIVATIONS: dict[str, UnaryFunction] = {
    "silu": "silu", "swish": "silu", "relu": "relu",
    "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh",
}  # fmt: skip


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float = 0.0  # some families multiply by 1 + weight

    def __call__(self, module: Module, x: Value) -> Value:
        return b.rms_norm(x, module.array() + self.offset, self.epsilon)


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, config: Config) -> Self:
        queries = config.size("num_attention_heads")
        size = config.size("head_dim", config.size("hidden_size") // queries, limit=2**14)
        return cls(queries, config.size("num_key_value_heads", queries), size)

    def split(self, q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
        keys = self.keys, self.size
        return b.reshape(q, (self.queries, self.size)), b.reshape(k, keys), b.reshape(v, keys)

    def project(self, attention: Module, x: Value, bias: bool = False) -> tuple[Value, Value, Value]:
        return self.split(*(attention[name].linear(x, bias) for name in ("q_proj", "k_proj", "v_proj")))


def activation(config: Config, field: str = "hidden_act") -> UnaryFunction:
    if (name := config.get(field)) not in _ACTIVATIONS:
        raise config.unsupported(field, name)
    return _ACTIVATIONS[name]


def windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's sliding window. `slides` decides for configs that have no layer_types."""
    return [config.size("sliding_window") if each else None for each in config.layers_are("sliding_attention", slides)]


def flatten(x: Value) -> Value:
    return b.reshape(x, (x.size,))


def chunks(x: Value, *lengths: int) -> Iterator[Value]:
    x = b.reshape(x, (*x.shape[:-1], sum(lengths)))  # refuses lengths that leave something over
    return (b.narrow(x, sum(lengths[:index]), length) for index, length in enumerate(lengths))


def attend(q: Value, k: Value, v: Value, rope: Rope | None, window: int | None = None, scale: float = 0) -> Value:
    """Causal attention through a new cache. The scale defaults to 1 / sqrt(head size)."""
    if rope:
        q, k = rope(q), rope(k)
    heads, size = k.shape
    written = b.cache_write(KvCache(heads, size, window), k, v)
    return flatten(b.attention(q, written, scale or size**-0.5))


def gated_mlp(mlp: Module, x: Value, function: UnaryFunction, bias: bool = False) -> Value:
    gate, up = mlp["gate_proj"].linear(x, bias), mlp["up_proj"].linear(x, bias)
    return mlp["down_proj"].linear(b.mul(b.unary(function, gate), up), bias)


def causal_convolution(kernel: np.ndarray, x: Value) -> Value:
    """Each channel of `x` with its own [channels, 1, taps] kernel."""
    return b.convolution(x, np.ascontiguousarray(kernel.reshape(len(kernel), -1).T))


def logits(config: Config, root: Module, x: Value) -> Value:
    head, table = root["lm_head"], root["model"]["embed_tokens"]
    if config.get("tie_word_embeddings") and not (head.has("weight") and _differ(head, table)):
        return b.linear(x, table.matrix(), name=head.path)
    return head.linear(x)


def _differ(head: Module, table: Module) -> bool:
    """A checkpoint may store a tied head again. As in transformers, a copy that differs is not tied after all."""
    first, second = (module.matrix().data.view(np.uint8) for module in (head, table))
    blocks = (slice(at, at + 1024) for at in range(0, len(first), 1024))
    differ = first.shape != second.shape or not all(np.array_equal(first[rows], second[rows]) for rows in blocks)
    release_pages(first)
    return differ


def soft_capped_logits(config: Config, root: Module, x: Value) -> Value:
    x = logits(config, root, x)
    return b.soft_cap(x, config.number("final_logit_softcapping")) if config.get("final_logit_softcapping") else x


def decoder(config: Config, root: Module, norm: Norm, attention: Branch, mlp: Branch | None = None) -> Graph:
    """Llama's skeleton: each layer adds attention and then an MLP to the residual, each after a norm."""
    model = root["model"]
    x = embeddings = model["embed_tokens"].embed_token()
    for index in range(config.layer_count):
        layer = model["layers"][index]
        x = b.add(x, attention(index, layer, norm(layer["input_layernorm"], x)))
        normed = norm(layer["post_attention_layernorm"], x)
        x = b.add(x, mlp(index, layer, normed) if mlp else gated_mlp(layer["mlp"], normed, activation(config)))
    return Graph(logits(config, root, norm(model["norm"], x)), embeddings)
