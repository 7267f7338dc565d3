"""A GGUF file's tokenizer, chat template and special tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from litert_lm.errors import UnsupportedModelError
from litert_lm.loading import vocabulary
from litert_lm.text import tokenizer
from litert_lm.text.metadata import TextMetadata


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False
    wants_start: bool = False  # where the file does not say


def _words(word: str, digits: str, symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> tuple[str]:
    return (rf"{word}|\p{{N}}{digits}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+",)


_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_PATH_SYMBOLS = r"[^\s\p{L}\p{N}]+[\r\n/]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The file gives only a name for how its tokenizer splits text.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting(_words(_WORD, "{1,3}"), True, True),
        "smaug-bpe dbrx": _Splitting(_words(_WORD, "{1,3}")),
        "qwen2 deepseek-r1-qwen": _Splitting(_words(_WORD, "")),
        "qwen35": _Splitting(_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", "", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
        "tekken": _Splitting(_words("|".join(_CASED_WORDS), "", _PATH_SYMBOLS), True, True),
        "gpt-4o": _Splitting(
            _words("|".join(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), "{1,3}", _PATH_SYMBOLS)
        ),
    }.items()
    for name in names.split()
}
# A file has room for few stop tokens, so llama.cpp also stops at these, and files rely on that.
_ENDS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>",
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
}  # fmt: skip
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], path: Path) -> None:
        self._metadata = metadata
        self._kind = self._get("model")
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise UnsupportedModelError(f"{path} has a tokenizer of kind {self._kind!r}; use the original checkpoint.")
        if self._kind == "gpt2" and self._get("pre") not in _SPLITTINGS:
            raise UnsupportedModelError(
                f"{path} splits text in the way named {self._get('pre')!r}, which is not one of "
                f"{', '.join(_SPLITTINGS)}; use a newer conversion or the original checkpoint."
            )
        self._tokens: list[bytes] = metadata["tokenizer.ggml.tokens"]
        self._types = self._get("token_type", np.full(len(self._tokens), TokenType.NORMAL))
        whole = np.flatnonzero(np.isin(self._types, (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)))
        self._whole = {token: self._text(token) for token in whole.tolist()}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _text(self, token: int) -> str:
        return self._tokens[token].decode(errors="replace")

    def _id(self, name: str) -> int | None:
        token = self._get(f"{name}_token_id", {"bos": 1, "eos": 2}.get(name) if self._kind == "llama" else None)
        return token if token in range(len(self._tokens)) else None

    def conventions(self, family: str) -> TextMetadata:
        wants_start = self._get("add_bos_token", self._kind != "gpt2" or _SPLITTINGS[self._get("pre")].wants_start)
        start = self._id("bos") if wants_start else None
        stops = [self._id(name) for name in ("eos", "eot", "eom")]
        stops += [token for token, text in self._whole.items() if text in _ENDS]
        template = self._metadata.get("tokenizer.chat_template")
        return TextMetadata(
            start_token=None if start is None else (start,),
            stop_tokens=tuple((token,) for token in dict.fromkeys(stops) if token is not None),
            chat_template=str(template) if template else None,
            special_tokens={name: self._text(at) for key, name in _NAMED.items() if (at := self._id(key)) is not None},
            family=family,
            suppressed_tokens=tuple(map(int, self._get("suppress_tokens", ()))),
        )

    def load(self) -> tokenizer.Tokenizer:
        spaced = self._get("add_space_prefix", self._kind == "llama")
        special = {token for token in self._whole if self._types[token] != TokenType.USER_DEFINED}
        if self._kind == "llama" and not spaced:
            return tokenizer.from_sentencepiece(self._sentencepiece(), {self._whole[token]: token for token in special})
        # The file does not record that Phi-3's turn markers swallow the white space after them.
        strips = self._kind == "llama" and self._metadata["general.architecture"] == "phi3"
        added = {
            token: {"content": text, "special": token in special, "rstrip": strips and text not in _KEEP_SPACE}
            for token, text in self._whole.items()
        }
        tokens = [token.decode(errors="replace") for token in self._tokens]
        merges: list[Any] = [merge.decode(errors="replace") for merge in self._get("merges", ())]
        if self._kind == "gpt2":
            splitting = _SPLITTINGS[self._get("pre")]
            return vocabulary.byte_level_bpe(
                tokens, merges, added, splitting.patterns, whole_words=splitting.whole_words
            )
        if self._kind == "llama":
            scores, normal = self._get("scores").tolist(), np.flatnonzero(self._types == TokenType.NORMAL)
            merges = vocabulary.merges_by_score({tokens[token]: scores[token] for token in normal})
        return vocabulary.piece_bpe(tokens, merges, added, "regardless" if spaced else "never")

    def _sentencepiece(self) -> bytes:
        """The tokenizer.model that the vocabulary came from. For Gemma's, it loads many times faster than merges do."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model = ModelProto()
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.trainer_spec.byte_fallback = TokenType.BYTE in self._types
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        types = self._types.tolist()  # GGUF took SentencePiece's numbers for them
        if TokenType.UNKNOWN not in types:  # it must have one, and the converter marks Gemma's as a control token
            types[self._id("unknown") or 0] = TokenType.UNKNOWN
        add = model.pieces.add
        for piece, score, kind in zip(self._tokens, self._get("scores").tolist(), types, strict=True):
            # The converter writes the spaces of a user-defined piece as they are.
            add(piece=piece.replace(b" ", "▁".encode()), score=score, type=kind)
        return bytes(model.SerializeToString())
