"""Turns requests into the executor's steps, and its picks back into their tokens."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from litert_lm.backends.executor import PICKED, Executor, PendingPicks, Pick, Picked, Span
from litert_lm.backends.sampling import pick_token
from litert_lm.graph import Graph
from litert_lm.runtime import mtp
from litert_lm.runtime.options import RuntimeOptions
from litert_lm.runtime.request import Embedded, Request
from litert_lm.runtime.slots import Slots

_logger = logging.getLogger(__name__)

_CHUNKS_IN_FLIGHT = 4  # a cancel waits for at most this much prefill
_LEAST_STEP_COST = 16  # in rows: a step reads every weight, however few rows it has

# A request's share of a step: its epoch then, its first position, and the drafts that follow its pending token.
_Share: TypeAlias = tuple[Request, int, int, Sequence[int]]


class Pipeline:
    def __init__(self, executor: Executor, slots: Slots, options: RuntimeOptions) -> None:
        self._executor = executor
        self._slots = slots
        self._options = options
        self._reads_logits = options.sample_on_host or options.keep_logits or options.logits_to_print > 0
        self._one_row_a_slot = executor.graph.goes_row_by_row
        self._rows_in_flight = 0
        # A state cannot be rewound, so nothing may run past a token that might be the last.
        ahead = options.feed_picks and not self._reads_logits and not executor.graph.states
        self.depth = min(options.run_ahead or executor.max_pending, executor.max_pending) if ahead else 1
        self.unread: deque[tuple[PendingPicks, list[_Share], np.ndarray | None]] = deque()
        self.drafter: Graph | None = None  # the file's own, once it is loaded
        self.involved: Sequence[Request] = ()  # whose work is being done, and so whose failure an exception is

    def prefill(self, requests: list[Request]) -> None:
        """One chunk, for as many of the requests as fit. Each one's last token is left to open its first decode."""
        first = requests[0]
        room = self._executor.max_rows
        spans: list[Span] = []
        self.involved = chosen = []
        for request in requests:
            start = request.cursor
            if room and request.kind == first.kind:
                end = min(len(request.tokens) - 1, start + (1 if self._one_row_a_slot else room))
                if not (tokens := _whole_images(_one_kind(request.tokens[start:end]))):
                    continue
                spans.append(_span(request.slot, start, tokens))
                chosen.append(request)
                room -= len(spans[-1].tokens)
        if self._rows_in_flight >= _CHUNKS_IN_FLIGHT * self._executor.max_rows:
            self._executor.wait()
            self._rows_in_flight = 0
        self._executor.forward(spans, logits=False, variant=first.variant)
        self._rows_in_flight += max(self._executor.max_rows - room, _LEAST_STEP_COST)
        for request, span in zip(chosen, spans, strict=True):
            self._advance(request, len(span.tokens))
            request.prefilled_rows += len(span.tokens)
        self.involved = ()

    def decode(self, batch: list[Request]) -> None:
        """One step with logits. The requests are of one kind."""
        self.involved = batch
        spans, shares, masked = [], [], False
        wants_activations = self.drafter is not None and mtp.draft(self._executor, self.drafter, batch)
        for request in batch:
            position = request.cursor
            drafts: Sequence[int] = ()
            if request.in_flight:
                spans.append(Span(request.slot, position, (PICKED,)))
            else:
                drafts = self._drafts(request, self._executor.max_logit_rows // len(batch) - 1)
                spans.append(_span(request.slot, position, [request.tokens[position], *drafts]))
            shares.append((request, request.epoch, position, drafts))
            masked |= request.mask is not None
            self._advance(request, 1 + len(drafts))
        self._executor.forward(spans, logits=True, variant=batch[0].variant, activations=wants_activations)
        if masked:  # the next mask needs the last token, which is read while the step just queued runs
            self.drain()
            self.involved = batch
        picks: list[Pick] = []
        for request, _, position, drafts in shares:
            request.in_flight += 1
            if request.forced:
                targets = request.forced[position + 1 - request.start :][: len(drafts) + 1]
                picks += [Pick(forced=token) for token in targets]
            else:
                picks.append(request.picker.at(position, request.mask))
                if drafts:
                    picks += [request.picker.at(position + 1 + row, None) for row in range(len(drafts))]
        logits = self._read_logits() if self._reads_logits else None
        if logits is not None and self._options.sample_on_host:
            self.unread.append((_pick_on_host(logits, picks, shares).copy, shares, logits))
        else:
            self.unread.append((self._executor.pick(picks), shares, logits))
        if wants_activations:
            mtp.hand_out(self._executor.read_activations(), batch, spans)
        self.involved = ()

    def read(self) -> None:
        """Waits for the oldest step's picks, and hands them out."""
        pending, shares, logits = self.unread.popleft()
        self.involved = [request for request, epoch, _, _ in shares if request.epoch == epoch]
        picked = pending()
        row = 0
        for request, epoch, _, drafts in shares:
            if request.epoch == epoch and not request.over:
                self._deliver(request, drafts, picked, logits, row)
            row += 1 + len(drafts)
        self._rows_in_flight = 0
        self.involved = ()

    def drain(self) -> None:
        while self.unread:
            self.read()

    def _deliver(
        self, request: Request, drafts: Sequence[int], picked: list[Picked], logits: np.ndarray | None, row: int
    ) -> None:
        request.in_flight -= 1
        accepted = 0
        while True:
            if logits is not None and request.logits is not None:
                request.logits.append(logits[row + accepted])
            request.accept(picked[row + accepted])
            # A later row counts only if its input was the token just picked, and it was picked under the right mask.
            if accepted == len(drafts) or request.over or request.mask is not None:
                break
            if request.tokens[-1] != drafts[accepted]:
                break
            accepted += 1
        if accepted < len(drafts) or (request.in_flight and request.mask is not None):
            request.drop_in_flight()
            self._slots.rewind(request, len(request.tokens) - 1)
        if request.speculator and not request.over:
            request.speculator.observe(request.tokens, len(drafts), accepted)

    def _drafts(self, request: Request, most: int) -> Sequence[int]:
        most = min(most, request.end - len(request.tokens) - 1)
        if most <= 0 or self._one_row_a_slot or request.tokens[-1] < 0 or request.mask is not None:
            return ()
        if request.forced:
            return request.forced[len(request.tokens) - request.start :][:most]
        return request.speculator.propose(request.tokens, most) if request.speculator else ()

    def _advance(self, request: Request, rows: int) -> None:
        request.cursor += rows
        slot = self._slots.all[request.slot]
        if request.cursor > slot.high_water:
            slot.high_water = request.cursor

    def _read_logits(self) -> np.ndarray:
        logits = self._executor.read_logits()
        if count := min(self._options.logits_to_print, logits.shape[1]):
            middle = (logits.shape[1] - count) // 2
            for row in logits:  # a warning, so that it shows without any set-up of logging
                _logger.warning("Logits: %s ... %s ... %s", row[:count], row[middle : middle + count], row[-count:])
        return logits


def _one_kind(tokens: list[int]) -> list[int]:
    """The leading tokens that are all ids, or all embeddings."""
    if min(tokens) >= 0:
        return tokens
    changes = np.flatnonzero(np.diff(np.array(tokens) < 0))
    return tokens[: changes[0] + 1] if len(changes) else tokens


def _whole_images(tokens: list[int]) -> list[int]:
    """Leaves for a later step any rows that attend to what would not fit in this one."""
    end = len(tokens)
    while end and isinstance(last := tokens[end - 1], Embedded) and last.ahead:
        end -= 1
    return tokens[:end]


def _span(slot: int, start: int, tokens: list[int]) -> Span:
    if tokens[0] >= 0:
        return Span(slot, start, tokens)
    rows = [token for token in tokens if isinstance(token, Embedded)]
    sees_ahead = any(row.ahead for row in rows)
    visible = np.array([(0, start + at + row.ahead) for at, row in enumerate(rows)]) if sees_ahead else None
    return Span(slot, start, [0] * len(rows), np.stack([row.row for row in rows]), visible)


def _pick_on_host(logits: np.ndarray, picks: list[Pick], shares: list[_Share]) -> list[Picked]:
    histories = (
        [*request.tokens, *drafts[:row]] if row else request.tokens
        for request, _, _, drafts in shares
        for row in range(len(drafts) + 1)
    )
    return list(map(pick_token, logits, picks, histories))
