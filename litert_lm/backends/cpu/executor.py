"""Runs a graph one value at a time."""

import itertools
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import ThreadpoolController

from litert_lm.backends.cpu import generic
from litert_lm.backends.cpu.attention import LayerCache, rope
from litert_lm.backends.cpu.linear import Matrix
from litert_lm.backends.executor import PICKED, DeviceInfo, Executor, ExecutorOptions, PendingPicks, Pick, Span
from litert_lm.backends.sampling import pick_token
from litert_lm.graph import Graph, KvCache, State, Value, Weight, ops

_DEFAULT_ROWS = 512
_MAX_LOGITS = 2**25


@dataclass
class _Slot:
    caches: dict[KvCache, LayerCache]
    states: dict[State, np.ndarray] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    picked: int = 0


class CpuExecutor(Executor):
    def __init__(self, graph: Graph, options: ExecutorOptions) -> None:
        super().__init__(graph, options)
        self.device_info = DeviceInfo(platform.machine(), "cpu", "numpy")
        self.max_rows = max(options.prefill_rows, default=_DEFAULT_ROWS)
        self.max_logit_rows = min(self.max_rows, max(1, _MAX_LOGITS // graph.output.size))
        self.max_pending = 1
        self._blas = ThreadpoolController()
        self._matrices: dict[Weight, Matrix] = {}
        self._plans: dict[tuple[Graph, bool, bool], list[tuple[Value, list[Value]]]] = {}
        self._slots: list[_Slot] = []
        self._spans: Sequence[Span] = ()
        self._logits: np.ndarray = np.empty(0)
        self.resize_slots(1)
        self._plan(graph, True, False)

    def _plan(self, graph: Graph, logits: bool, embeddings_given: bool) -> list[tuple[Value, list[Value]]]:
        """The values to compute, each with those that are dead after it."""
        key = graph, logits, embeddings_given
        if key not in self._plans:
            values = graph.schedule(output=logits, embeddings_given=embeddings_given)
            dead: dict[Value, list[Value]] = {value: [] for value in values}
            for source, last_user in {source: value for value in values for source in value.inputs}.items():
                if source in dead and source is not graph.output:
                    dead[last_user].append(source)
            for op in (value.op for value in values):
                if isinstance(op, ops.Linear) and op.weight not in self._matrices:
                    self._matrices[op.weight] = Matrix(op.weight, self.options)
            self._plans[key] = list(dead.items())
        return self._plans[key]

    def forward(self, spans: Sequence[Span], *, logits: bool, variant: Graph | None = None) -> None:
        graph = variant or self.graph
        step = _Step(spans, self._slots, self._matrices)
        embeddings = [span.embeddings for span in spans if span.embeddings is not None]
        arrays: dict[Value, np.ndarray] = {}
        # Overflow is no fault in itself (a sigmoid's exp has it), and `pick` reports logits that are not finite.
        with self._blas.limit(limits=self.options.threads, user_api="blas"), np.errstate(all="ignore"):
            for value, dead in self._plan(graph, logits, bool(embeddings)):
                if embeddings and value is graph.embeddings:
                    arrays[value] = np.concatenate(embeddings, dtype=np.float32).reshape(-1, *value.shape)
                else:
                    arrays[value] = step.evaluate(value, [arrays[source] for source in value.inputs])
                for source in dead:
                    del arrays[source]
        step.commit_states()
        if logits:
            self._spans = spans
            self._logits = step.for_every_row(arrays[graph.output]).reshape(-1, graph.output.size)

    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        rows = [(self._slots[span.slot], span.start + at) for span in self._spans for at in range(len(span.tokens))]
        results = []
        for (slot, position), logits, pick in zip(rows, self._logits, picks, strict=True):
            results.append(pick_token(logits, pick, slot.tokens[: position + 1]))
            slot.picked = max(results[-1].token, 0)
        return lambda: results

    def read_logits(self) -> np.ndarray:
        return self._logits.astype(np.float32)

    def _empty_slot(self) -> _Slot:
        return _Slot({cache: LayerCache(cache, self.options.cache_increment) for cache in self.graph.caches})

    def resize_slots(self, count: int) -> None:
        self._slots = self._slots[:count] + [self._empty_slot() for _ in range(count - len(self._slots))]
        self.slot_count = count

    def copy_slot(self, source: int, target: int, length: int) -> None:
        original, copy = self._slots[source], self._empty_slot()
        for cache, layer in original.caches.items():
            copy.caches[cache].entries = layer.entries[:, :, :length].copy()
        copy.states, copy.tokens = dict(original.states), original.tokens[:length]
        self._slots[target] = copy

    def clear_slot(self, slot: int) -> None:
        self._slots[slot] = self._empty_slot()

    def forget(self, variant: Graph) -> None:
        self._plans = {key: plan for key, plan in self._plans.items() if key[0] is not variant}
        for weight in set(variant.weights) - set(self.graph.weights):
            self._matrices.pop(weight, None)

    def close(self) -> None:
        self._matrices.clear()
        self._plans.clear()
        self._slots.clear()


class _Step:
    """The ops that depend on which rows a step has."""

    def __init__(self, spans: Sequence[Span], slots: list[_Slot], matrices: dict[Weight, Matrix]) -> None:
        self._spans = spans
        self._matrices = matrices
        self._parts: list[tuple[_Slot, int, slice]] = []
        self._new_states: dict[State, np.ndarray] = {}
        tokens: list[int] = []
        for span in spans:
            slot = slots[span.slot]
            slot.tokens[span.start :] = [slot.picked if token == PICKED else token for token in span.tokens]
            self._parts.append((slot, span.start, slice(len(tokens), len(tokens) + len(span.tokens))))
            tokens += slot.tokens[span.start :]
        self._tokens = np.array(tokens, np.int32)
        positions = (range(span.start, span.start + len(span.tokens)) for span in spans)
        self._positions = np.fromiter(itertools.chain.from_iterable(positions), np.int32)

    def for_every_row(self, array: np.ndarray) -> np.ndarray:
        rows = len(self._tokens)
        return array if len(array) == rows else np.broadcast_to(array, (rows, *array.shape[1:]))

    def evaluate(self, value: Value, inputs: list[np.ndarray]) -> np.ndarray:
        match op := value.op:
            case ops.Linear(weight, bias):
                product = self._matrices[weight].multiply(inputs[0].reshape(-1, weight.columns))
                return (product if bias is None else product + bias).reshape(-1, *value.shape)
            case ops.Token():
                return self._tokens
            case ops.Position():
                return self._positions
            case ops.Rope():
                return rope(op, inputs[0], self._positions)
            case ops.Attention(cache):
                queries = self.for_every_row(inputs[0])
                return np.concatenate(
                    [
                        slot.caches[cache].attend(op, start, queries[rows], span.visible)
                        for (slot, start, rows), span in zip(self._parts, self._spans, strict=True)
                    ]
                )
            case ops.StateRead(state):
                zeros = np.zeros(state.shape, np.float32)
                return np.stack([slot.states.get(state, zeros) if start else zeros for slot, start, _ in self._parts])
            case ops.CacheWrite(cache):
                keys, values = map(self.for_every_row, inputs)
                for slot, start, rows in self._parts:
                    slot.caches[cache].write(start, keys[rows], values[rows])
            case ops.StateWrite(state):
                self._new_states[state] = self.for_every_row(inputs[0])
            case _:
                return generic.evaluate(value, inputs)
        return np.empty(0)

    def commit_states(self) -> None:
        for state, array in self._new_states.items():
            for (slot, _, _), row in zip(self._parts, array, strict=True):
                slot.states[state] = row
