"""Keeps text that looks like a control token from becoming one.

A template joins its own text and the user's into one string. So before it runs, each control token in the user's text
is broken by a mark, and the tokenizer never reads across a mark. Text without a control token is left as it is.
"""

from collections.abc import Iterable
from typing import Any

from litert_lm.text.tokenizer import Tokenizer, any_of

_MARK = "\udbfe"  # a lone surrogate, which valid text never holds


class Guard:
    def __init__(self, tokenizer: Tokenizer, tokens: Iterable[str]) -> None:
        texts = [text for text in tokens if len(text) > 1]
        self._tokenizer = tokenizer
        self._ids = frozenset(tokenizer.markers[text] for text in texts)
        self._pattern = any_of(texts)

    def __call__(self, value: Any) -> Any:
        """Marks each string in a JSON value."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        ids = self._tokenizer.encode(value)  # which also refuses text that holds a mark
        text = self._pattern.sub(lambda match: match[0][0] + _MARK + match[0][1:], value)
        if text != value:
            ids = encode_marked(self._tokenizer, text)
        # A normaliser can still make a control token out of look-alike characters.
        unknown = self._tokenizer.markers.get("<unk>")
        return text if self._ids.isdisjoint(set(ids) - {unknown}) else _MARK.join(value)


def encode_marked(tokenizer: Tokenizer, text: str, *, continuation: bool = False) -> list[int]:
    first, *rest = text.split(_MARK)
    ids = tokenizer.encode(first, continuation=continuation)
    for piece in rest:
        ids += tokenizer.encode(piece, continuation=True)
    return ids


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")
