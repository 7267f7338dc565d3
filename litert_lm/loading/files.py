"""Reading a model's files, with one clear error for each way that a download goes wrong."""

import contextlib
import json
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from litert_lm.errors import ModelFormatError, ModelNotFoundError

MAX_METADATA_BYTES = 2**28  # the largest tokenizer.json files have about 35 MB
_SAMPLE_BYTES = 1024
SUFFIXES = (".litertlm", ".gguf")
_SPLIT_GGUF = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def is_checkpoint_weights(name: str) -> bool:
    return bool(re.fullmatch(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?", name))


def parts_of(name: str) -> list[str]:
    """All the files of the split GGUF that this one belongs to, or just this one."""
    if split := _SPLIT_GGUF.fullmatch(name):
        return [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)] or [name]
    return [name]


def choose_model_file(names: Iterable[str], place: str) -> str | None:
    """The one model file in a folder or a repository, or None if it holds a checkpoint."""
    names = sorted(names)
    if any(map(is_checkpoint_weights, names)):
        return None
    # Beside a model there may be its vision projector, or macOS's "._" attribute file.
    wanted = (name for name in names if name.endswith(SUFFIXES) and not re.search(r"^\.|mmproj", name))
    models = list(dict.fromkeys(parts_of(name)[0] for name in wanted))
    if len(models) > 1:
        raise ModelNotFoundError(f"{place} holds several models; add the name of one: {', '.join(models)}.")
    if not models:
        raise ModelNotFoundError(
            f"{place} holds no model.safetensors, .litertlm or GGUF file; download or convert to one of those."
        )
    return models[0]


def damaged(path: Path, cause: str) -> ModelFormatError:
    return ModelFormatError(f"{path} is damaged ({cause}); download it again.")


def cut_short(path: Path) -> ModelFormatError:
    return ModelFormatError(f"{path} is cut short at {path.stat().st_size:,} bytes; download it again.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            raise ModelNotFoundError(f"{path} is missing; download the whole model again.")
        with path.open("rb") as file:
            yield file
    except PermissionError:
        raise ModelNotFoundError(f"{path} cannot be read; check its permissions.") from None


def read_head(path: Path) -> bytes:
    """The first bytes of a file. Refuses the things that a failed download leaves in its place."""
    with _opened(path) as file:
        head = file.read(64)
    if not head:
        raise ModelFormatError(f"{path} is empty; download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise ModelFormatError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelFormatError(f"{path} is an HTML page; download the file itself, logging in if the model is gated.")
    return head


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, mapped read-only. The mapping lives as long as any view of it."""
    read_head(path)
    with _opened(path) as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def check_filled(path: Path, tensors: Iterable[np.ndarray]) -> None:
    """Some downloaders make a file its full size first, so an unfinished one ends in zeros. These are views of it."""
    in_order = sorted(tensors, key=lambda tensor: tensor.ctypes.data)
    for tensor in reversed(in_order):
        data = tensor.reshape(-1).view(np.uint8)
        if data[:_SAMPLE_BYTES].any() or data.any():
            return
        if tensor.ndim == 2 and min(tensor.shape) > 1 and data.size >= _SAMPLE_BYTES:
            raise damaged(path, "its last weights are all zero, as in an unfinished download")


def numpy_type(name: str) -> np.dtype:
    if name == "bfloat16":  # importing it takes 0.4 s, so only files that have it pay
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def read_text(path: Path) -> str:
    check_metadata_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ModelFormatError(f"{path} is not UTF-8 text; save it as UTF-8, or download it again.") from None


def check_metadata_file(path: Path) -> None:
    read_head(path)
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise ModelFormatError(f"{path} is larger than the limit of {MAX_METADATA_BYTES:,} bytes for metadata.")


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), path)


def is_meant(path: Path) -> bool:
    """Whether an optional file should be there. A copied hub snapshot has links to nothing, which count."""
    return os.path.lexists(path)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_meant(path) else {}


def parse_json(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"bad JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise damaged(path, "it holds no JSON object")
    return parsed


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Around code that takes a file's fields as given: a field of the wrong type or range blames the file."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        if isinstance(error, RuntimeError):  # one of ours
            raise
        raise damaged(path, f"a field is missing or malformed: {error!r}") from error
