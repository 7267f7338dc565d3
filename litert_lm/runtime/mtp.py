"""Guesses from the drafter that a .litertlm file may hold (multi-token prediction).

The drafter is a variant of the model's graph. It stays on the last row that the model ran, and reads that slot's
caches. It is given that row's activations and then the id of the token that follows, and guesses the token after that.
For each further guess it is given its own activations and its own guess.
"""

import logging
from collections.abc import Sequence

import numpy as np

from litert_lm.backends.executor import Executor, Pick, Span
from litert_lm.errors import ModelFormatError, OutOfMemoryError, UnsupportedModelError
from litert_lm.graph import Graph
from litert_lm.loading.model import Model
from litert_lm.runtime.request import Request

_logger = logging.getLogger(__name__)


class MtpDrafter:
    """One request's share. `draft` makes the guesses of a whole batch before any is asked for."""

    def __init__(self, count: int, pick: Pick) -> None:
        self.count = count
        self.pick = Pick(mask=pick.mask)  # greedy: from another position, it could not share the request's noise
        self.drafts: list[int] = []
        self.last_step: tuple[Span, np.ndarray] | None = None  # with its rows' activations

    def activations_for(self, tokens: list[int]) -> np.ndarray | None:
        """Those of the row that picked the last token, if its step kept them."""
        if not self.last_step:
            return None
        span, activations = self.last_step
        rows = len(tokens) - 1 - span.start
        ran = 0 < rows <= len(span.tokens) and tokens[span.start + 1 : -1] == list(span.tokens[1:rows])
        return activations[rows - 1] if ran else None

    def has_guess(self, tokens: list[int]) -> bool:
        return True

    def guess(self, tokens: list[int], count: int) -> Sequence[int]:
        drafts, self.drafts = self.drafts[:count], []
        return drafts


def load(model: Model, executor: Executor) -> Graph | None:
    """The drafter, ready to run, or None if it cannot be."""
    assert model.load_drafter
    graph = None
    try:
        graph = model.load_drafter(executor.graph)
        for variant in (graph, None):
            executor.prepare(1, logits=True, variant=variant, activations=True)
    except (ModelFormatError, UnsupportedModelError, OutOfMemoryError) as error:
        _logger.warning("Speculation uses n-grams, because the drafter in %s cannot run: %.300s", model.path, error)
        if graph:
            executor.forget(graph)
        return None
    return graph


def _wanted_drafter(request: Request) -> MtpDrafter | None:
    """The scheduler runs nothing ahead of such a request, so no other picks are unread."""
    speculator = request.speculator
    return speculator.mtp if speculator and speculator.wanted and request.mask is None else None


def draft(executor: Executor, graph: Graph, batch: list[Request]) -> bool:
    """Guesses for each request that speculates, and says whether there is one: its next step must keep activations."""
    room = executor.max_logit_rows // len(batch) - 1
    wanting = [(request, drafter) for request in batch if (drafter := _wanted_drafter(request))]
    if not wanting or room < 1:
        return False
    rows = []
    for request, drafter in wanting:
        drafter.drafts = []
        if (activations := drafter.activations_for(request.tokens)) is not None:
            # The row keeps its own token, so that the slot's history stays true for penalties.
            given = np.append(activations, np.float32(request.tokens[-1]))[None]
            rows.append((drafter, Span(request.slot, request.cursor - 1, [max(request.tokens[-2], 0)], given), given))
    for left in reversed(range(min(room, max((drafter.count for drafter, _, _ in rows), default=0)))):
        executor.forward([span for _, span, _ in rows], logits=True, variant=graph, activations=True)
        pending = executor.pick([drafter.pick for drafter, _, _ in rows])
        projected = executor.read_activations() if left else None
        for at, ((drafter, _, given), picked) in enumerate(zip(rows, pending(), strict=True)):
            drafter.drafts.append(max(picked.token, 0))  # logits that are not finite make just another wrong guess
            if projected is not None:
                given[0, :-1], given[0, -1] = projected[at], drafter.drafts[-1]
    return True


def hand_out(activations: np.ndarray, batch: list[Request], spans: list[Span]) -> None:
    row = 0
    for request, span in zip(batch, spans, strict=True):
        if drafter := _wanted_drafter(request):
            drafter.last_step = span, activations[row : row + len(span.tokens)]
        row += len(span.tokens)
