"""Qwen3.5: most layers are gated delta networks, which keep a matrix in place of a cache. The rest attend."""

from dataclasses import replace

import numpy as np

from litert_lm.graph import Graph, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import layers, llama
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope

DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768,
    "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
_L2_EPSILON = 1e-6


def build(config: Config, root: Module) -> Graph:
    heads, norm = Heads.of(config), Norm(config.number("rms_norm_eps"), offset=1)
    rope = make_rope(config, heads.size, partial=True)
    bias = config.get("attention_bias")
    recurrent = config.layers_are("linear_attention", lambda i: (i + 1) % config.size("full_attention_interval") != 0)
    if not config.get("attn_output_gate", True):
        raise config.unsupported("attn_output_gate", False)

    def mix(index: int, layer: Module, x: Value) -> Value:
        if recurrent[index]:
            return _delta_network(config, layer["linear_attn"], x)
        module = layer["self_attn"]
        both = b.reshape(module["q_proj"].linear(x, bias), (heads.queries, 2 * heads.size))
        q, gate = layers.chunks(both, heads.size, heads.size)
        q, k, v = heads.split(q, module["k_proj"].linear(x, bias), module["v_proj"].linear(x, bias))
        mixed = layers.attend(norm(module["q_norm"], q), norm(module["k_norm"], k), v, rope)
        return module["o_proj"].linear(b.mul(mixed, b.unary("sigmoid", layers.flatten(gate))), bias)

    return layers.decoder(config, root, norm, mix)


def _delta_network(config: Config, module: Module, x: Value) -> Value:
    key_heads, key_size = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, size = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    # In GGUF files, neighbouring value heads belong to different key heads.
    take_turns = config.get("linear_value_heads_take_turns") and heads != key_heads
    module = replace(module, adaptable=not take_turns)
    qkv, gate, rate, strength = (module[f"in_proj_{name}"].linear(x) for name in ("qkv", "z", "a", "b"))
    qkv = b.unary(layers.activation(config), layers.causal_convolution(module["conv1d"].array(), qkv))
    q, k, v = layers.chunks(qkv, key_heads * key_size, key_heads * key_size, heads * size)

    def direction(x: Value, length: float) -> Value:
        """Each head scaled to this length, for each value head that shares it."""
        gain = np.full(key_size, length * key_size**-0.5)
        x = b.rms_norm(b.reshape(x, (key_heads, key_size)), gain, _L2_EPSILON / key_size)
        if take_turns:
            x = b.broadcast(x, (heads // key_heads, key_heads, key_size))
        else:
            x = b.broadcast(b.reshape(x, (key_heads, 1, key_size)), (key_heads, heads // key_heads, key_size))
        return b.reshape(x, (heads, key_size))

    q, k, v = direction(q, key_size**-0.5), direction(k, 1), b.reshape(v, (heads, size))
    rate = b.mul(b.unary("softplus", b.add(rate, module.array("dt_bias"))), -np.exp(module.array("A_log")))
    recalled = b.delta_rule(q, k, v, rate, b.unary("sigmoid", strength))
    recalled = Norm(config.number("rms_norm_eps"))(module["norm"], recalled)
    return module["out_proj"].linear(b.mul(b.unary("silu", gate), layers.flatten(recalled)))
