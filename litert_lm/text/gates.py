"""Constraints that leave the model free until a marker appears, so that decoding runs ahead until then."""

from collections.abc import Collection

import numpy as np

from litert_lm.text.constraint import Constraint, mask_of
from litert_lm.text.metadata import Channel
from litert_lm.text.tokenizer import Detokenizer, Tokenizer


class AfterMarker:
    """Hands over to `inner` once the text ends with `marker`."""

    def __init__(self, tokenizer: Tokenizer, marker: str, inner: Constraint) -> None:
        self._detokenizer, self._marker, self._inner = Detokenizer(tokenizer), marker, inner
        self._tail = ""

    def mask(self) -> np.ndarray | None:
        return self._inner.mask() if self._tail == self._marker else None

    def consume(self, token: int) -> None:
        if self._tail == self._marker:
            self._inner.consume(token)
        else:
            self._tail = (self._tail + self._detokenizer.push(token))[-len(self._marker) :]


class Thinking:
    """Closes the channel when `budget` tokens are spent in it, and applies `answer` only outside it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        stop_tokens: Collection[int],
        channel: Channel,
        *,
        is_open: bool,
        budget: int | None,
        answer: Constraint | None,
    ) -> None:
        self._detokenizer, self._width, self._channel, self._answer = Detokenizer(tokenizer), width, channel, answer
        self._start = tokenizer.encode(channel.start, continuation=True)
        self._end = tokenizer.encode(channel.end, continuation=True)
        self._is_open, self._left = is_open, float("inf") if budget is None else budget
        self._is_strict = answer is not None and answer.mask() is not None
        # A reply that must have a certain form may not end while it is still thinking.
        self._thinking_mask = ~mask_of(stop_tokens, width) if self._is_strict else None
        # It may begin with thinking, if the channel's first token could not be the answer's.
        may_think = budget != 0 and not is_open and self._start[0] in tokenizer.control_tokens.values()
        self._offers_start = self._is_strict and may_think
        self._forced: list[int] = []
        self._tail = ""

    def mask(self) -> np.ndarray | None:
        if self._is_open and self._left <= 0 and not self._forced and self._detokenizer.is_whole:
            self._forced = list(self._end)
        if self._forced:
            return mask_of(self._forced[:1], self._width)
        if self._is_open:
            return self._thinking_mask
        mask = self._answer.mask() if self._answer else None
        return mask | mask_of(self._start[:1], self._width) if self._offers_start and mask is not None else mask

    def consume(self, token: int) -> None:
        text = self._tail + self._detokenizer.push(token)
        offered, self._offers_start = self._offers_start, False
        if self._forced:
            del self._forced[0]
        elif self._is_open:
            self._left -= 1
        elif offered and token == self._start[0]:
            self._forced = self._start[1:]
        elif self._answer:
            self._answer.consume(token)
            if self._is_strict:
                return
        marker = self._channel.end if self._is_open else self._channel.start
        if marker in text:
            self._is_open, text = not self._is_open, ""
        self._tail = text[-len(marker) :]
