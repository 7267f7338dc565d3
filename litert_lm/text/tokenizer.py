"""Tokenizers. Loading builds no table in Python: a token's bytes are looked up when it is first seen."""

import abc
import codecs
import functools
import re
from collections.abc import Iterable, Mapping, Sequence

import tokenizers  # takes 2 ms here, and 100 on a thread that must wait for the interpreter's lock at each file

from litert_lm.errors import InvalidArgumentError, ModelFormatError

MOST_CHARACTERS_IN_A_TOKEN = 256  # in practice: it lets a text that is far too long be refused unread
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Files do not always flag their control tokens. This tells <start_of_turn> and <|user|> from Gemma's <table>.
_CONTROL_SHAPE = re.compile(r"(?=.*[_|｜])(?=.*[A-Za-z\"])[<\[].+[>\]]|</?think>|<escape>")


class Tokenizer(abc.ABC):
    vocabulary_size: int
    markers: Mapping[str, int]  # tokens that are matched whole before the rest is split, such as <think>
    control_tokens: Mapping[str, int]  # the markers that are never ordinary text

    def __init__(self, vocabulary_size: int, markers: Mapping[str, int], special: Iterable[str]) -> None:
        self.vocabulary_size = vocabulary_size
        self.markers = markers
        self.control_tokens = {text: markers[text] for text in (*special, *filter(_CONTROL_SHAPE.fullmatch, markers))}
        self._whole_texts: dict[int, str] = {}  # of the tokens seen so far that are whole characters

    def encode(self, text: str, *, continuation: bool = False) -> list[int]:
        """Recognises the text of special tokens, and adds no start token.

        Some tokenizers put a space before a text. They do not before a `continuation`.
        """
        _check_unicode(text)
        return self._continue(text) if continuation else self._encode(text)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """Keeps special tokens."""
        self.check_ids(ids := list(ids))
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def check_ids(self, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocabulary_size:
                raise InvalidArgumentError(f"Token id {token} is outside the vocabulary of {self.vocabulary_size}.")

    @abc.abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """Empty past the vocabulary, because models pad their output layer."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @functools.cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self.token_bytes, self._encode("a"))) == b" a"

    def _continue(self, text: str) -> list[int]:
        if self._adds_space:
            # Let a character that merges with nothing take the space.
            anchor, ids = self._encode("\N{SNOWMAN}"), self._encode("\N{SNOWMAN}" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self._encode(text)


class Detokenizer:
    """Turns generated tokens into text one at a time, giving a character only when its last byte arrives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._whole_texts = tokenizer._whole_texts
        self._held = b""

    @property
    def is_whole(self) -> bool:
        """Whether the tokens so far end between two characters."""
        return not self._held

    def push(self, token: int) -> str:
        if not self._held and (text := self._whole_texts.get(token)) is not None:
            return text
        data = self._held + self._tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        if not self._held and used == len(data):
            self._whole_texts[token] = text
        self._held = data[used:]
        return text


def from_json(text: str, name: str = "The tokenizer.json") -> Tokenizer:
    """From the contents of a tokenizer.json."""
    return _JsonTokenizer(text, name)


def from_sentencepiece(proto: bytes, special_tokens: Mapping[str, int] | None = None) -> Tokenizer:
    """From the contents of a tokenizer.model, and the special tokens that a tokenizer_config.json adds, with ids."""
    return _SentencePieceTokenizer(proto, special_tokens or {})


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as one group."""
    return re.compile("({})".format("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"))


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"The text is not valid Unicode: {error}") from None


def _piece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


@functools.cache
def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes each unprintable byte as a code point from 256 up."""
    unprintable = [*range(33), *range(127, 161), 173]
    return {256 + index: byte for index, byte in enumerate(unprintable)}


class _JsonTokenizer(Tokenizer):
    def __init__(self, text: str, name: str) -> None:
        try:
            source = tokenizers.Tokenizer.from_str(text)
            if hasattr(source, "compile"):  # tokenizers 1.0 and later
                source.truncation = source.padding = None
                self._inner = source.compile()
                added = self._inner.added_tokens
            else:
                source.no_truncation()  # type: ignore[attr-defined]
                source.no_padding()  # type: ignore[attr-defined]
                self._inner = source  # type: ignore[assignment]
                added = self._inner.get_added_tokens_decoder()
        except Exception as error:  # older releases raise the base class
            raise ModelFormatError(f"{name} is damaged ({error}). Download the model again.") from None
        self._decoder = source.decoder.__getstate__().decode() if source.decoder else ""
        self._added = {token: entry.content for token, entry in added.items()}
        super().__init__(
            # Counting the added tokens too would copy the vocabulary.
            max(self._inner.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1),
            {content: token for token, content in self._added.items()},
            [entry.content for entry in added.values() if entry.special],
        )

    def _encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """On every core."""
        for text in texts:
            _check_unicode(text)
        return [each.ids for each in self._inner.encode_batch(list(texts), add_special_tokens=False)]

    def token_bytes(self, token: int) -> bytes:
        piece = self._added.get(token) or self._inner.id_to_token(token) or ""
        if '"ByteLevel"' in self._decoder:
            if token in self._added:
                return piece.encode()
            return piece.translate(_byte_level_alphabet()).encode("latin-1", "replace")
        if '"WordPiece"' in self._decoder:
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        return piece.encode() if self.control_tokens.get(piece) == token else _piece_bytes(piece)


class _SentencePieceTokenizer(Tokenizer):
    def __init__(self, proto: bytes, special_tokens: Mapping[str, int]) -> None:
        import sentencepiece

        self._inner = inner = sentencepiece.SentencePieceProcessor()
        try:
            inner.load_from_serialized_proto(proto)
        except (RuntimeError, OSError, ValueError) as error:
            raise ModelFormatError(f"The SentencePiece model is damaged ({error}). Download it again.") from None
        self._piece_count = inner.get_piece_size()
        # Searching the file for bracketed pieces is many times quicker than asking about every piece.
        bracketed = re.findall(rb"<[^\0- <>]+>", proto) + re.findall(rb"\[[^\0- \[\]]+\]", proto)
        found = {inner.piece_to_id(piece.decode(errors="replace")) for piece in bracketed}
        found |= {inner.bos_id(), inner.eos_id(), inner.pad_id(), inner.unk_id()}
        markers = {inner.id_to_piece(token): token for token in found if token >= 0 and not inner.is_byte(token)}
        special = {text: token for text, token in markers.items() if inner.is_control(token) or inner.is_unknown(token)}
        special.update(special_tokens)
        self._special_texts = {token: text for text, token in special.items()}
        self._split = any_of(special).split  # SentencePiece itself matches only its user-defined pieces
        super().__init__(max(self._piece_count, max(special.values(), default=0) + 1), markers | special, special)

    def _encode(self, text: str) -> list[int]:
        first, *rest = self._split(text)
        ids: list[int] = self._inner.encode(first)
        for marker, after in zip(rest[::2], rest[1::2], strict=True):
            ids += [self.markers[marker], *self._continue(after)]
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token in self._special_texts:
            return self._special_texts[token].encode()
        return _piece_bytes(self._inner.id_to_piece(token)) if token < self._piece_count else b""
