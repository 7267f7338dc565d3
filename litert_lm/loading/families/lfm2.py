"""LFM2: most layers mix positions with a short gated convolution, and the rest with attention."""

from litert_lm.graph import Graph, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope

DEFAULTS = {
    "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1_000_000, "max_position_embeddings": 128_000,
    "tie_word_embeddings": True,
}  # fmt: skip


def build(config: Config, root: Module) -> Graph:
    model, heads, norm = root["model"], Heads.of(config), Norm(config.number("norm_eps"))
    rope = make_rope(config, heads.size)
    attending = config.get("full_attn_idxs", range(config.layer_count))
    bias = config.get("conv_bias")

    def attention(module: Module, x: Value) -> Value:
        q, k, v = heads.project(module, x)
        q, k = norm(module["q_layernorm"], q), norm(module["k_layernorm"], k)
        return module["out_proj"].linear(layers.attend(q, k, v, rope))

    def convolution(module: Module, x: Value) -> Value:
        gate_in, gate_out, x = layers.chunks(module["in_proj"].linear(x, bias), x.size, x.size, x.size)
        x = layers.causal_convolution(module["conv"].array(), b.mul(gate_in, x))
        if bias:
            x = b.add(x, module["conv"].array("bias"))
        return module["out_proj"].linear(b.mul(gate_out, x), bias)

    x = embeddings = model["embed_tokens"].embed_token()
    for index, convolves in enumerate(config.layers_are("conv", lambda index: index not in attending)):
        layer = model["layers"][index]
        normed = norm(layer["operator_norm"], x)
        x = b.add(x, convolution(layer["conv"], normed) if convolves else attention(layer["self_attn"], normed))
        mlp, normed = layer["feed_forward"], norm(layer["ffn_norm"], x)
        gate, up = mlp["w1"].linear(normed), mlp["w3"].linear(normed)
        x = b.add(x, mlp["w2"].linear(b.mul(b.unary("silu", gate), up)))
    return Graph(layers.logits(config, root, norm(model["embedding_norm"], x)), embeddings)
