"""The configs of published models, and the tensors that a config calls for."""

_SLIDING, _FULL = "sliding_attention", "full_attention"


def config(model_type, vocabulary, width, mlp, layers, heads, kv_heads, head_size, **fields):
    return {
        "model_type": model_type, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": head_size, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
        "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
    } | fields  # fmt: skip


def _llama3(factor, **fields):
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    return {"rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 131_072} | fields


CONFIGS = {
    "gemma3-1b": config("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, sliding_window=512, rope_theta=1e6),
    "smollm2-135m": config("llama", 49_152, 576, 1536, 30, 9, 3, 64, rope_theta=1e5, max_position_embeddings=8192),
    "llama3.2-1b": config("llama", 128_256, 2048, 8192, 16, 32, 8, 64, **_llama3(32.0)),
    "llama3.1-8b": config("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, **_llama3(8.0, tie_word_embeddings=False)),
    "qwen2.5-0.5b": config("qwen2", 151_936, 896, 4864, 24, 14, 2, 64, rope_theta=1e6),
    "qwen3-0.6b": config("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128, rope_theta=1e6, max_position_embeddings=40_960),
    "qwen3-4b": config("qwen3", 151_936, 2560, 9728, 36, 32, 8, 128, rope_theta=1e6, max_position_embeddings=40_960),
    "mistral-7b": config(
        "mistral", 32_768, 4096, 14_336, 32, 32, 8, 128, rope_theta=1e6, sliding_window=None, tie_word_embeddings=False
    ),
    "smollm3-3b": config("smollm3", 128_256, 2048, 11_008, 36, 16, 4, 128, rope_theta=5e6),
    "phi4-mini": config("phi3", 200_064, 3072, 8192, 32, 24, 8, 128, partial_rotary_factor=0.75, rope_theta=1e4),
    "lfm2-1.2b": config(
        "lfm2", 65_536, 2048, 8192, 16, 32, 8, 64, conv_L_cache=3, block_auto_adjust_ff_dim=False,
        layer_types=[_FULL if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
    ),
    "qwen3.5-0.8b": config(
        "qwen3_5_text", 248_320, 1024, 3584, 24, 8, 2, 256, layer_types=(["linear_attention"] * 3 + [_FULL]) * 6,
        linear_num_key_heads=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_conv_kernel_dim=4, rope_theta=1e7,
    ),
    "gemma4-e2b": config(
        "gemma4_text", 262_144, 1536, 6144, 35, 8, 1, 256, layer_types=([_SLIDING] * 4 + [_FULL]) * 7,
        sliding_window=512, global_head_dim=512, num_kv_shared_layers=20, use_double_wide_mlp=True,
        hidden_size_per_layer_input=256, vocab_size_per_layer_input=262_144, final_logit_softcapping=30.0,
    ),
    "gemma3n-e2b": config(
        "gemma3n_text", 262_400, 2048, 8192, 30, 8, 2, 256, layer_types=([_SLIDING] * 4 + [_FULL]) * 6,
        sliding_window=512, num_kv_shared_layers=10, altup_num_inputs=4, laurel_rank=64,
        hidden_size_per_layer_input=256, vocab_size_per_layer_input=262_144, final_logit_softcapping=30.0,
    ),
}  # fmt: skip


def family_of(c):
    return c["model_type"].removesuffix("_text")


def tensor_shapes(c):
    """Each tensor's shape, under transformers' name for it."""
    family, width, layers = family_of(c), c["hidden_size"], c["num_hidden_layers"]
    shapes = _weights(
        "model.", embed_tokens=(c["vocab_size"], width), **{"embedding_norm" if family == "lfm2" else "norm": (width,)}
    )
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = c["vocab_size"], width
    if extra := c.get("hidden_size_per_layer_input"):
        shapes |= _weights(
            "model.",
            embed_tokens_per_layer=(c["vocab_size_per_layer_input"], layers * extra),
            per_layer_model_projection=(layers * extra, width),
            per_layer_projection_norm=(extra,),
        )
    for index in range(c.get("altup_num_inputs", 1) - 1):
        shapes |= {f"model.altup_{kind}projections.{index}.weight": (width, width) for kind in ("", "unembed_")}
    for index in range(layers):
        kind = c["layer_types"][index] if "layer_types" in c else _FULL
        shared = index >= layers - c.get("num_kv_shared_layers", 0)
        mixer = {"conv": _convolution, "linear_attention": _delta_network}.get(kind)
        layer = (mixer(c) if mixer else _attention(c, kind, shared)) | _mlp(c, shared) | _surroundings(c)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _weights(prefix, bias=False, **shapes):
    tensors = {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}
    return tensors | {f"{prefix}{name}.bias": shape[:1] for name, shape in shapes.items() if bias}


def _attention(c, kind, shared):
    family, width, size, kv_heads = family_of(c), c["hidden_size"], c["head_dim"], c["num_key_value_heads"]
    if kind == _FULL:
        size, kv_heads = c.get("global_head_dim", size), c.get("num_global_key_value_heads", kv_heads)
    queries, keys = c["num_attention_heads"] * size, kv_heads * size
    inputs = {"q_proj": (queries * (2 if family == "qwen3_5" else 1), width)}
    if family == "phi3":
        inputs = {"qkv_proj": (queries + 2 * keys, width)}
    elif not shared:
        inputs["k_proj"] = keys, width
        if not (c.get("attention_k_eq_v") and kind == _FULL):
            inputs["v_proj"] = keys, width
    bias = c.get("attention_bias", False)
    shapes = _weights("self_attn.", bias or family == "qwen2", **inputs)
    shapes |= _weights("self_attn.", bias, **{"out_proj" if family == "lfm2" else "o_proj": (width, queries)})
    if family.startswith(("gemma", "qwen3", "lfm2")):
        norm = "layernorm" if family == "lfm2" else "norm"
        shapes |= {f"self_attn.{name}_{norm}.weight": (size,) for name in ("q" if shared else "qk")}
    return shapes


def _convolution(c):
    width = c["hidden_size"]
    shapes = {"in_proj": (3 * width, width), "conv": (width, 1, c["conv_L_cache"]), "out_proj": (width, width)}
    return _weights("conv.", c.get("conv_bias"), **shapes)


def _delta_network(c):
    width, heads, size = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * size
    return {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)} | _weights(
        "linear_attn.", in_proj_qkv=(channels, width), in_proj_z=(heads * size, width), in_proj_a=(heads, width),
        in_proj_b=(heads, width), conv1d=(channels, 1, c["linear_conv_kernel_dim"]), norm=(size,),
        out_proj=(width, heads * size),
    )  # fmt: skip


def _mlp(c, shared):
    width, inner = c["hidden_size"], c["intermediate_size"] * (2 if shared and c.get("use_double_wide_mlp") else 1)
    up, down = (inner, width), (width, inner)
    match family_of(c):
        case "lfm2":
            return _weights("feed_forward.", w1=up, w3=up, w2=down)
        case "phi3":
            return _weights("mlp.", gate_up_proj=(2 * inner, width), down_proj=down)
    return _weights("mlp.", c.get("mlp_bias"), gate_proj=up, up_proj=up, down_proj=down)


def _surroundings(c):
    family, width = family_of(c), c["hidden_size"]
    norms = ["operator_norm", "ffn_norm"] if family == "lfm2" else ["input_layernorm", "post_attention_layernorm"]
    if family.startswith("gemma"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    shapes = _weights("", **dict.fromkeys(norms, (width,)))
    if extra := c.get("hidden_size_per_layer_input"):
        shapes |= _weights(
            "", per_layer_input_gate=(extra, width), per_layer_projection=(width, extra),
            post_per_layer_input_norm=(width,),
        )  # fmt: skip
    if family == "gemma4":
        shapes["layer_scalar"] = (1,)
    if family == "gemma3n":
        count, rank = c["altup_num_inputs"], c["laurel_rank"]
        shapes["altup.correct_output_scale"] = (width,)
        shapes |= _weights("laurel.", linear_left=(rank, width), linear_right=(width, rank), post_laurel_norm=(width,))
        shapes |= _weights(
            "altup.", correction_coefs=(count, count), prediction_coefs=(count**2, count),
            modality_router=(count, width), router_norm=(width,),
        )  # fmt: skip
    return shapes
