"""Llama 2 and 3, and models that share their config, such as SmolLM2."""

from collections.abc import Sequence

from litert_lm.graph import Graph, Value
from litert_lm.loading.families import layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000, "max_position_embeddings": 2048}


def build(config: Config, root: Module) -> Graph:
    return build_variant(config, root, [None] * config.layer_count, [True] * config.layer_count)


def build_variant(config: Config, root: Module, windows: Sequence[int | None], uses_rope: Sequence[bool]) -> Graph:
    heads = Heads.of(config)
    rope = make_rope(config, heads.size)
    bias = config.get("attention_bias")

    def attention(index: int, layer: Module, x: Value) -> Value:
        q, k, v = heads.project(layer["self_attn"], x, bias)
        mixed = layers.attend(q, k, v, rope if uses_rope[index] else None, windows[index])
        return layer["self_attn"]["o_proj"].linear(mixed, bias)

    def mlp(index: int, layer: Module, x: Value) -> Value:
        return layers.gated_mlp(layer["mlp"], x, layers.activation(config), config.get("mlp_bias"))

    return layers.decoder(config, root, Norm(config.number("rms_norm_eps")), attention, mlp)
