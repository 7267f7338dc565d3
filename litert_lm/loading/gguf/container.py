"""The GGUF container. `gguf.GGUFReader` makes an array of each token, which takes seconds for a large vocabulary."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from litert_lm.errors import UnsupportedModelError
from litert_lm.loading import files

MAX_ENTRIES = 2**16  # of metadata, and of tensors
MAX_STRINGS = 2**22  # in all lists; Gemma 4 has 800,000 tokens and merges
_SCALARS = {
    GGUFValueType[name]: np.dtype(name.lower())
    for name in ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL")
}
_length_at = struct.Struct("<Q").unpack_from


class Stored(NamedTuple):
    """A tensor as the file has it."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost axis first
    data: np.ndarray  # uint8 [rows, bytes], a view of the file


def read_model(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors of all parts. A list of numbers is an array, and a list of strings is of bytes."""
    parts = [_Reader(path.with_name(name)).read() for name in files.parts_of(path.name)]
    metadata = parts[0][0]
    if (count := metadata.get("split.count", 1)) > len(parts):
        raise files.damaged(
            path, f"it is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf and on"
        )
    return metadata, {name: tensor for _, tensors in parts for name, tensor in tensors.items()}


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._data = files.map_file(path)
        self._at = 0
        self._strings_left = MAX_STRINGS

    def read(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        if self._take(4).tobytes() != b"GGUF":
            raise files.damaged(self._path, "it does not begin as a GGUF file does")
        if (version := self._integer(4)) not in (2, 3):
            raise UnsupportedModelError(f"{self._path} is GGUF version {version}; use a little-endian version 2 or 3.")
        tensor_count, key_count = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata = {self._string(): self._value(self._integer(4)) for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        start = self._at + -self._at % abs(int(metadata.get("general.alignment", 32)))
        tensors = {}
        for name, shape, kind, offset in entries:
            block_elements, block_bytes = GGML_QUANT_SIZES[kind]
            if not math.prod(shape) or shape[-1] % block_elements:
                raise files.damaged(self._path, f"{name} has the shape {shape}")
            self._at, row_bytes = start + offset, shape[-1] // block_elements * block_bytes
            tensors[name] = Stored(kind, shape, self._take(math.prod(shape[:-1]) * row_bytes).reshape(-1, row_bytes))
        if sum(tensor.data.size for tensor in tensors.values()) > len(self._data):
            raise files.damaged(self._path, "its tensors overlap")
        files.check_filled(self._path, (tensor.data for tensor in tensors.values()))
        return metadata, tensors

    def _take(self, length: int) -> np.ndarray:
        if self._at + length > len(self._data):
            raise files.cut_short(self._path)
        self._at += length
        return self._data[self._at - length : self._at]

    def _integer(self, length: int) -> int:
        return int.from_bytes(self._take(length).tobytes(), "little")

    def _count(self, limit: int, length: int = 8) -> int:
        if (count := self._integer(length)) > limit:
            raise files.damaged(self._path, f"it has a count of {count:,} where the limit is {limit:,}")
        return count

    def _string(self) -> str:
        return self._take(self._count(files.MAX_METADATA_BYTES)).tobytes().decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1).item()
        kind = self._integer(4)
        return self._strings() if kind == GGUFValueType.STRING else self._numbers(kind, self._count(MAX_STRINGS))

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        dtype = _SCALARS[GGUFValueType(kind)]
        return self._take(count * dtype.itemsize).view(dtype)

    def _strings(self) -> list[bytes]:
        count = self._count(self._strings_left)
        self._strings_left -= count
        data, end, strings = self._data[: files.MAX_METADATA_BYTES].data, self._at, []
        try:
            for _ in range(count):
                start = end + 8
                end = start + _length_at(data, end)[0]
                strings.append(data[start:end].tobytes())
        except struct.error:
            raise files.cut_short(self._path) from None
        self._take(end - self._at)
        return strings

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self._string()
        shape = tuple(self._integer(8) for _ in range(self._count(4, length=4)))[::-1] or (1,)
        if (kind := self._integer(4)) not in GGML_QUANT_SIZES:
            raise UnsupportedModelError(f"{self._path} stores {name} in GGML type number {kind}; use a Q4_K_M file.")
        return name, shape, GGMLQuantizationType(kind), self._integer(8)
