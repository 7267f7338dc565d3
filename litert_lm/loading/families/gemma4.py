"""Gemma 4: Gemma 3 with an embedding for each layer, wider heads in full layers, and last layers that share caches."""

from collections.abc import Sequence
from dataclasses import replace

from litert_lm.graph import Graph, KvCache, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import gemma3, layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope, parameters

SHARED_DEFAULTS = gemma3.DEFAULTS | {
    "query_pre_attn_scalar": None, "sliding_window": 512, "hidden_size_per_layer_input": 256,
}  # fmt: skip
DEFAULTS = SHARED_DEFAULTS | {
    "num_hidden_layers": 30, "global_head_dim": 512,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip


def build(config: Config, root: Module) -> Graph:
    model, norm = root["model"], Norm(config.number("rms_norm_eps"))
    windows = [*gemma3.sliding_windows(config)[:-1], None]
    attention = SharingAttention(config, norm, windows, _heads(config, windows))

    x = embeddings = gemma3.scaled_embedding(model["embed_tokens"])
    extras = per_layer_inputs(config, model, norm, x) if config.get("hidden_size_per_layer_input") else []
    for index in range(config.layer_count):
        layer = model["layers"][index]
        x = b.add(x, attention(index, layer, norm(layer["input_layernorm"], x)))
        x = gemma3.add_mlp(config, layer, norm, x)
        if extras:
            x = b.add(x, per_layer_branch(config, layer, norm, x, extras[index]))
        if (scalar := layer.array("layer_scalar").item()) != 1:
            x = b.mul(x, scalar)
    return Graph(layers.soft_capped_logits(config, root, norm(model["norm"], x)), embeddings)


def _heads(config: Config, windows: Sequence[int | None]) -> list[Heads]:
    usual = Heads.of(config)
    if (overrides := config.get("per_layer_config")) is None:
        keys = config.size("num_global_key_value_heads", usual.keys) if config.get("attention_k_eq_v") else usual.keys
        full = replace(usual, keys=keys, size=config.size("global_head_dim"))
        return [usual if window else full for window in windows]
    heads = [usual] * len(windows)
    for index, fields in overrides.items():
        if fields.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config", fields)
        keys, size = fields.get("num_key_value_heads", usual.keys), fields.get("head_dim", usual.size)
        heads[int(index)] = replace(usual, keys=int(keys), size=int(size))
    return heads


class SharingAttention:
    """The attention branch. Each of the last layers reads the latest cache of its kind, and writes none."""

    def __init__(self, config: Config, norm: Norm, windows: Sequence[int | None], heads: Sequence[Heads]) -> None:
        self._config, self._norm, self._windows, self._heads = config, norm, windows, heads
        self._first_sharing = config.layer_count - config.get("num_kv_shared_layers", 0)
        self._latest: dict[int | None, Value] = {}

    def __call__(self, index: int, layer: Module, x: Value) -> Value:
        config, norm, module = self._config, self._norm, layer["self_attn"]
        heads, window, bias = self._heads[index], self._windows[index], config.get("attention_bias")
        q = norm(module["q_norm"], b.reshape(module["q_proj"].linear(x, bias), (heads.queries, heads.size)))
        rope = make_rope(config, heads.size, parameters(config, sliding=bool(window)))
        if index < self._first_sharing:
            k = v = b.reshape(module["k_proj"].linear(x, bias), (heads.keys, heads.size))
            if window or not config.get("attention_k_eq_v"):
                v = b.reshape(module["v_proj"].linear(x, bias), k.shape)
            k, v = rope(norm(module["k_norm"], k)), b.rms_norm(v, None, norm.epsilon)
            self._latest[window] = b.cache_write(KvCache(heads.keys, heads.size, window), k, v)
        else:
            module.skip("k_proj", "v_proj", "k_norm")
        mixed = layers.flatten(b.attention(rope(q), self._latest[window], scale=1.0))
        return norm(layer["post_attention_layernorm"], module["o_proj"].linear(mixed, bias))


def per_layer_inputs(config: Config, model: Module, norm: Norm, embeddings: Value) -> list[Value]:
    """For each layer, the token's own small embedding plus a projection of its main one."""
    count, size = config.layer_count, config.size("hidden_size_per_layer_input")
    looked_up = b.mul(model["embed_tokens_per_layer"].embed_token(), size**0.5)
    projected = b.mul(model["per_layer_model_projection"].linear(embeddings), embeddings.size**-0.5)
    projected = norm(model["per_layer_projection_norm"], b.reshape(projected, (count, size)))
    return list(layers.chunks(b.mul(b.add(layers.flatten(projected), looked_up), 0.5**0.5), *[size] * count))


def per_layer_branch(config: Config, layer: Module, norm: Norm, x: Value, extra: Value) -> Value:
    gate = b.unary(layers.activation(config, "hidden_activation"), layer["per_layer_input_gate"].linear(x))
    return norm(layer["post_per_layer_input_norm"], layer["per_layer_projection"].linear(b.mul(gate, extra)))
