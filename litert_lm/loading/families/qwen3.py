"""Qwen3: Llama with a norm on each head of the queries and keys."""

from litert_lm.graph import Graph, Value
from litert_lm.loading.families import layers, qwen2
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def build(config: Config, root: Module) -> Graph:
    heads, windows, norm = Heads.of(config), qwen2.sliding_windows(config), Norm(config.number("rms_norm_eps"))
    rope = make_rope(config, heads.size)
    bias = config.get("attention_bias")

    def attention(index: int, layer: Module, x: Value) -> Value:
        module = layer["self_attn"]
        q, k, v = heads.project(module, x, bias)
        q, k = norm(module["q_norm"], q), norm(module["k_norm"], k)
        return module["o_proj"].linear(layers.attend(q, k, v, rope, windows[index]), bias)

    return layers.decoder(config, root, norm, attention)
