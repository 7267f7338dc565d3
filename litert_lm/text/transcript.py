"""The text of a conversation beside its tokens, so that a new turn tokenises only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from litert_lm.text.literal import encode_marked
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

    def with_prompt(self, text: str) -> Self:
        """`text` is the whole rendered conversation. It need not extend the last: templates may rewrite history."""
        kept = self._cut(shared_length(self.text, text))
        ids = encode_marked(self.tokenizer, text[len(kept.text) :], continuation=bool(kept.ids))
        if not kept.ids and ids[: len(self.start_ids)] != self.start_ids:
            ids = self.start_ids + ids
        return kept._extended(text[len(kept.text) :], ids, generated=False)

    def _extended(self, text: str, ids: Sequence[int], generated: bool) -> Self:
        stretches = (*self.stretches, _Stretch(len(self.text), len(self.ids), generated))
        return type(self)(self.tokenizer, self.start_ids, self.text + text, [*self.ids, *ids], stretches)

    def _cut(self, shared: int) -> Self:
        """Ends after the last generated token within `shared` characters. A prompt's end could merge with new text."""
        end = len(self.ids)
        for index in reversed(range(len(self.stretches))):
            start = self.stretches[index]
            if start.generated and start.offset < shared:
                detokenizer = Detokenizer(self.tokenizer)
                length, cut = start.offset, None
                for position in range(start.position, end):
                    length += len(detokenizer.push(self.ids[position]))
                    if length > shared:
                        break
                    if detokenizer.is_whole:
                        cut = length, position + 1
                if cut:
                    text, ids = self.text[: cut[0]], self.ids[: cut[1]]
                    return type(self)(self.tokenizer, self.start_ids, text, ids, self.stretches[: index + 1])
            end = start.position
        return type(self)(self.tokenizer, self.start_ids)


def shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    low, high = 0, len(first)  # the texts agree up to low, and differ before high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle)
    return low
