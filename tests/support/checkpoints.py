"""Tiny checkpoints of every family, made from a seed. tests/fixtures has transformers' answers for each."""

import json

from benchmarks.random_models import write_checkpoint
from benchmarks.random_shapes import config

_SLIDING, _FULL = "sliding_attention", "full_attention"
# Short, so that files made from these checkpoints compress well.
_PERIOD = 1021


def _tiny(model_type, layers=2, head_size=16, **fields):
    return config(model_type, 320, 64, 96, layers, 4, 2, head_size, **{"max_position_embeddings": 4096} | fields)


def _longrope(**fields):
    short, long = [1.0, 1.1, 1.2, 1.4, 1.7, 2.0], [1.0, 1.5, 3.0, 6.0, 12.0, 24.0]
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return _tiny("phi3", partial_rotary_factor=0.75, rope_theta=1e4, rope_scaling=scaling, **fields)


_SHARING = {
    "layer_types": [_SLIDING, _FULL] * 2, "sliding_window": 12, "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320, "final_logit_softcapping": 6.0,
}  # fmt: skip
# Most configs have transformers 4's spelling. The archive's checkpoints have that of transformers 5.
TINY_CONFIGS = {
    "llama": _tiny(
        "llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=False, rope_theta=5e4,
        rope_scaling={
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    ),
    "llama-odd-sizes": config("llama", 301, 42, 75, 2, 3, 1, 10, hidden_act="gelu", max_position_embeddings=4096),
    "mistral": _tiny("mistral", head_size=24, sliding_window=None, rope_theta=1e6),
    "mistral-window": _tiny("mistral", sliding_window=12),
    "smollm3": _tiny("smollm3", layers=4, rope_theta=5e6),
    "qwen2": _tiny("qwen2", sliding_window=12, use_sliding_window=False, rope_theta=1e6),
    "qwen2-window": _tiny("qwen2", sliding_window=12, use_sliding_window=True, max_window_layers=1),
    "qwen3": _tiny("qwen3", head_size=32, rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    "qwen3-yarn": _tiny(
        "qwen3", rope_theta=1e4, rope_scaling={"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
    ),
    "phi3": _longrope(original_max_position_embeddings=4096, max_position_embeddings=16_384, sliding_window=20),
    "phi3-long": _longrope(original_max_position_embeddings=8, tie_word_embeddings=False),
    "gemma3": _tiny(
        "gemma3_text", layers=6, head_size=32, sliding_window=12, query_pre_attn_scalar=32, rope_theta=1e6,
        rope_local_base_freq=1e4, rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma3-capped": _tiny(
        "gemma3_text", sliding_window=12, sliding_window_pattern=2, query_pre_attn_scalar=24,
        final_logit_softcapping=6.0, rope_local_base_freq=500.0,
    ),
    "gemma4": _tiny("gemma4_text", layers=4, global_head_dim=32, use_double_wide_mlp=True, **_SHARING),
    "gemma4-keys-as-values": _tiny(
        "gemma4_text", layer_types=[_SLIDING, _FULL], sliding_window=12, global_head_dim=32, attention_k_eq_v=True,
        num_global_key_value_heads=1, hidden_size_per_layer_input=0, num_kv_shared_layers=0,
    ),
    "gemma3n": _tiny(
        "gemma3n_text", layers=4, altup_num_inputs=4, altup_active_idx=0, laurel_rank=8,
        activation_sparsity_pattern=[0.95, 0.0, 0.5, 0.0], **_SHARING,
    ),
    "lfm2": _tiny(
        "lfm2", layers=3, layer_types=["conv", _FULL, "conv"], conv_L_cache=3, block_auto_adjust_ff_dim=False,
        norm_eps=1e-5,
    ),
    "lfm2-biases": _tiny(
        "lfm2", layer_types=["conv", _FULL], conv_L_cache=4, conv_bias=True, block_auto_adjust_ff_dim=False
    ),
    "qwen3_5": _tiny(
        "qwen3_5_text", layers=4, head_size=32, layer_types=["linear_attention"] * 3 + [_FULL],
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=24,
        linear_conv_kernel_dim=4,
    ),
}  # fmt: skip


def tiny_checkpoint(folder, name, **changes):
    """Writes one of TINY_CONFIGS, with any fields changed, and returns the folder. It has a ChatML template."""
    return write_checkpoint(TINY_CONFIGS[name] | changes, folder, _PERIOD)


def edit_json(path, **fields):
    """Sets fields of a JSON file, which is made if it is missing."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | fields), encoding="utf-8")
