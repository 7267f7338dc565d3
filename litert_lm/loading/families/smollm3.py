"""SmolLM3: Llama with no RoPE in some layers."""

from litert_lm.graph import Graph
from litert_lm.loading.families import layers, llama
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config

DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 4, "rope_theta": 2_000_000, "max_position_embeddings": 32_768,
    "no_rope_layer_interval": 4, "tie_word_embeddings": True,
}  # fmt: skip


def build(config: Config, root: Module) -> Graph:
    # Despite the field's name, 1 marks a layer that has RoPE.
    uses_rope = config.per_layer("no_rope_layers", lambda index: (index + 1) % config.size("no_rope_layer_interval"))
    slides = all([config.get("use_sliding_window"), config.get("sliding_window")])
    windows = layers.windows(config, lambda index: slides and not uses_rope[index])
    return llama.build_variant(config, root, windows, uses_rope)
