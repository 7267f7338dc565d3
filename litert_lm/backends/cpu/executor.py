"""Runs a graph one value at a time."""

import ctypes
import platform
import sys
from collections.abc import Sequence

import numpy as np

from litert_lm.backends.cpu.attention import REWIND_POSITIONS, LayerCache
from litert_lm.backends.cpu.matrices import Matrices
from litert_lm.backends.cpu.plan import Plan, Slot, Step
from litert_lm.backends.cpu.workers import slices
from litert_lm.backends.executor import DeviceInfo, Executor, ExecutorOptions, PendingPicks, Pick, Span
from litert_lm.backends.sampling import pick_token
from litert_lm.graph import Graph

_DEFAULT_ROWS = 512
_PIECE_ELEMENTS = 2**21  # in the widest value of a piece of prefill
_MAX_LOGITS = 2**25


class CpuExecutor(Executor):
    def __init__(self, graph: Graph, options: ExecutorOptions) -> None:
        super().__init__(graph, options)
        self.max_rows = max(options.prefill_rows, default=_DEFAULT_ROWS)
        widest = max((value.size for value in graph.schedule(output=False)), default=1)
        self._piece_rows = self.max_rows if options.prefill_rows else max(1, _PIECE_ELEMENTS // widest // 128) * 128
        self.max_logit_rows = min(self.max_rows, max(1, _MAX_LOGITS // graph.output.size))
        self.max_pending = 1
        self._window = options.ring_caches and min((cache.window for cache in graph.caches if cache.window), default=0)
        self._matrices = Matrices(graph, options)
        self.device_info = DeviceInfo(platform.machine(), "cpu", self._matrices.api)
        self._plans: dict[tuple[Graph, bool, bool, bool], Plan] = {}
        self._slots: list[Slot] = []
        self._spans: Sequence[Span] = ()
        self._logits: np.ndarray = np.empty(0)
        self._activations: np.ndarray = np.empty(0)
        self.resize_slots(1)
        self._plan(graph, True, False)

    def _plan(self, graph: Graph, logits: bool, embeddings_given: bool, activations: bool = False) -> Plan:
        embeddings_given |= graph.needs_input
        key = graph, logits, embeddings_given, activations
        if key not in self._plans:
            self._plans[key] = Plan(
                graph, self._matrices, logits=logits, embeddings_given=embeddings_given, activations=activations
            )
        return self._plans[key]

    def prepare(self, rows: int, *, logits: bool, variant: Graph | None = None, activations: bool = False) -> None:
        self._plan(variant or self.graph, logits, False, activations)
        # Loading is over. glibc would keep what it freed for good, which is 80 MB after a large tokenizer.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def forward(
        self, spans: Sequence[Span], *, logits: bool, variant: Graph | None = None, activations: bool = False
    ) -> None:
        graph = variant or self.graph
        plan = self._plan(graph, logits, spans[0].embeddings is not None, activations)
        # Overflow is no fault in itself (a sigmoid's exp has it), and `pick` reports logits that are not finite.
        with self._matrices.blas_threads(), np.errstate(all="ignore"):
            for piece in [spans] if logits or activations else self._pieces(spans):
                step = Step(piece, self._slots, self._matrices.workers)
                results = plan.run(step)
                step.commit_states()
        if logits:
            self._spans = spans
            self._logits = step.for_every_row(results[0]).reshape(-1, graph.output.size)
        if activations:
            self._activations = step.for_every_row(results[1]).reshape(len(self._logits), -1)

    def _pieces(self, spans: Sequence[Span]) -> list[Sequence[Span]]:
        """A long prefill runs in pieces, to save memory, unless its rows see ahead."""
        slot, start, tokens, embeddings, visible = spans[0]
        if len(spans) > 1 or visible is not None:
            return [spans]
        return [
            [Span(slot, start + rows.start, tokens[rows], None if embeddings is None else embeddings[rows])]
            for rows in slices(len(tokens), self._piece_rows)
        ]

    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        rows = [(self._slots[span.slot], span.start + at) for span in self._spans for at in range(len(span.tokens))]
        results = []
        for (slot, position), logits, pick in zip(rows, self._logits, picks, strict=True):
            results.append(pick_token(logits, pick, slot.tokens[: position + 1]))
            slot.picked = max(results[-1].token, 0)
        return lambda: results

    def read_logits(self) -> np.ndarray:
        return self._logits.astype(np.float32)

    def read_activations(self) -> np.ndarray:
        return self._activations.astype(np.float32)

    def _empty_slot(self) -> Slot:
        return Slot({cache: LayerCache(cache, self.options) for cache in self.graph.caches})

    def resize_slots(self, count: int) -> None:
        self._slots = self._slots[:count] + [self._empty_slot() for _ in range(count - len(self._slots))]
        self.slot_count = count

    def copy_slot(self, source: int, target: int, length: int) -> None:
        original = self._slots[source]
        caches = {cache: layer.copy(length) for cache, layer in original.caches.items()}
        self._slots[target] = Slot(caches, dict(original.states), original.tokens[:length])

    def can_resume(self, start: int, high_water: int) -> bool:
        earliest = high_water - REWIND_POSITIONS
        dropped = 0 < self._window < earliest and 0 < start < earliest
        return super().can_resume(start, high_water) and not dropped

    def clear_slot(self, slot: int) -> None:
        self._slots[slot] = self._empty_slot()

    def forget(self, variant: Graph) -> None:
        self._plans = {key: plan for key, plan in self._plans.items() if key[0] is not variant}
        self._matrices.forget(set(variant.weights) - set(self.graph.weights))

    def close(self) -> None:
        self._matrices.close()
        self._plans.clear()
        self._slots.clear()
