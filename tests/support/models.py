"""The models that tests run. LITERT_LM_TINY_MODELS names a folder to use in place of the committed archive."""

import functools
import json
import os
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"
ARCHIVE = FIXTURES / "tiny-models.tar.xz"
GGUF_ARCHIVE = FIXTURES / "gguf-models.tar.xz"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_names(suffix):
    """For parametrising: each NAME for which the `tiny_models` folder has NAME + suffix, such as ".litertlm"."""
    return sorted(entry.removesuffix(suffix) for entry in _entries() if entry.endswith(suffix))


@functools.cache
def _entries():
    if folder := os.environ.get("LITERT_LM_TINY_MODELS"):
        return os.listdir(folder)
    with tarfile.open(ARCHIVE) as archive:
        return archive.getnames()


def golden(tiny_models, name):
    return json.loads((tiny_models / f"{name}.golden.json").read_text(encoding="utf-8"))
