"""The text of a conversation beside its tokens, so that a new turn tokenises only what is new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from litert_lm.text.attachment import encode_tagged
from litert_lm.text.prefixes import common_prefix, starting_with
from litert_lm.text.tokenizer import Detokenizer, Tokenizer


class _Stretch(NamedTuple):
    """Where a prompt's new part, or a reply, begins."""

    offset: int
    position: int
    generated: bool


@dataclass(frozen=True)
class Transcript:
    """Immutable, so clones share it. A reply keeps the ids that the model chose, which may not be the tokenizer's."""

    tokenizer: Tokenizer
    start_ids: list[int]
    text: str = ""
    ids: list[int] = field(default_factory=list)
    stretches: tuple[_Stretch, ...] = ()

    def with_reply(self, ids: Sequence[int]) -> Self:
        return self._extended("".join(map(Detokenizer(self.tokenizer).push, ids)), ids, generated=True)

    def with_prompt(self, text: str, rows: Mapping[str, Sequence[int]] | None = None) -> Self:
        """`text` is the whole rendered conversation. It need not extend the last: templates may rewrite history.

        `rows` has the positions that each attachment's tag stands for.
        """
        kept = self._cut(common_prefix(self.text, text))
        ids = encode_tagged(self.tokenizer, text[len(kept.text) :], rows or {}, continuation=bool(kept.ids))
        ids = ids if kept.ids else starting_with(self.start_ids, ids)
        return kept._extended(text[len(kept.text) :], ids, generated=False)

    def _extended(self, text: str, ids: Sequence[int], generated: bool) -> Self:
        stretches = (*self.stretches, _Stretch(len(self.text), len(self.ids), generated))
        return type(self)(self.tokenizer, self.start_ids, self.text + text, [*self.ids, *ids], stretches)

    def _cut(self, shared: int) -> Self:
        """The longest start within `shared` characters whose tokens stay valid whatever text follows."""
        end = _Stretch(len(self.text), len(self.ids), False)
        for index in reversed(range(len(self.stretches))):
            start = self.stretches[index]
            find = self._after_token if start.generated else self._before_control_token
            if start.offset < shared and (cut := find(start, end, shared)):
                text, ids = self.text[: cut[0]], self.ids[: cut[1]]
                return type(self)(self.tokenizer, self.start_ids, text, ids, self.stretches[: index + 1])
            end = start
        return type(self)(self.tokenizer, self.start_ids)

    def _after_token(self, start: _Stretch, end: _Stretch, shared: int) -> tuple[int, int] | None:
        detokenizer, offset, cut = Detokenizer(self.tokenizer), start.offset, None
        for position in range(start.position, end.position):
            offset += len(text := detokenizer.push(self.ids[position]))
            if offset > shared:
                break
            # A control token is tokenised again with what follows, because some swallow the spaces after them.
            if self.tokenizer.control_tokens.get(text) == self.ids[position]:
                cut = offset - len(text), position
            elif detokenizer.is_whole:
                cut = offset, position + 1
        return cut

    def _before_control_token(self, start: _Stretch, end: _Stretch, shared: int) -> tuple[int, int] | None:
        """Elsewhere in a prompt, the text that follows could change how the text before it is split."""
        limit = end.offset
        for position in reversed(range(start.position, end.position)):
            if (token := self.ids[position]) < 0:
                continue
            marker = self.tokenizer.token_bytes(token).decode(errors="replace")
            if self.tokenizer.control_tokens.get(marker) == token:
                if (limit := self.text.rfind(marker, start.offset, limit)) < 0:
                    break
                if limit + len(marker) <= shared:
                    return limit, position
        return None
