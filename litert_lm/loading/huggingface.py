"""A Hugging Face checkpoint: a folder with a config, safetensors weights and a tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

from litert_lm.errors import ModelNotFoundError
from litert_lm.graph import Graph
from litert_lm.loading import families, files, safetensors
from litert_lm.loading.model import GraphOptions, Model, SamplerDefaults
from litert_lm.text import tokenizer
from litert_lm.text.metadata import TextMetadata, TokenSpec

# A multimodal checkpoint nests its decoder in one of these ways, beside its encoders and its speculation head.
_DECODER_PREFIX = re.compile(r"^(language_model\.model\.|model\.language_model\.)")
_NOT_DECODER = re.compile(
    r"(model\.)?(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio|mtp)\."
    r"|.*\.rotary_emb\.inv_freq"
)


def open_checkpoint(folder: Path) -> Model:
    fields = files.read_json(folder / "config.json")
    with files.interpreting(folder / "config.json"):
        architecture = families.Architecture(fields, folder / "config.json")
    tensors = {
        _DECODER_PREFIX.sub("model.", name).removeprefix("language_model."): tensor
        for name, tensor in safetensors.read_folder(folder).items()
        if not _NOT_DECODER.match(name)
    }

    def load_graph(options: GraphOptions) -> Graph:
        return architecture.build(tensors, options.max_num_tokens)

    with files.interpreting(folder):
        vocabulary = _TokenizerFiles(folder)
        generation = _optional_json(folder / "generation_config.json")
        text = TextMetadata(
            start_token=vocabulary.start_token(),
            stop_tokens=_stop_tokens(generation, fields, vocabulary),
            chat_template=vocabulary.chat_template,
            special_tokens=vocabulary.named_tokens,
            family=architecture.name,
            suppressed_tokens=tuple(map(int, generation.get("suppress_tokens") or ())),
        )
        return Model(folder, load_graph, vocabulary.load, text, architecture.max_context, _sampler(generation))


def _optional_json(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}


def _stop_tokens(
    generation: dict[str, Any], config: dict[str, Any], vocabulary: "_TokenizerFiles"
) -> tuple[TokenSpec, ...]:
    for source in generation, config, config.get("text_config") or {}:
        if (ids := source.get("eos_token_id")) is not None:
            return tuple((int(token),) for token in (ids if isinstance(ids, list) else [ids]))
    return (vocabulary.named_tokens["eos_token"],) if "eos_token" in vocabulary.named_tokens else ()


def _sampler(generation: dict[str, Any]) -> SamplerDefaults:
    if not generation.get("do_sample"):
        return SamplerDefaults()
    said = {"top_k": 50, "top_p": 1.0, "temperature": 1.0} | {
        name: value for name, value in generation.items() if value is not None
    }
    return SamplerDefaults(int(said["top_k"]) or None, float(said["top_p"]), float(said["temperature"]))


class _TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = next(filter(Path.exists, [folder / "tokenizer.json", folder / "tokenizer.model"]), folder)
        if self._path == folder:
            raise ModelNotFoundError(f"{folder} has no tokenizer; add the model's tokenizer.json or tokenizer.model.")
        files.check_metadata_file(self._path)
        self._config = _optional_json(folder / "tokenizer_config.json")
        named = _optional_json(folder / "special_tokens_map.json") | self._config
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named |= extra
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        self.named_tokens = {
            name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)
        }
        self.chat_template = self._chat_template()

    def _chat_template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return files.read_text(path)
        template = (_optional_json(self._folder / "chat_template.json") | self._config).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return str(template) if template else None

    def start_token(self) -> TokenSpec | None:
        """What the tokenizer puts before a text. If that is nothing, what the chat template opens with."""
        if self._path.suffix == ".json":
            if ids := _leading_ids(self._post_processor()):
                return ids
        elif self._config.get("add_bos_token"):
            return self.named_tokens.get("bos_token")
        opens_with_it = re.search(r"\{\{-?\s*bos_token", self.chat_template or "")
        return self.named_tokens.get("bos_token") if opens_with_it else None

    def _post_processor(self) -> Any:
        """Parses that one field, because parsing a whole vocabulary takes longer than the rest of opening."""
        data = files.map_file(self._path)
        if key := re.search(rb'"post_processor"\s*:\s*(?=[{n])', data.data):
            text = data[key.end() : key.end() + 2**20].tobytes().decode(errors="replace")
            return json.JSONDecoder().raw_decode(text)[0]
        return None

    def load(self) -> tokenizer.Tokenizer:
        if self._path.suffix == ".json":
            return tokenizer.from_json(files.read_text(self._path))
        with files.interpreting(self._folder / "tokenizer_config.json"):
            added = {text: int(token) for text, token in _optional_json(self._folder / "added_tokens.json").items()}
            for token, entry in self._config.get("added_tokens_decoder", {}).items():
                added[str(entry["content"])] = int(token)
        return tokenizer.from_sentencepiece(self._path.read_bytes(), added)


def _leading_ids(processor: Any) -> tuple[int, ...]:
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return tuple(token for step in steps for token in _leading_ids(step))
        case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": name}}, *_]}:
            return tuple(map(int, processor["special_tokens"][name]["ids"]))
    return ()
