"""A GGUF file's tensors as arrays and `Weight`s that hold the same values."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import Weight
from litert_lm.graph.ggml import LAYOUTS, SUPERBLOCK_BITS, SuperblockWeight
from litert_lm.graph.quantize import RowSource, convert_rows
from litert_lm.loading import files
from litert_lm.loading.families.checkpoint import Tensor
from litert_lm.loading.gguf.container import Stored

_log = logging.getLogger(__name__)
_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}


def _expand(kind: Type, rows: np.ndarray) -> Weight:
    return Weight.of_floats(gguf.dequantize(rows, kind).astype(np.float16))


def floats(tensor: Stored) -> np.ndarray:
    return tensor.data.view(files.numpy_type(_FLOATS[tensor.type])).reshape(tensor.shape)


def repack(stored: Mapping[str, Stored], path: Path) -> dict[str, Tensor]:
    """Floats and K types stay views of the file. A quantised tensor becomes a matrix of all its rows."""
    views: dict[str, Tensor] = {}
    sources, expanded = {}, []
    for name, tensor in stored.items():
        if tensor.type in _FLOATS:
            views[name] = floats(tensor)
        elif layout := LAYOUTS.get(tensor.type.name):
            blocks = tensor.data.view(layout.fields)
            if bits := SUPERBLOCK_BITS.get(tensor.type.name):
                views[name] = SuperblockWeight(blocks, tensor.shape[-1], bits)
            else:
                sources[name] = RowSource(blocks, layout.convert)
        else:
            sources[name] = RowSource(tensor.data, partial(_expand, tensor.type))
            expanded.append(tensor)
            try:
                _expand(tensor.type, tensor.data[:1])
            except NotImplementedError:
                raise UnsupportedModelError(f"{path} stores {name} as {tensor.type.name}; use a Q4_K_M file.") from None
    if expanded:
        _log.warning(
            "%s has tensors of type %s, which are expanded from %d MB to %d MB of float16. A Q4_K_M file runs faster.",
            path,
            ", ".join(sorted({tensor.type.name for tensor in expanded})),
            sum(tensor.data.size for tensor in expanded) // 10**6,
            sum(2 * len(tensor.data) * tensor.shape[-1] for tensor in expanded) // 10**6,
        )
    return views | dict(zip(sources, convert_rows(list(sources.values()), f"Reading {path.name}"), strict=True))
