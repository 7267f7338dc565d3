"""The executor's slots, as a cache of token lists. Losing one costs time, never a result."""

import itertools
import logging
from dataclasses import dataclass, field

from litert_lm.backends.executor import Executor
from litert_lm.errors import OutOfMemoryError
from litert_lm.graph import Graph
from litert_lm.runtime.request import Owner, Request
from litert_lm.text.prefixes import common_prefix

_logger = logging.getLogger(__name__)

_WORTH_REUSING = 8  # tokens of another session's
_WORTH_WAITING_FOR = 32  # tokens that another request is about to prefill


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # while idle; a busy slot holds its request's
    high_water: int = 0  # how far it has been written since it was last written from 0
    variant: Graph | None = None
    request: Request | None = None
    owner: Owner | None = None
    last_used: int = 0

    @property
    def free(self) -> bool:
        """Whether no open session counts on it."""
        return self.request is None and not (self.owner and self.owner.live)

    def contents(self) -> list[int]:
        return self.request.tokens[: self.request.cursor] if self.request else self.tokens


class Slots:
    def __init__(self, executor: Executor, limit: int, *, share_prefixes: bool, clear: bool) -> None:
        self._executor = executor
        self._limit = limit
        self._fits = limit  # more than this did not fit when last tried
        self._share_prefixes = share_prefixes
        self._clear = clear
        self._clock = itertools.count(1)
        self.all: list[Slot] = []
        self.forget()

    def forget(self) -> None:
        self.all = [Slot(index) for index in range(self._executor.slot_count)]

    def forget_variant(self, variant: Graph) -> None:
        self._executor.forget(variant)
        for slot in self.all:
            if slot.variant is variant and slot.request is None:
                slot.tokens, slot.variant = [], None

    def should_grow_for(self, request: Request) -> bool:
        return len(self.all) < self._fits and not self._own(request) and not any(slot.free for slot in self.all)

    def grow(self, wanted: int) -> None:
        """Doubles, because a resize is slow; with too little memory for that, takes what fits."""
        count = len(self.all)
        extra = min(1 << (count + wanted - 1).bit_length(), self._fits) - count
        while extra:
            try:
                self._executor.resize_slots(count + extra)
            except OutOfMemoryError:
                self._fits = count + extra - 1
                extra //= 2
                _logger.info("Memory does not allow %d cache slots, so requests may wait.", self._fits + 1)
            else:
                self.all += [Slot(index) for index in range(count, count + extra)]
                return

    def shrunk_count(self) -> int:
        """Room for the open sessions and one recent prefix, if that frees at least half of the slots."""
        needed = 1 << sum(not slot.free for slot in self.all).bit_length()
        return needed if 2 * needed <= len(self.all) else len(self.all)

    def shrink(self, count: int) -> None:
        """All slots must be idle."""
        ranked = sorted(self.all, key=lambda slot: (slot.free, -slot.last_used, slot.index))
        vacant = [slot.index for slot in ranked[count:] if slot.index < count]
        for slot in ranked[:count]:
            if slot.index >= count:
                source, slot.index = slot.index, vacant.pop()
                self._executor.copy_slot(source, slot.index, len(slot.tokens))
        self.all = sorted(ranked[:count], key=lambda slot: slot.index)
        try:
            self._executor.resize_slots(count)
        except OutOfMemoryError:  # the smaller slots are made before the others are freed
            self.all += [Slot(index) for index in range(count, len(ranked))]
        self._fits = self._limit

    def acquire(self, request: Request) -> bool:
        """Gives the request an idle slot that holds as much of its prefix as any does, unless it should wait."""
        related = [
            slot
            for slot in self.all
            if slot.variant is request.variant and (self._share_prefixes or slot.owner is request.owner)
        ]
        usable = dict.fromkeys(self.all, 0)
        usable.update((slot, self._usable(slot.contents(), slot.high_water, request)) for slot in related)
        best = max(usable, key=usable.__getitem__)
        for other in (slot.request for slot in related):
            if other and not other.paused and other.cursor < (prefilled := len(other.tokens) - 1):
                coming = self._usable(other.tokens[:prefilled], prefilled, request)
                if coming >= usable[best] + _WORTH_WAITING_FOR:
                    return False
        target = self._own(request)
        if target is None and best.free and 2 * usable[best] > len(best.tokens):  # little of it is overwritten
            target = best
        if target is None:
            idle = (slot for slot in self.all if slot.request is None)
            target = min(idle, key=lambda slot: (not slot.free, slot.last_used))
        cursor = usable[target] if target.owner is request.owner or usable[target] >= _WORTH_REUSING else 0
        if usable[best] >= cursor + _WORTH_REUSING:
            cursor, target.high_water = usable[best], best.high_water
            self._executor.copy_slot(best.index, target.index, cursor)
        elif not cursor and target.high_water and self._clear:
            self._executor.clear_slot(target.index)
        target.request, target.owner, target.variant = request, request.owner, request.variant
        request.slot = target.index
        self.rewind(request, cursor)
        return True

    def rewind(self, request: Request, position: int) -> None:
        """Runs the request from `position`, or from 0 if its slot no longer holds what that needs."""
        slot = self.all[request.slot]
        request.cursor = position if self._executor.can_resume(position, slot.high_water) else 0
        if not request.cursor:
            slot.high_water = 0

    def release(self, request: Request) -> None:
        slot = self.all[request.slot]
        slot.tokens, slot.request, slot.last_used = slot.contents(), None, next(self._clock)
        if request.scratch:
            slot.owner = None

    def _own(self, request: Request) -> Slot | None:
        mine = (slot for slot in self.all if slot.owner is request.owner and slot.request is None)
        return None if request.scratch else next(mine, None)

    def _usable(self, contents: list[int], high_water: int, request: Request) -> int:
        # The last token always runs, because its logits are wanted.
        length = min(common_prefix(contents, request.tokens), len(request.tokens) - 1)
        return length if self._executor.can_resume(length, high_water) else 0
