"""Qwen2 and 2.5: Llama with biases on the queries, keys and values."""

from litert_lm.graph import Graph, Value
from litert_lm.loading.families import layers, llama
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope

DEFAULTS = llama.DEFAULTS | {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32_768}


def sliding_windows(config: Config) -> list[int | None]:
    slides = all([config.get("use_sliding_window"), config.get("sliding_window")])
    return layers.windows(config, lambda index: slides and index >= config.get("max_window_layers"))


def build(config: Config, root: Module) -> Graph:
    heads, windows = Heads.of(config), sliding_windows(config)
    rope = make_rope(config, heads.size)
    config.get("attention_bias")  # some configs state the biases that Qwen2 always has

    def attention(index: int, layer: Module, x: Value) -> Value:
        q, k, v = heads.project(layer["self_attn"], x, bias=True)
        return layer["self_attn"]["o_proj"].linear(layers.attend(q, k, v, rope, windows[index]))

    return layers.decoder(config, root, Norm(config.number("rms_norm_eps")), attention)
