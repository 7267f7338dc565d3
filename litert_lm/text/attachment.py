"""An image or a sound as part of a prompt's text. A tag in the text stands for each run of its embeddings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from litert_lm.text.literal import encode_marked
from litert_lm.text.tokenizer import Tokenizer

_TAG = re.compile("(\udbfd-[0-9]+\udbfd)")  # lone surrogates, which valid text never holds


@dataclass(frozen=True, eq=False)
class Attachment:
    kind: str  # "image" or "audio"
    marker: str  # what a chat template writes for it
    text: str  # what takes the marker's place
    rows: Mapping[str, Sequence[int]]  # by tag


def tag_of(first_id: int) -> str:
    return f"\udbfd{first_id}\udbfd"


def untagged(text: str) -> str:
    return _TAG.sub("", text)


def encode_tagged(
    tokenizer: Tokenizer, text: str, rows: Mapping[str, Sequence[int]], *, continuation: bool
) -> list[int]:
    first, *rest = _TAG.split(text)
    ids = encode_marked(tokenizer, first, continuation=continuation)
    for tag, after in zip(rest[::2], rest[1::2], strict=True):
        ids += [*rows[tag], *encode_marked(tokenizer, after, continuation=True)]
    return ids
