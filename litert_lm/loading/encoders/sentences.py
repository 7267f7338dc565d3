"""A sentence-transformers folder: a transformer, pooling, and perhaps dense layers and a norm."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from litert_lm.errors import InvalidArgumentError, ModelFormatError, UnsupportedModelError
from litert_lm.graph import build as b
from litert_lm.graph.pool import Pool
from litert_lm.loading import families, files, safetensors
from litert_lm.loading.encoders import bert
from litert_lm.loading.encoders.layers import stage
from litert_lm.loading.families.checkpoint import Checkpoint, Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.tokenizer_files import TokenizerFiles
from litert_lm.media.sentences import SentenceEncoder
from litert_lm.media.stage import STEP_ROWS, Run, Stage

_ROW_COUNTS = (64, 512, STEP_ROWS)
_DECODERS = ("gemma3_text", "qwen2", "qwen3", "llama", "mistral")
_NOT_BERT = re.compile(r"(pooler|cls|lm_head)\.|embeddings\.(position|token_type)_ids")
_POOLINGS: dict[str, Callable[[int, int], Pool]] = {
    "cls": lambda first, length: Pool(first, 1),
    "max": lambda first, length: Pool(first, length, largest=True),
    "mean": lambda first, length: Pool(first, length, 1 / length),
    "mean_sqrt_len_tokens": lambda first, length: Pool(first, length, length**-0.5),
    "weightedmean": lambda first, length: Pool(first, length, unit := 2 / length / (length + 1), slope=unit),
    "lasttoken": lambda first, length: Pool(first + length - 1, 1),
}
# Older configs have a flag for each pooling, and join the results in this order.
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_DENSE_ACTIVATIONS = {"Identity": np.positive, "Tanh": np.tanh}


class SentenceTransformer(SentenceEncoder):
    wraps_each_chunk = True

    def __init__(self, folder: Path, max_length: int | None) -> None:
        poolings, *dense = self._read_modules(folder)
        self._dense = [_dense_layer(path) for path in dense]
        pooling = files.read_json(poolings / "config.json")
        transformer, positions = _transformer(folder)
        self.stage = replace(transformer, poolings=_poolings(pooling, poolings))
        pooled_size = len(self.stage.poolings) * transformer.graph.output.size
        self.size = self.project(np.zeros((1, pooled_size), np.float32)).size

        vocabulary = TokenizerFiles(folder)
        self.tokenizer = vocabulary.load()
        self.start_ids, self.end_ids = vocabulary.surrounding_ids(self.tokenizer)
        settings = files.read_optional_json(folder / "sentence_bert_config.json")
        self._lowers = bool(settings.get("do_lower_case"))
        most = min(positions, STEP_ROWS)
        if (max_length or 0) > most:
            raise InvalidArgumentError(f"max_input_length is {max_length}, but this model can take {most} tokens.")
        self.max_length = max_length or min(int(settings.get("max_seq_length") or vocabulary.max_length or most), most)

        settings = files.read_optional_json(folder / "config_sentence_transformers.json")
        self.prompts = {str(name): str(text) for name, text in (settings.get("prompts") or {}).items() if text}
        self.default_size = min(max(int(settings.get("truncate_dim") or self.size), 1), self.size)
        self._prompt = self.prompts.get(settings.get("default_prompt_name") or "", "")
        if self.prompts and pooling.get("include_prompt") is False:
            raise UnsupportedModelError(f"{poolings} leaves prompts out of its pooling, which is not supported.")

    def _read_modules(self, folder: Path) -> list[Path]:
        """The folders of the pooling and of each dense layer."""
        path = folder / "modules.json"
        if not path.exists():
            raise ModelFormatError(f"{folder} has no modules.json, so it is not a sentence-transformers model.")
        modules = files.parse_json(f'{{"modules": {files.read_text(path)}}}', path)["modules"]
        kinds = " ".join(module["type"].rpartition(".")[2] for module in modules)
        if not re.fullmatch("Transformer Pooling( Dense){0,8}( Normalize)?", kinds) or modules[0]["path"]:
            raise UnsupportedModelError(
                f"{path} lists {kinds:.200}; supported is a Transformer in the model's own folder, "
                "then Pooling, any Dense layers and perhaps Normalize."
            )
        self.normalizes = kinds.endswith("Normalize")
        names = [module["path"] for module in modules[1 : len(modules) - self.normalizes]]
        if not all(re.fullmatch(r"\w+", name) for name in names):
            raise ModelFormatError(f"{path} names a module that is outside its folder.")
        return [folder / name for name in names]

    def prepare(self, text: str) -> str:
        text = self._prompt + text
        return text.lower() if self._lowers else text

    def pooled(self, inputs: Iterable[list[int]], run: Run) -> Iterator[np.ndarray]:
        return (rows.ravel() for rows in run(self.stage, inputs))

    def project(self, pooled: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, layer: layer(x), self._dense, pooled)


def _transformer(folder: Path) -> tuple[Stage, int]:
    """The stage, and the most positions that it has."""
    path = folder / "config.json"
    fields, tensors = files.read_json(path), safetensors.read_folder(folder)
    if "AutoModel" in (fields.get("auto_map") or {}):
        raise UnsupportedModelError(f"{path} names code of its own in auto_map, which is never run; use another model.")
    if fields.get("model_type") in bert.TYPES:
        config, given = Config(bert.DEFAULTS | fields, path), b.given((1,))
        tensors = {re.sub(r"^(bert|roberta)\.", "", name): tensor for name, tensor in tensors.items()}
        checkpoint = Checkpoint({name: tensor for name, tensor in tensors.items() if not _NOT_BERT.match(name)}, path)
        output = bert.build(config, Module(checkpoint), given)
        checkpoint.check_all_used()
        return stage(output, given, *_ROW_COUNTS), config.size("max_position_embeddings") - bert.first_position(config)
    if fields.get("model_type") not in _DECODERS:
        raise UnsupportedModelError(
            f"{path} describes an embedding model of type {fields.get('model_type')!r}; "
            f"the supported types are {', '.join(bert.TYPES + _DECODERS)}."
        )
    # A decoder without its head: the graph is built with a tied one, and cut before it.
    fields |= {"tie_word_embeddings": True, "final_logit_softcapping": None}
    both_ways = fields["model_type"] == "gemma3_text" and fields.pop("use_bidirectional_attention", False)
    if both_ways:  # the config gives the window's whole width
        fields["sliding_window"] = fields["sliding_window"] // 2 + 1
    architecture = families.Architecture(fields, path)
    body = {f"model.{name.removeprefix('model.')}": each for name, each in tensors.items() if name != "lm_head.weight"}
    (output,) = architecture.build(body, None).output.inputs
    return stage(output, None, *_ROW_COUNTS, causal=not both_ways), architecture.max_context


def _poolings(config: dict[str, Any], path: Path) -> tuple[Callable[[int, int], Pool], ...]:
    flagged = [name for name, flag in zip(_POOLINGS, _FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
    names = config.get("pooling_mode") or flagged or "mean"
    names = [names] if isinstance(names, str) else names
    if len(names) > len(_POOLINGS) or not set(names) <= set(_POOLINGS):
        raise UnsupportedModelError(f"{path} pools by {names!r:.80}; supported are {', '.join(_POOLINGS)}.")
    return tuple(_POOLINGS[name] for name in names)


def _dense_layer(folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    """It has one row for each text, which is too little work for a GPU."""
    path = folder / "config.json"
    config = Config(files.read_json(path), path)
    name = config.get("activation_function", "Tanh")
    if (function := _DENSE_ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise config.unsupported("activation_function", name)
    config.refuse("use_residual", "use a model without it")
    checkpoint = Checkpoint(safetensors.read_file(folder / "model.safetensors"), path)
    linear = Module(checkpoint)["linear"]
    weight = linear.matrix().to_float32().T
    bias = linear.array("bias").astype(np.float32) if linear.has("bias") else np.float32(0)
    checkpoint.check_all_used()
    return lambda x: function(x @ weight + bias)
