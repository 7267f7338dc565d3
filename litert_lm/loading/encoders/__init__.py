"""The encoders of Hugging Face checkpoints: vision and audio towers, and sentence-transformers models."""

import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from litert_lm.loading import files
from litert_lm.media.tower import Tower

_SMOLVLM = ("idefics3", "smolvlm")
# By model_type and kind of input, the module and its class.
_TOWERS = {
    **{name: {"image": "siglip.SmolVlmVision"} for name in _SMOLVLM},
    "gemma3": {"image": "siglip.Gemma3Vision"},
    "gemma3n": {"audio": "gemma_audio.Gemma3nAudio"},
    "gemma4": {"image": "gemma4_vision.Gemma4Vision", "audio": "gemma_audio.Gemma4Audio"},
}
_SECTIONS = {"image": "vision_config", "audio": "audio_config"}


def decoder_fields(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """SmolVLM has no decoder of its own, but wraps that of another family."""
    if fields.get("model_type") not in _SMOLVLM:
        return fields
    tied = {"tie_word_embeddings": fields.get("tie_word_embeddings", False)}
    return {"model_type": "llama", **fields["text_config"], **tied}


def towers(
    folder: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray], tokens: Mapping[str, str]
) -> dict[str, Callable[[], Tower]]:
    def load(name: str) -> Tower:
        from litert_lm.loading.encoders.source import Source

        module, _, tower = name.partition(".")
        make = getattr(importlib.import_module(f"{__name__}.{module}"), tower)
        with files.interpreting(folder):
            return make(Source(folder, fields, tensors, tokens))

    known = _TOWERS.get(fields["model_type"], {})
    return {kind: functools.partial(load, name) for kind, name in known.items() if fields.get(_SECTIONS[kind])}
