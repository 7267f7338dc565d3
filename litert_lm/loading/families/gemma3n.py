"""Gemma 3n: Gemma 4's attention and per-layer embeddings, with AltUp's several residual streams and Laurel."""

from statistics import NormalDist

from litert_lm.graph import Graph, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import gemma3, gemma4, layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm

DEFAULTS = gemma4.SHARED_DEFAULTS | {
    "hidden_size": 2048, "num_hidden_layers": 35, "num_key_value_heads": 2, "num_kv_shared_layers": 15,
    "sliding_window_pattern": 5, "final_logit_softcapping": 30.0, "max_position_embeddings": 32_768,
    "altup_num_inputs": 4, "altup_correct_scale": True,
}  # fmt: skip


def build(config: Config, root: Module) -> Graph:
    model, norm, count = root["model"], Norm(config.number("rms_norm_eps")), config.size("altup_num_inputs")
    config.refuse("altup_active_idx", "use a model whose first stream is the active one")
    config.get("query_pre_attn_scalar")  # some configs keep it from Gemma 3, but these scores are never scaled
    windows = gemma3.sliding_windows(config)
    attention = gemma4.SharingAttention(config, norm, windows, [Heads.of(config)] * len(windows))
    sparsities = config.per_layer("activation_sparsity_pattern", lambda i: 0.95 if i < 10 < len(windows) else 0)

    x = embeddings = gemma3.scaled_embedding(model["embed_tokens"])
    extras = gemma4.per_layer_inputs(config, model, norm, x)
    others = [_as_large_as(x, model["altup_projections"][index].linear(x)) for index in range(count - 1)]
    streams = _stack([x, *others])
    for index in range(config.layer_count):
        layer = model["layers"][index]
        altup = layer["altup"]

        # Predict every stream from all of them, run the layer on the first, and correct the rest by its error.
        mixing = b.reshape(altup["prediction_coefs"].linear(_route(altup, norm, _row(streams, 0))), (count, count))
        predictions = b.add(streams, b.matmul(mixing, streams))
        predicted = _row(predictions, 0)
        normed = norm(layer["input_layernorm"], predicted)
        x = b.add(predicted, attention(index, layer, normed))
        x = b.mul(b.add(x, _laurel(layer["laurel"], norm, normed)), 0.5**0.5)
        branch = _sparse_mlp(config, layer["mlp"], norm(layer["pre_feedforward_layernorm"], x), sparsities[index])
        x = b.add(x, norm(layer["post_feedforward_layernorm"], branch))
        shares = b.reshape(b.add(altup["correction_coefs"].linear(_route(altup, norm, x)), 1), (count, 1))
        streams = b.add(predictions, b.mul(shares, b.binary("sub", x, predicted)))

        x, scale = _row(streams, 0), altup.array("correct_output_scale")
        scaled = b.mul(x, scale) if config.get("altup_correct_scale") else x
        extra = gemma4.per_layer_branch(config, layer, norm, scaled, extras[index])
        streams = b.concat([_stack([x]), b.add(b.narrow(streams, 1, count - 1, axis=0), extra)], axis=0)

    others = [
        _as_large_as(x, model["altup_unembed_projections"][i].linear(_row(streams, i + 1))) for i in range(count - 1)
    ]
    x = layers.flatten(b.mean(_stack([x, *others]), axis=0))
    return Graph(layers.soft_capped_logits(config, root, norm(model["norm"], x)), embeddings)


def _stack(rows: list[Value]) -> Value:
    return b.concat([b.reshape(row, (1, row.size)) for row in rows], axis=0)


def _row(streams: Value, index: int) -> Value:
    return layers.flatten(b.narrow(streams, index, 1, axis=0))


def _as_large_as(target: Value, x: Value) -> Value:
    ratio = b.binary("div", b.mean(b.mul(target, target)), b.binary("max", b.mean(b.mul(x, x)), 1e-5))
    return b.mul(x, b.unary("sqrt", ratio))


def _route(altup: Module, norm: Norm, x: Value) -> Value:
    normed = b.rms_norm(x, altup["router_norm"].array() / x.size, norm.epsilon)
    return b.unary("tanh", altup["modality_router"].linear(normed))


def _laurel(laurel: Module, norm: Norm, x: Value) -> Value:
    return b.add(x, norm(laurel["post_laurel_norm"], laurel["linear_right"].linear(laurel["linear_left"].linear(x))))


def _sparse_mlp(config: Config, mlp: Module, x: Value, sparsity: float) -> Value:
    gate, up = mlp["gate_proj"].linear(x), mlp["up_proj"].linear(x)
    if sparsity:  # zero that share of the gates, taking them to be normally distributed
        centred = b.binary("sub", gate, b.mean(gate))
        cutoff = b.mul(b.unary("sqrt", b.mean(b.mul(centred, centred))), NormalDist().inv_cdf(sparsity))
        gate = b.unary("relu", b.binary("sub", centred, cutoff))
    return mlp["down_proj"].linear(b.mul(b.unary(layers.activation(config, "hidden_activation"), gate), up))
