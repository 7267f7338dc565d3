"""Seeded LoRA adapters for the archive's llama_f32."""

import json

import numpy as np
from safetensors.numpy import save_file

_SHAPES = {
    "self_attn.q_proj": (64, 64), "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64), "mlp.gate_proj": (128, 64), "mlp.up_proj": (128, 64), "mlp.down_proj": (64, 128),
}  # fmt: skip
_ALL = [name.partition(".")[2] for name in _SHAPES]
ADAPTERS = {
    "attention": {"r": 2, "lora_alpha": 4, "target_modules": _ALL[:4]},
    "some": {"r": 4, "lora_alpha": 4, "target_modules": ["k_proj", "up_proj"]},
    "head": {"r": 1, "lora_alpha": 8, "target_modules": ["lm_head"]},
    "all": {
        "r": 8, "lora_alpha": 3, "target_modules": _ALL, "use_rslora": True,
        "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.mlp.down_proj": 9, "^model.layers.0.mlp.up_proj": 1},
    },
}  # fmt: skip
PROMPT, TARGET = [2, 330, 77, 508], [441, 471, 297, 446, 485, 284, 466]


def adapter_tensors(name, seed=0):
    config, generator, tensors = ADAPTERS[name], np.random.default_rng(seed), {}
    shapes = {f"model.layers.{layer}.{module}": shape for layer in range(2) for module, shape in _SHAPES.items()}
    for module, (rows, columns) in (shapes | {"lm_head": (512, 64)}).items():
        if (leaf := module.rpartition(".")[2]) in config["target_modules"]:
            rank = config.get("rank_pattern", {}).get(leaf, config["r"])
            for half, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                tensor = generator.normal(0, 0.1, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = tensor
    return tensors


def write_adapter(folder, name, seed=0, tensors=None, **changes):
    """As PEFT saves one. `tensors` are added to its own, or replace them."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | ADAPTERS[name] | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(adapter_tensors(name, seed) | (tensors or {}), folder / "adapter_model.safetensors")
    return folder
