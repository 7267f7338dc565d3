"""A request's tokens as text. Sessions, conversations and `Engine.generate` all read through this."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from litert_lm.runtime.request import Request
from litert_lm.runtime.scheduler import Scheduler
from litert_lm.settings import FinishReason
from litert_lm.text.stops import Holdback
from litert_lm.text.tokenizer import Detokenizer

if TYPE_CHECKING:
    from litert_lm.runtime.context import Context

NO_TOKEN = -1


class TextStream:
    """One reply. Iterating gives its text in deltas; nothing runs until then, and dropping it cancels it."""

    def __init__(self, context: "Context", request: Request, history: list[int], stop_strings: Sequence[str]) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self._context = context
        self._history = history  # gets the tokens that are read, and no others
        self._detokenizer = Detokenizer(context.runtime.tokenizer)
        for token in request.tokens[max(request.start - 3, 0) : request.start]:
            if token >= 0:
                self._detokenizer.push(token)  # the last reply may have ended inside a character
        self._holdback = Holdback(stop_strings) if stop_strings else None
        self._deltas: list[str] = []
        self._timer = context.decode_timer(request)

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    @property
    def tokens(self) -> list[int]:
        """Those read so far, a stop token included."""
        return self.request.tokens[self.request.start : self.request.read]

    @property
    def log_probabilities(self) -> list[float]:
        return self.request.log_probabilities[: self.request.read - self.request.start]

    @property
    def logits(self) -> np.ndarray:
        return np.array((self.request.logits or [])[: self.request.read - self.request.start], np.float32)

    def __iter__(self) -> Iterator[str]:
        return (delta for _, delta in self.pieces() if delta)

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Each token with the text that it completes. Text held back at a cancel comes with `NO_TOKEN`."""
        advance, requests = self._context.runtime.scheduler.advance, (self.request,)
        try:
            self.begin()
            while self.finish_reason is None:
                advance(requests)
                if piece := self.take():
                    yield piece
        finally:
            self.close()

    def begin(self) -> None:
        if self._timer:
            self._timer.begin()

    def take(self) -> tuple[int, str] | None:
        """The next piece, if it is ready."""
        request = self.request
        reason, error = request.finish_reason, request.error  # before the length, as another thread may be adding
        if request.cancelled or request.read == len(request.tokens):
            if not request.cancelled and reason is None and error is None:
                return None
            self._context.check_open()
            if error and not request.cancelled:
                raise error
            held = self._finish(FinishReason.CANCELLED if request.cancelled or reason is None else reason)
            self._deltas.append(held)
            return (NO_TOKEN, held) if held else None
        token = request.tokens[request.read]
        request.read += 1
        self._history.append(token)
        if self._timer:
            self._timer.count_token()
        if token in request.stop_tokens:
            delta = self._finish(FinishReason.STOP)
        else:
            delta = self._detokenizer.push(token)
            if self._holdback:
                delta = self._holdback.push(delta)
            if self._holdback and self._holdback.found:
                self._finish(FinishReason.STOP)
            elif request.read == request.end:
                delta += self._finish(request.end_reason)
        self._deltas.append(delta)
        return token, delta

    def stop(self) -> None:
        """For a reader that finds stop strings by itself."""
        self._finish(FinishReason.STOP)

    def close(self) -> None:
        if self.finish_reason is None:
            self._finish(FinishReason.CANCELLED)

    def __del__(self) -> None:
        self.request.cancelled = True

    def _finish(self, reason: FinishReason) -> str:
        """Returns the text that was held back."""
        self.finish_reason = reason
        self.request.cancelled = True
        timer, self._timer = self._timer, None
        if timer:
            timer.end()
        return self._holdback.flush() if self._holdback else ""


def interleave(
    scheduler: Scheduler, streams: Iterable[TextStream], width: int
) -> Iterator[list[tuple[TextStream, str]]]:
    """Reads up to `width` streams as a batch. Each round gives one delta, perhaps empty, of each that has a token."""
    upcoming = iter(streams)
    active: list[TextStream] = []
    try:
        while True:
            active = [stream for stream in active if stream.finish_reason is None]
            while len(active) < width and (stream := next(upcoming, None)):
                active.append(stream)
                stream.begin()
            if not active:
                return
            scheduler.advance([stream.request for stream in active])
            pieces = ((stream, stream.take()) for stream in active)
            yield [(stream, piece[1] if piece else "") for stream, piece in pieces if piece or stream.finish_reason]
    finally:
        for stream in active:
            stream.close()
