"""Tokenizers for files that give only a vocabulary, spelt as the tokenizer.json that they lack."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from litert_lm.text import tokenizer
from litert_lm.text.tokenizer import Tokenizer

# An id -> its entry in a tokenizer.json's added_tokens: "content", and flags such as "special" and "rstrip".
AddedTokens: TypeAlias = Mapping[int, Mapping[str, Any]]

_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_MAX_PIECE_LENGTH = 256


def byte_level_bpe(
    tokens: Sequence[str], merges: Sequence[str], added: AddedTokens, patterns: Sequence[str], *, whole_words: bool
) -> Tokenizer:
    """Text is split by each pattern in turn. With `whole_words`, a word that is a token needs no merges."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    steps = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]}, "decoder": byte_level}
    return _bpe(tokens, added, steps, merges=merges, ignore_merges=whole_words)


def piece_bpe(tokens: Sequence[str], merges: Sequence[Any], added: AddedTokens, space_before: str) -> Tokenizer:
    """SentencePiece's kind. `space_before` says which runs of text between added tokens get a space put before them.

    It is "never"; or "first" or "always", if they have none; or "regardless".
    """
    if space_before in ("first", "always"):
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": space_before, "split": False}
        steps: dict[str, Any] = {"pre_tokenizer": metaspace}
    else:
        prepend = [{"type": "Prepend", "prepend": "▁"}] if space_before == "regardless" else []
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = {"normalizer": {"type": "Sequence", "normalizers": [*prepend, replace]}}
    return _bpe(tokens, added, steps | {"decoder": {"type": "ByteFallback"}}, merges=merges, byte_fallback=True)


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, min(len(piece), _MAX_PIECE_LENGTH))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _bpe(tokens: Sequence[str], added: AddedTokens, steps: Mapping[str, Any], **model: Any) -> Tokenizer:
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    vocabulary |= {entry["content"]: token for token, entry in added.items()}
    document = {
        "version": "1.0",
        "added_tokens": [{**_FLAGS, **entry, "id": token} for token, entry in sorted(added.items())],
        "model": {"type": "BPE", "vocab": vocabulary, **model},
        **steps,
    }
    return tokenizer.from_json(json.dumps(document, ensure_ascii=False))
