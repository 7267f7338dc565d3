"""Mistral: Llama with an optional sliding window."""

from litert_lm.graph import Graph
from litert_lm.loading.families import layers, llama
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config

DEFAULTS = llama.DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131_072}


def build(config: Config, root: Module) -> Graph:
    windows = layers.windows(config, lambda _: bool(config.get("sliding_window")))
    return llama.build_variant(config, root, windows, [True] * config.layer_count)
