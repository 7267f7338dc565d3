"""Gemma 3: norms on both sides of each branch, and sliding layers with their own RoPE."""

from litert_lm.graph import Graph, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope, parameters

DEFAULTS = {
    "hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1_000_000, "rope_local_base_freq": 10_000,
    "max_position_embeddings": 131_072, "tie_word_embeddings": True,
}  # fmt: skip


def sliding_windows(config: Config) -> list[int | None]:
    return layers.windows(config, lambda index: (index + 1) % config.size("sliding_window_pattern") != 0)


def scaled_embedding(table: Module) -> Value:
    x = table.embed_token()
    return b.mul(x, x.size**0.5)


def add_mlp(config: Config, layer: Module, norm: Norm, x: Value) -> Value:
    normed = norm(layer["pre_feedforward_layernorm"], x)
    branch = layers.gated_mlp(layer["mlp"], normed, layers.activation(config, "hidden_activation"))
    return b.add(x, norm(layer["post_feedforward_layernorm"], branch))


def build(config: Config, root: Module) -> Graph:
    model, heads, norm = root["model"], Heads.of(config), Norm(config.number("rms_norm_eps"), offset=1)
    full_rope, sliding_rope = (make_rope(config, heads.size, parameters(config, sliding=s)) for s in (False, True))
    scale, bias = config.number("query_pre_attn_scalar") ** -0.5, config.get("attention_bias")

    x = embeddings = scaled_embedding(model["embed_tokens"])
    for index, window in enumerate(sliding_windows(config)):
        layer = model["layers"][index]
        attention = layer["self_attn"]
        q, k, v = heads.project(attention, norm(layer["input_layernorm"], x), bias)
        q, k = norm(attention["q_norm"], q), norm(attention["k_norm"], k)
        mixed = layers.attend(q, k, v, sliding_rope if window else full_rope, window, scale)
        x = b.add(x, norm(layer["post_attention_layernorm"], attention["o_proj"].linear(mixed, bias)))
        x = add_mlp(config, layer, norm, x)
    return Graph(layers.soft_capped_logits(config, root, norm(model["norm"], x)), embeddings)
