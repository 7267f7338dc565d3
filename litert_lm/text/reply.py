"""Splits a reply, as it arrives, into its answer, its channels and its tool calls."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from litert_lm.messages import Message, ToolCall
from litert_lm.text.metadata import Channel
from litert_lm.text.stops import Holdback
from litert_lm.text.tools.syntax import Function, ToolSyntax, to_json

Delta: TypeAlias = tuple[str | None, str]  # a channel's name, or None for the answer, and text that is not empty


def open_channel(prompt: str, channels: Sequence[Channel]) -> Channel | None:
    """Some templates end the prompt with a channel's start."""
    return next((channel for channel in channels if prompt[-200:].rstrip().endswith(channel.start.rstrip())), None)


class ReplyReader:
    def __init__(
        self,
        channels: Sequence[Channel],
        syntax: ToolSyntax,
        functions: Mapping[str, Function],
        *,
        inside: Channel | None = None,
        answer_is_data: bool = False,
        stop_strings: Sequence[str] = (),
    ) -> None:
        """Calls are read only if there are `functions`. Once an answer that is data begins, markers are just text.

        `stop_strings` count in the answer alone.
        """
        self._syntax, self._functions, self._answer_is_data = syntax, functions, answer_is_data
        self._openings: dict[str, Channel | None] = {channel.start: channel for channel in channels}
        if functions and syntax.opening:
            self._openings[syntax.opening] = None
        self._channel = inside
        self._call: list[str] | None = None  # the text of the call being read
        self._may_be_bare_call = bool(functions) and not syntax.opening
        self._after_marker = False  # blank lines between a closing marker and the answer are layout
        self._holdback = Holdback([inside.end] if inside else self._openings)
        self._stops = Holdback(stop_strings)
        self._deltas: list[Delta] = []
        self.calls: list[ToolCall] = []

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None

    def push(self, text: str) -> list[Delta]:
        count = len(self._deltas)
        self._take(self._holdback.push(text))
        while (marker := self._holdback.found) is not None and not self.stopped:
            rest = self._holdback.rest
            self._release_false_stop()
            self._holdback = Holdback(self._cross(marker))
            self._take(self._holdback.push(rest))
        return self._deltas[count:]

    def finish(self, *, complete: bool, unread: bool = False) -> list[Delta]:
        """Releases what was held back. If the model ended the reply itself, a call needs no closing marker.

        With `unread` the reader has gone, so what may have been the start of a stop string is dropped.
        """
        count = len(self._deltas)
        self._take(self._holdback.flush())
        if self._call is not None:
            self._end_call("", complete)
        if not unread:
            self._release_false_stop()
        return self._deltas[count:]

    def message(self) -> Message:
        texts: dict[str | None, list[str]] = {}
        for name, text in self._deltas:
            texts.setdefault(name, []).append(text)
        answer = "".join(texts.pop(None, ()))
        channels = {name: "".join(parts) for name, parts in texts.items() if name}
        return Message.model(answer if answer or not self.calls else None, self.calls, channels)

    def _take(self, text: str) -> None:
        if self.stopped:
            return
        if self._call is not None:
            self._call.append(text)
        elif self._channel:
            if text:
                self._deltas.append((self._channel.name, text))
        elif text := text.lstrip("\n") if self._after_marker else text:
            self._after_marker = False
            if self._may_be_bare_call and text.strip():
                self._may_be_bare_call = False
                if text.lstrip().startswith(("{", *self._syntax.other_markers)):
                    self._call, self._holdback = [text, self._holdback.release()], Holdback(())
                    return
            if self._answer_is_data and self._openings:
                text, self._openings, self._holdback = text + self._holdback.release(), {}, Holdback(())
            self._answer(text)

    def _answer(self, text: str) -> None:
        if not self.stopped and (text := self._stops.push(text)):
            self._deltas.append((None, text))

    def _release_false_stop(self) -> None:
        if text := self._stops.flush():
            self._deltas.append((None, text))

    def _cross(self, marker: str) -> Sequence[str]:
        """Changes state, and returns the markers to look for next."""
        if self._call is not None:
            self._end_call(marker, True)
        elif self._channel:
            self._channel, self._after_marker = None, True
        elif channel := self._openings[marker]:
            self._channel = channel
            return [channel.end]
        else:
            self._call = []
            return [self._syntax.closing]
        return list(self._openings)

    def _end_call(self, closing: str, complete: bool) -> None:
        body, self._call = "".join(self._call or ()), None
        try:
            calls = self._syntax.parse(body.removesuffix(self._syntax.closing.strip()), self._functions)
            to_json([call.to_json() for call in calls]).encode()  # escapes can spell text that is not Unicode
        except (ValueError, RecursionError):
            calls = []
        if calls and complete:
            self.calls += calls
            self._after_marker = True
        else:
            self._answer(self._syntax.opening + body + closing)
