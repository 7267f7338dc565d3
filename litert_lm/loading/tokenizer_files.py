"""The files beside a checkpoint that describe its tokenizer and chat template."""

import json
import re
from pathlib import Path
from typing import Any

from litert_lm.errors import ModelNotFoundError
from litert_lm.loading import files, vocabulary
from litert_lm.text import tokenizer
from litert_lm.text.metadata import TokenSpec


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = next(filter(files.is_meant, [folder / "tokenizer.json", folder / "tokenizer.model"]), folder)
        if self._path == folder:
            raise ModelNotFoundError(f"{folder} has no tokenizer; add the model's tokenizer.json or tokenizer.model.")
        files.check_metadata_file(self._path)
        self._config = files.read_optional_json(folder / "tokenizer_config.json")
        named = files.read_optional_json(folder / "special_tokens_map.json") | self._config
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named |= extra
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        self.named_tokens = {
            name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)
        }
        self.chat_template = self._chat_template()

    def _chat_template(self) -> str | None:
        if files.is_meant(path := self._folder / "chat_template.jinja"):
            return files.read_text(path)
        template = (files.read_optional_json(self._folder / "chat_template.json") | self._config).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return str(template) if template else None

    def start_token(self) -> TokenSpec | None:
        """What the tokenizer puts before a text. If that is nothing, what the chat template opens with."""
        if self._path.suffix == ".json":
            if ids := _added_ids(self._post_processor(), 0):
                return ids
        elif self._config.get("add_bos_token"):
            return self.named_tokens.get("bos_token")
        opens_with_it = re.search(r"\{\{-?\s*bos_token", self.chat_template or "")
        return self.named_tokens.get("bos_token") if opens_with_it else None

    @property
    def max_length(self) -> int | None:
        return self._config.get("model_max_length")

    def surrounding_ids(self, loaded: tokenizer.Tokenizer) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and after it."""
        if self._path.suffix == ".json":
            processor = self._post_processor()
            return list(_added_ids(processor, 0)), list(_added_ids(processor, -1))
        start, end = (
            loaded.encode(self.named_tokens[name]) if self._config.get(f"add_{name}") else []
            for name in ("bos_token", "eos_token")
        )
        return start, end

    def _post_processor(self) -> Any:
        """Parses that one field, because parsing a whole vocabulary takes longer than the rest of opening."""
        data = files.map_file(self._path)
        if key := re.search(rb'"post_processor"\s*:\s*(?=[{n])', data.data):
            text = data[key.end() : key.end() + 2**20].tobytes().decode(errors="replace")
            return json.JSONDecoder().raw_decode(text)[0]
        return None

    def load(self) -> tokenizer.Tokenizer:
        if self._path.suffix == ".json":
            return tokenizer.from_json(files.read_text(self._path), str(self._path))
        with files.interpreting(self._path):
            return self._load_sentencepiece()

    def _load_sentencepiece(self) -> tokenizer.Tokenizer:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        listed = files.read_optional_json(self._folder / "added_tokens.json")
        added = {int(token): {"content": text, "special": True} for text, token in listed.items()}
        added |= {int(token): entry for token, entry in self._config.get("added_tokens_decoder", {}).items()}
        proto = self._path.read_bytes()
        try:
            model = ModelProto.FromString(proto)
        except DecodeError:
            raise files.damaged(self._path, "it is no SentencePiece model") from None
        if not (model.normalizer_spec.add_dummy_prefix and model.trainer_spec.model_type == model.trainer_spec.BPE):
            new = {token: entry for token, entry in added.items() if entry.get("special") or token >= len(model.pieces)}
            return tokenizer.from_sentencepiece(proto, {str(entry["content"]): token for token, entry in new.items()})
        # Llama's kind. transformers has its own rules for the spaces around added tokens, which models were tuned with.
        whole = {
            token: {"content": piece.piece, "special": piece.type != piece.USER_DEFINED}
            for token, piece in enumerate(model.pieces)
            if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.USER_DEFINED)
        }
        scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
        space_before = "always" if self._config.get("legacy") else "first"
        if self._config.get("add_prefix_space") is False:
            space_before = "never"
        tokens = [piece.piece for piece in model.pieces]
        return vocabulary.piece_bpe(tokens, vocabulary.merges_by_score(scores), whole | added, space_before)


def _added_ids(processor: Any, end: int) -> tuple[int, ...]:
    """At the start (0) or the end (-1) of a text."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return tuple(token for step in steps for token in _added_ids(step, end))
        case {"type": "TemplateProcessing", "single": [*items]} if items and "SpecialToken" in items[end]:
            return tuple(map(int, processor["special_tokens"][items[end]["SpecialToken"]["id"]]["ids"]))
        case {"type": "BertProcessing" | "RobertaProcessing"}:
            return (int(processor["sep" if end else "cls"][1]),)
    return ()
