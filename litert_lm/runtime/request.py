"""One piece of work for the scheduler: a token list to prefill, extend or score."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from litert_lm.backends.executor import NONE_ALLOWED, Picked
from litert_lm.errors import InvalidArgumentError, NumericalError
from litert_lm.graph import Graph
from litert_lm.runtime.picking import Picker
from litert_lm.settings import FinishReason
from litert_lm.text.constraint import Constraint

if TYPE_CHECKING:
    from litert_lm.runtime.speculation import Speculator

_UNREAD_LIMIT = 32


class Owner:
    """Stands for a session in the slots, which must not keep the session itself alive."""

    live = True


class Embedded(int):
    """A position that is given as an embedding. Its id is negative and unique, so prefixes compare as usual."""

    _ids = itertools.count(-16, -1)
    row: np.ndarray
    ahead: int  # how many of the next positions it attends to as well, which must be in its step
    opens_image = False

    @classmethod
    def of(cls, row: np.ndarray, ahead: int = 0) -> Self:
        token = cls(next(cls._ids))
        token.row, token.ahead = row, ahead
        return token


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    end: int  # finishes at this length; the prompt's own length asks for prefill alone
    owner: Owner
    end_reason: FinishReason = FinishReason.LENGTH
    variant: Graph | None = None
    picker: Picker = field(default_factory=Picker)
    stop_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    speculator: "Speculator | None" = None
    forced: Sequence[int] = ()  # scoring: the tokens to "generate"
    scratch: bool = False  # leaves its owner's slot as it is
    logits: list[np.ndarray] | None = None  # a list collects those of each generated token

    # Written by the reader.
    read: int = 0  # tokens before this one have been taken
    cancelled: bool = False

    # Written by whoever steps.
    start: int = 0  # the prompt's length
    log_probabilities: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    mask: np.ndarray | None = None  # the constraint's, for the next token
    alone: bool = False  # it was in a shared step that failed, so it shares no more
    slot: int = -1
    cursor: int = 0  # the next position to run
    in_flight: int = 0  # steps whose picks are unread
    epoch: int = 0  # picks that were asked for in an earlier epoch are dropped
    prefilled_rows: int = 0

    def __post_init__(self) -> None:
        self.start = self.read = len(self.tokens)
        self.mask = self.constraint.mask() if self.constraint else None

    @property
    def over(self) -> bool:
        return self.finish_reason is not None or self.cancelled or self.error is not None

    @property
    def paused(self) -> bool:
        """Whether its reader is so far behind that it stops running, and may lose its slot."""
        return len(self.tokens) - self.read >= _UNREAD_LIMIT

    @property
    def kind(self) -> tuple[object, ...]:
        """Only requests of one kind can share their next step."""
        at_embedding = not self.in_flight and self.tokens[self.cursor] < 0
        return self.variant, at_embedding, self.alone and self

    def accept(self, picked: Picked) -> None:
        token = picked.token
        if token == NONE_ALLOWED:
            self.error = InvalidArgumentError(
                "The constraint, the suppressed tokens and the n-gram ban leave no token."
            )
        elif token < 0:
            self.error = NumericalError("The logits are not finite. Check the model, or use FLOAT32 activations.")
        else:
            self.log_probabilities.append(picked.log_probability)
            self.tokens.append(token)
            self.check_finished()
            if self.constraint and token not in self.stop_tokens:
                try:
                    self.constraint.consume(token)
                    self.mask = self.constraint.mask()
                except Exception as error:  # it belongs to this request's reader, who may be another thread
                    self.error = error

    def check_finished(self) -> None:
        if self.tokens[-1] in self.stop_tokens:
            self.finish_reason = FinishReason.STOP
        elif len(self.tokens) == self.end:
            self.finish_reason = self.end_reason

    def drop_in_flight(self) -> None:
        self.epoch += 1
        self.in_flight = 0
