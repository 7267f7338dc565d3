"""Guesses at the next tokens, for one step to check together.

A pick depends only on the seed, the position and the logits. So a step picks on every row, keeps the rows whose input
was right, and gives the very tokens that plain decoding would.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from litert_lm.backends.executor import Pick
from litert_lm.runtime.mtp import MtpDrafter
from litert_lm.runtime.picking import Picker
from litert_lm.runtime.request import Owner, Request

if TYPE_CHECKING:
    from litert_lm.runtime.scheduler import Scheduler

# ADAPTIVE's budget, in plain steps.
_ALLOWANCE = 0.01  # earned by each plain step: the most that failed drafts cost in the long run
_MOST_SAVED = 4.0
_MOST_LOST = 8.0  # on one step, whose time may include compiling it or a pause of the reader; less if drafts were right
_STEPS_TO_TIME = 4
_STEPS_TO_RECOVER = 3  # from the wish to speculate, which stops the host running ahead even if no draft follows


class Drafter(Protocol):
    def has_guess(self, tokens: list[int]) -> bool:
        """Called each time that `tokens` has grown."""

    def guess(self, tokens: list[int], count: int) -> Sequence[int]: ...


class NgramDrafter:
    """Guesses that the last three tokens go on as they did the time before."""

    default_count = 7

    def __init__(self) -> None:
        self._follower: dict[tuple[int, int, int], int] = {}  # the position after each trigram's latest occurrence
        self._indexed = 0
        self._source = 0

    def has_guess(self, tokens: list[int]) -> bool:
        fresh = tokens[self._indexed : -1]
        trigrams = zip(fresh, fresh[1:], fresh[2:], strict=False)
        self._follower.update(zip(trigrams, itertools.count(self._indexed + 3)))
        self._indexed = max(0, len(tokens) - 3)
        self._source = self._follower.get(tuple(tokens[-3:]), 0)  # type: ignore[arg-type]
        return self._source > 0

    def guess(self, tokens: list[int], count: int) -> Sequence[int]:
        # A match that runs into the end of the text is a loop, which goes on.
        repeated = itertools.cycle(tokens[self._source : self._source + count])
        return list(itertools.takewhile(lambda token: token >= 0, itertools.islice(repeated, count)))


@dataclass
class ModelDrafter:
    """Runs a smaller model. With the same pick it sees the same noise, so its samples tend to be the same too."""

    default_count = 3

    scheduler: "Scheduler"
    owner: Owner
    pick: Pick

    def has_guess(self, tokens: list[int]) -> bool:
        return len(tokens) < self.scheduler.executor.options.capacity

    def guess(self, tokens: list[int], count: int) -> Sequence[int]:
        end = min(len(tokens) + count, self.scheduler.executor.options.capacity)
        request = Request(tokens.copy(), end, self.owner, picker=Picker(self.pick))
        self.scheduler.run(request)
        return request.tokens[request.start :]


@dataclass
class SpeculationStats:
    steps: int = 0  # that checked drafts
    drafted: int = 0
    accepted: int = 0


class Speculator:
    """Says when one request should speculate. Doing so stops it from running ahead, so it is not free."""

    def __init__(
        self,
        drafter: Drafter,
        count: int,
        stats: SpeculationStats,
        *,
        adaptive: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._drafter = drafter
        self.mtp = drafter if isinstance(drafter, MtpDrafter) else None
        self._count = count
        self._stats = stats
        self._adaptive = adaptive
        self._clock = clock
        self._last_time = 0.0
        self._unsettled = 0  # steps that are still charged to speculation
        self._plain_seconds = 0.0
        self._plain_steps = 0
        self._credit = 0.0
        self.wanted = False

    def propose(self, tokens: list[int], most: int) -> Sequence[int]:
        return self._drafter.guess(tokens, min(self._count, most)) if self.wanted else ()

    def observe(self, tokens: list[int], drafted: int, accepted: int) -> None:
        """Called after each step's tokens were added."""
        if drafted:
            self._stats.steps += 1
            self._stats.drafted += drafted
            self._stats.accepted += accepted
        affordable = not self._adaptive or self._can_afford(drafted, accepted)
        # A step that only fetched activations for the drafter is wasted unless drafts follow.
        primed = self.mtp is not None and not drafted and self.mtp.activations_for(tokens) is not None
        self.wanted = (affordable or primed) and self._drafter.has_guess(tokens)

    def _can_afford(self, drafted: int, accepted: int) -> bool:
        """Keeps account of the time saved against plain steps, as measured on this request."""
        now = self._clock()
        seconds, started, self._last_time = now - self._last_time, self._last_time > 0, now
        self._unsettled = _STEPS_TO_RECOVER if drafted or self.wanted else max(self._unsettled - 1, 0)
        if self._unsettled:
            cost = seconds * self._plain_steps / (self._plain_seconds or 1e-9)
            self._credit += max(1 + accepted - cost, -_MOST_LOST / (1 + accepted))
        elif started:
            self._plain_seconds += seconds
            self._plain_steps += 1
            self._credit += _ALLOWANCE
        self._credit = min(self._credit, _MOST_SAVED)
        return self._plain_steps >= _STEPS_TO_TIME and self._credit >= 0
