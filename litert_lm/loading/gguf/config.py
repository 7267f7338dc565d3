"""GGUF's description of an architecture, as the transformers config that it came from."""

from collections.abc import Mapping
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from litert_lm.errors import UnsupportedModelError
from litert_lm.loading.families import FAMILIES
from litert_lm.loading.gguf.blocks import floats
from litert_lm.loading.gguf.container import Stored

# Mistral's files say "llama".
_FAMILIES = {family.replace("_", ""): family for family in FAMILIES if family != "mistral"}
_FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.causal": "is_causal",
    "attention.rope_pattern": "no_rope_layers",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "altup.num_inputs": "altup_num_inputs",
    "altup.active_idx": "altup_active_idx",
    "full_attention_interval": "full_attention_interval",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_FIELDS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "finetuned": "finetuned",
}
_ROPE_TENSORS = {"rope_freqs": "divisors", "rope_factors_short": "short_factor", "rope_factors_long": "long_factor"}
# The tensors' shapes say these again, or they do not bear on text.
_REDUNDANT = {
    "vocab_size", "feed_forward_length", "attention.value_length", "attention.value_length_swa",
    "rope.dimension_sections", "shortconv.l_cache", "ssm.conv_kernel", "tensor_data_layout",
}  # fmt: skip


def translate(metadata: Mapping[str, Any], stored: dict[str, Stored], path: Path) -> dict[str, Any]:
    """Takes out of `stored` the tensors that belong to the config, or to layers that only draft tokens."""
    architecture = metadata["general.architecture"]
    if architecture not in _FAMILIES:
        raise UnsupportedModelError(
            f"{path} holds a model of type {architecture!r}; the supported types are {', '.join(_FAMILIES)}."
        )
    keys = {
        key.removeprefix(f"{architecture}."): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith(f"{architecture}.")
    }
    fields = {field: keys.pop(key) for key, field in _FIELDS.items() if key in keys}
    fields |= {
        "model_type": _FAMILIES[architecture],
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": "blk.0.attn_q.bias" in stored,
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
    }
    if drafting := keys.pop("nextn_predict_layers", 0):
        fields["num_hidden_layers"] -= drafting
        for name in list(stored):
            if name.startswith("blk.") and int(name.split(".")[1]) >= fields["num_hidden_layers"]:
                del stored[name]
    _attention(keys, fields)
    _rope(keys, fields, stored)
    _particulars(keys, fields, stored)
    for key, value in keys.items():
        if value and key not in _REDUNDANT:
            raise UnsupportedModelError(f"{path} sets {architecture}.{key} to {value!r:.80}, which is not supported.")
    return fields


def _kinds(flags: list[Any], kind: str) -> list[str]:
    return [kind if flag else "full_attention" for flag in flags]


def _attention(keys: dict[str, Any], fields: dict[str, Any]) -> None:
    size = keys.pop("attention.key_length", fields["hidden_size"] // fields["num_attention_heads"])
    fields |= {"global_head_dim": size, "head_dim": keys.pop("attention.key_length_swa", size)}
    fields["sliding_window"] = keys.pop("attention.sliding_window", None) or None
    pattern = keys.pop("attention.sliding_window_pattern", None) if fields["sliding_window"] else 1
    if isinstance(pattern, list):
        fields["layer_types"] = _kinds(pattern, "sliding_attention")
    elif pattern:
        fields["sliding_window_pattern"] = pattern
    kv_heads = keys.pop("attention.head_count_kv", fields["num_attention_heads"])
    if isinstance(kv_heads, list) and fields["model_type"] == "lfm2":
        fields["layer_types"] = _kinds([not count for count in kv_heads], "conv")
        kv_heads = max(kv_heads)
    elif isinstance(kv_heads, list) and fields["model_type"] == "gemma4":
        kv_heads, fields["num_global_key_value_heads"] = kv_heads[0], kv_heads[-1]
    fields["num_key_value_heads"] = kv_heads


def _rope(keys: dict[str, Any], fields: dict[str, Any], stored: dict[str, Stored]) -> None:
    rope = {
        field: keys.pop(f"rope.scaling.{key}") for key, field in _ROPE_FIELDS.items() if f"rope.scaling.{key}" in keys
    }
    for name, field in _ROPE_TENSORS.items():
        if tensor := stored.pop(f"{name}.weight", None):
            rope[field] = floats(tensor).tolist()
    if "long_factor" in rope:
        rope["rope_type"] = "longrope"
    elif rope.get("rope_type", "none") == "none":
        rope["rope_type"] = "linear" if "rope_type" not in rope and rope.get("factor") else "default"
    fields["rope_parameters"] = {"full_attention": rope}
    fields["original_max_position_embeddings"] = None  # in place of Phi-3's default
    size = fields["global_head_dim"]
    fields["partial_rotary_factor"] = keys.pop("rope.dimension_count", size) / size
    if keys.get("rope.dimension_count_swa") == fields["head_dim"]:
        del keys["rope.dimension_count_swa"]


def _particulars(keys: dict[str, Any], fields: dict[str, Any], stored: Mapping[str, Stored]) -> None:
    match fields["model_type"]:
        case "gemma3":
            # The file does not say. Only the 27B model, with its 62 layers, departs from the head size.
            split_evenly = fields["hidden_size"] / fields["num_attention_heads"]
            fields["query_pre_attn_scalar"] = split_evenly if fields["num_hidden_layers"] == 62 else fields["head_dim"]
        case "gemma3n":
            fields["activation_sparsity_pattern"] = list(map(NormalDist().cdf, keys.pop("activation_sparsity_scale")))
        case "gemma4":
            first_full = fields["layer_types"].index("full_attention")
            fields["attention_k_eq_v"] = f"blk.{first_full}.attn_v.weight" not in stored
        case "lfm2":
            fields["norm_eps"] = fields["rms_norm_eps"]
        case "qwen3_5":
            fields["linear_value_head_dim"] = keys.pop("ssm.inner_size") // fields["linear_num_value_heads"]
            fields["linear_value_heads_take_turns"] = True
            if recurrent := keys.pop("attention.recurrent_layers", None):
                fields["layer_types"] = _kinds(recurrent, "linear_attention")
