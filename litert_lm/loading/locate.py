"""Finds the model that a path or a hub id names, and opens it with the reader for its format."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from litert_lm.errors import ModelFormatError, ModelNotFoundError
from litert_lm.graph import Graph
from litert_lm.graph.quantize import quantize
from litert_lm.loading import files, hub
from litert_lm.loading.model import GraphOptions, Model
from litert_lm.media.sentences import SentenceEncoder

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.(?:gguf|litertlm)))?", re.ASCII)


def open_model(path_or_hub_id: str | os.PathLike[str]) -> Model:
    """Opens a .litertlm or GGUF file, a Hugging Face folder, "owner/repo" or "owner/repo/file.gguf"."""
    model = _open(locate(path_or_hub_id))

    def load_graph(options: GraphOptions) -> Graph:
        graph = model.load_graph(options)
        return quantize(graph, options.quantization) if options.quantization else graph

    return replace(model, load_graph=load_graph)


def open_sentence_encoder(
    path_or_hub_id: str | os.PathLike[str], min_length: int, max_length: int | None
) -> SentenceEncoder:
    """Opens a sentence-transformers model or a .litertlm embedding file, for inputs of so many tokens."""
    path = locate(path_or_hub_id)
    if path.is_dir():
        from litert_lm.loading.encoders.sentences import SentenceTransformer

        with files.interpreting(path):
            return SentenceTransformer(path, max_length)
    if not files.read_head(path).startswith(b"LITERTLM"):
        raise ModelFormatError(f"{path} is not a .litertlm file; give one, or a sentence-transformers folder.")
    from litert_lm.loading.litertlm.sentences import TextEncoder

    return TextEncoder(path, min_length, max_length)


def locate(path_or_hub_id: str | os.PathLike[str]) -> Path:
    """The model's file, or its folder if it is a checkpoint. A local path wins over a hub id."""
    name = os.fspath(path_or_hub_id)
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        path = path.absolute()
    elif (match := _HUB_ID.fullmatch(name)) and isinstance(path_or_hub_id, str) and not _means_a_file(*match.groups()):
        path = hub.download(*match.groups())
    else:
        raise ModelNotFoundError(f"{name!r} does not exist; give a model file, a folder, or a hub id like owner/repo.")
    if not path.is_dir():
        return path
    return path / (files.choose_model_file(_names(path), str(path)) or "")


def _means_a_file(repository: str, file: str | None) -> bool:
    """Whether this is a mistyped local path such as models/gemma.litertlm, which the hub need not hear of."""
    return os.path.isdir(repository) if file else repository.endswith((*files.SUFFIXES, ".safetensors"))


def _names(folder: Path) -> Iterable[str]:
    try:
        return os.listdir(folder)
    except PermissionError:
        raise ModelNotFoundError(f"{folder} cannot be read; check its permissions.") from None


def _open(path: Path) -> Model:
    head = b"" if path.is_dir() else files.read_head(path)
    if head.startswith(b"LITERTLM"):
        from litert_lm.loading.litertlm import open_litertlm

        return open_litertlm(path)
    if head.startswith(b"GGUF"):
        from litert_lm.loading.gguf import open_gguf

        return open_gguf(path)
    if path.is_dir() or files.is_checkpoint_weights(path.name):
        from litert_lm.loading.huggingface import open_checkpoint

        return open_checkpoint(path if path.is_dir() else path.parent)
    raise ModelFormatError(
        f"{path} is not a .litertlm or GGUF file; give one of those or a Hugging Face folder, or download it again."
    )
