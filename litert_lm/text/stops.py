"""Where a reply ends."""

from collections.abc import Iterable
from dataclasses import dataclass

from litert_lm.errors import InvalidArgumentError
from litert_lm.text.metadata import TextMetadata, TokenSpec
from litert_lm.text.tokenizer import Tokenizer, any_of


def stop_strings(given: Iterable[str] | str) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(string, str) and string for string in strings):
        raise InvalidArgumentError(f"Stop strings must be non-empty strings, not {strings!r}.")
    return strings


class Holdback:
    """Finds the first of some strings in text that arrives in pieces, holding back what may be the start of one."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = stop_strings(strings)
        self._search = any_of(self._strings).search
        self._first_characters = frozenset(string[0] for string in self._strings)
        self._longest = max(map(len, self._strings), default=0)
        self._held = ""
        self.found: str | None = None
        self.rest = ""  # the text after `found`

    def push(self, text: str) -> str:
        """Returns the text that is now known to lie before any of the strings. Do not push once one is `found`."""
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        if match := self._search(text):
            self.found, self.rest = match[0], text[match.end() :]
            return text[: match.start()]
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_characters and any(s.startswith(text[start:]) for s in self._strings):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        """Releases a false start at the end of the text."""
        held, self._held = self._held, ""
        return held

    def release(self) -> str:
        """All that was pushed and not returned, for a caller that has lost interest in the strings."""
        return (self.found or "") + self.rest + self.flush()


@dataclass(frozen=True)
class Stops:
    tokens: frozenset[int] = frozenset()  # each ends a reply, and gives no text
    strings: tuple[str, ...] = ()  # for a Holdback


def spec_ids(spec: TokenSpec, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(spec, continuation=True) if isinstance(spec, str) else list(spec)


def start_ids(metadata: TextMetadata, tokenizer: Tokenizer) -> list[int]:
    return spec_ids(metadata.start_token or (), tokenizer)


def resolve_stops(specs: Iterable[TokenSpec], tokenizer: Tokenizer, *, whole: bool = False) -> Stops:
    """Google's converter writes stops such as ".<|im_end|>\\n". Only the control token counts, so the "." is kept.

    A caller's own sequences count only when they are `whole`.
    """
    control = set() if whole else set(tokenizer.control_tokens.values())
    tokens: set[int] = set()
    strings: list[str] = []
    for spec in specs:
        ids = [token for token in spec_ids(spec, tokenizer) if 0 <= token < 2**31]  # some files say "none" with -1
        if ending := ids if len(ids) == 1 else [token for token in ids if token in control]:
            tokens.add(ending[0])
        elif text := b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace"):
            strings.append(text)
    return Stops(frozenset(tokens), tuple(strings))
