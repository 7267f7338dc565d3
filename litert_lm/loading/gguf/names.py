"""GGUF's tensors under transformers' names, with the changes that llama.cpp's converter made to them undone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from litert_lm.graph import Weight
from litert_lm.graph.weight import release_pages
from litert_lm.loading.families.checkpoint import Tensor

_COMMON = {
    "token_embd": "embed_tokens", "output_norm": "norm",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm", "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm",
    "per_layer_token_embd": "embed_tokens_per_layer", "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm", "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "altup_proj": "altup_projections", "altup_unembd_proj": "altup_unembed_projections",
    "altup_correct_coef": "altup.correction_coefs", "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router", "altup_router_norm": "altup.router_norm",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "laurel_l": "laurel.linear_left", "laurel_r": "laurel.linear_right", "laurel_post_norm": "laurel.post_laurel_norm",
}  # fmt: skip
_BY_FAMILY = {
    "gemma3": _GEMMA, "gemma3n": _GEMMA, "gemma4": _GEMMA,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "lfm2": {
        "token_embd_norm": "embedding_norm", "attn_norm": "operator_norm", "ffn_norm": "ffn_norm",
        "attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2",
        "shortconv.conv": "conv.conv", "shortconv.in_proj": "conv.in_proj", "shortconv.out_proj": "conv.out_proj",
    },
    "qwen3_5": {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b",
        "attn_qkv_gate": "linear_attn.in_proj_qkv+z", "ssm_beta_alpha": "linear_attn.in_proj_b+a",
        "ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj",
    },
}  # fmt: skip
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)


def translate(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> dict[str, Tensor]:
    """A tensor with no known name keeps its own, for the family to report as unused."""
    modules = _COMMON | _BY_FAMILY.get(fields["model_type"], {})
    restored = {}
    for name, tensor in tensors.items():
        layer, module, suffix = _NAME.fullmatch(name).groups()  # type: ignore[union-attr]
        prefix = f"model.layers.{layer}." if layer else "model."
        if name == "output.weight":
            name = "lm_head.weight"
        elif module + suffix in modules:
            name = prefix + modules[module + suffix]
        elif module in modules:
            name = prefix + modules[module] + suffix
        restored.update(dict(_restore(name, tensor, fields)))
    return restored


def _restore(name: str, tensor: Any, fields: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    family = fields["model_type"]
    if family in ("llama", "smollm3") and (".q_proj." in name or ".k_proj." in name):
        # GGML turns neighbouring elements of a head together, and we turn its two halves.
        order = np.arange(_row_count(tensor)).reshape(-1, fields["head_dim"] // 2, 2).swapaxes(1, 2)
        yield name, _rows(tensor, order.ravel())
        release_pages(tensor.data if isinstance(tensor, Weight) else tensor)  # that was a copy
    elif family in ("gemma3", "qwen3_5") and name.endswith("norm.weight") and "linear_attn" not in name:
        yield name, tensor.astype(np.float64) - 1
    elif name.endswith("A_log"):
        with np.errstate(divide="ignore"):
            yield name, np.log(-tensor.astype(np.float64))
    elif merged := re.fullmatch(r"(.*in_proj_)(qkv|b)\+(.)\.weight", name):  # newer converters join two projections
        cut = -fields["linear_num_value_heads"] * (fields["linear_value_head_dim"] if merged[3] == "z" else 1)
        yield f"{merged[1]}{merged[2]}.weight", _rows(tensor, slice(cut))
        yield f"{merged[1]}{merged[3]}.weight", _rows(tensor, slice(cut, None))
    elif name.endswith("projections.weight"):  # AltUp's matrices are stacked
        width = fields["hidden_size"]
        stack = tensor if isinstance(tensor, Weight) else tensor.reshape(-1, width)
        for index, start in enumerate(range(0, _row_count(stack), width)):
            yield name.replace("weight", f"{index}.weight"), _rows(stack, slice(start, start + width))
    else:
        yield name, tensor


def _row_count(tensor: Tensor) -> int:
    return tensor.rows if isinstance(tensor, Weight) else len(tensor)


def _rows(tensor: Tensor, rows: slice | np.ndarray) -> Tensor:
    return tensor.take(rows) if isinstance(tensor, Weight) else tensor[rows]
