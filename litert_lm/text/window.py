"""Renders a long conversation at the cost of a short one.

A template must be given whole conversations, and some take time quadratic in their length. So old turns are left out
and their text is put back afterwards, but only once a render has shown that leaving them out changes nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from litert_lm.errors import TemplateError
from litert_lm.text.dialect import Entry
from litert_lm.text.prefixes import common_prefix

_MOST_ENTRIES = 12  # after the gap, before it is widened
_KEPT_TURNS = 3  # templates treat the first turn and the last few specially


@dataclass(frozen=True)
class Window:
    gap: range = range(0)  # of the entries that are left out
    before: str = ""  # the text before theirs
    omitted: str = ""  # their text
    can_widen: bool = True

    def render(self, render: Callable[[Sequence[Entry]], str], entries: Sequence[Entry]) -> tuple[str, "Window"]:
        """Equal to `render(entries)`, with the window for the next turn."""
        text = render([*entries[: self.gap.start], *entries[self.gap.stop :]])
        if not text.startswith(self.before):
            return Window().render(render, entries)
        text = self.before + self.omitted + text[len(self.before) :]
        if self.can_widen and len(entries) - self.gap.stop > _MOST_ENTRIES:
            turns = [index for index, entry in enumerate(entries) if entry["role"] == "user"]
            if len(turns) > _KEPT_TURNS + 1 and turns[-_KEPT_TURNS] > self.gap.stop:
                return text, _without(range(turns[1], turns[-_KEPT_TURNS]), render, entries, text)
        return text, self


def _without(gap: range, render: Callable[[Sequence[Entry]], str], entries: Sequence[Entry], text: str) -> Window:
    try:
        shorter = render([*entries[: gap.start], *entries[gap.stop :]])
    except TemplateError:
        return Window(can_widen=False)
    start = common_prefix(shorter, text)
    stop = start + len(text) - len(shorter)
    if stop <= start or text[stop:] != shorter[start:]:
        return Window(can_widen=False)
    return Window(gap, text[:start], text[start:stop])
