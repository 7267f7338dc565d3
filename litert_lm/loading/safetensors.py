"""safetensors files as views of a read-only mapping. The `safetensors` package would copy each tensor."""

import math
from pathlib import Path

import numpy as np

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.loading import files

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Checkpoints keep counters and masks beside their weights. These are mapped, and refused only if a model uses them.
_OTHER_DTYPES = {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_MAX_AXES = 8
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_folder(folder: Path) -> dict[str, np.ndarray]:
    shards = [SINGLE] if files.is_meant(folder / SINGLE) else shard_names(folder / INDEX)
    tensors: dict[str, np.ndarray] = {}
    for shard in shards:
        tensors |= (own := read_file(folder / shard))
        files.check_filled(folder / shard, own.values())
    return tensors


def shard_names(index: Path) -> list[str]:
    with files.interpreting(index):
        shards = sorted(set(files.read_json(index)["weight_map"].values()))
        for shard in shards:
            if set(shard) & set("/\\:\0"):
                raise ModelFormatError(f"{index} names the shard {shard!r}, which is outside its folder.")
    return shards


def read_file(path: Path) -> dict[str, np.ndarray]:
    data = files.map_file(path)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > files.MAX_METADATA_BYTES:
        raise files.damaged(path, "it has no safetensors header")
    if start > len(data):
        raise files.cut_short(path)
    header = files.parse_json(data[8:start].tobytes(), path)
    header.pop("__metadata__", None)
    tensors: dict[str, np.ndarray] = {}
    with files.interpreting(path):
        for name, entry in header.items():
            if (type_name := (_DTYPES | _OTHER_DTYPES).get(entry["dtype"])) is None:
                raise UnsupportedModelError(
                    f"{path} stores {name} as {entry['dtype']}; use a checkpoint in one of {', '.join(_DTYPES)}."
                )
            dtype, (begin, end) = files.numpy_type(type_name), entry["data_offsets"]
            if (
                begin < 0
                or len(entry["shape"]) > _MAX_AXES
                or end - begin != math.prod(map(int, entry["shape"])) * dtype.itemsize
            ):
                raise files.damaged(path, f"the size of {name} does not match its shape")
            if start + end > len(data):
                raise files.cut_short(path)
            tensors[name] = data[start + begin : start + end].view(dtype).reshape(entry["shape"])
    return tensors
