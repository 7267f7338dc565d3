"""Model families. Each builds a graph from a transformers config and tensors with transformers' names.

A family is a module with `DEFAULTS`, for the fields that a config may leave out, and `build(config, root)`.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import Graph
from litert_lm.loading import files
from litert_lm.loading.families import rope
from litert_lm.loading.families.checkpoint import Checkpoint, Module, Tensor
from litert_lm.loading.families.config import Config

# A config's model_type, less any "_text", is the name of its module.
FAMILIES = ("llama", "mistral", "smollm3", "phi3", "qwen2", "qwen3", "qwen3_5", "lfm2", "gemma3", "gemma3n", "gemma4")


class Architecture:
    """A family with one model's config."""

    def __init__(self, fields: Mapping[str, Any], path: Path) -> None:
        self.name = str(fields.get("model_type")).removesuffix("_text")
        if self.name not in FAMILIES:
            raise UnsupportedModelError(
                f"{path} describes a model of type {fields.get('model_type')!r}; "
                f"the supported types are {', '.join(FAMILIES)}."
            )
        self._family = importlib.import_module(f"{__name__}.{self.name}")
        self._fields = {**self._family.DEFAULTS, **fields, **(fields.get("text_config") or {})}
        self._path = path
        config = Config(self._fields, path)
        config.refuse("quantization_config", "use the original checkpoint with quantization=, or a GGUF file")
        self.max_context = rope.max_context(config)

    def build(self, tensors: Mapping[str, Tensor], context: int | None) -> Graph:
        config, checkpoint = Config(self._fields, self._path, context), Checkpoint(tensors, self._path)
        with files.interpreting(self._path):
            graph = self._family.build(config, Module(checkpoint))
        config.check_all_honoured()
        checkpoint.check_all_used()
        return graph
