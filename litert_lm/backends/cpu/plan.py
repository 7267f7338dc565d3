"""A graph as a list of calls, so that a step spends its time in numpy and not in choosing what to call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from litert_lm.backends.cpu import attention, generic, scans
from litert_lm.backends.cpu.matrices import Matrices
from litert_lm.backends.cpu.workers import Workers, slices
from litert_lm.backends.executor import PICKED, Span
from litert_lm.graph import Graph, KvCache, State, Value, ops

_NOTHING = np.empty(0, np.float32)
_BLOCK_ELEMENTS = 2**18  # with fewer, threads spend more time waiting for the interpreter's lock than in numpy


@dataclass
class Slot:
    caches: dict[KvCache, attention.LayerCache]
    states: dict[State, np.ndarray] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    picked: int = 0


class Step:
    """The ops that depend on which rows a step has."""

    def __init__(self, spans: Sequence[Span], slots: list[Slot], workers: Workers) -> None:
        self._workers = workers
        self._parts: list[tuple[Slot, Span, slice]] = []
        self._new_states: dict[State, np.ndarray] = {}
        self._turns: dict[tuple[bytes, float], tuple[np.ndarray, np.ndarray]] = {}
        tokens: list[int] = []
        for span in spans:
            slot = slots[span.slot]
            slot.tokens[span.start :] = [slot.picked if token == PICKED else token for token in span.tokens]
            self._parts.append((slot, span, slice(len(tokens), len(tokens) + len(span.tokens))))
            tokens += slot.tokens[span.start :]
        self.tokens = np.array(tokens, np.int32)
        self.positions = np.array([span.start + at for span in spans for at in range(len(span.tokens))], np.int32)

    def for_every_row(self, array: np.ndarray) -> np.ndarray:
        rows = len(self.tokens)
        return array if len(array) == rows else np.broadcast_to(array, (rows, *array.shape[1:]))

    def given(self, *, shape: ops.Shape) -> np.ndarray:
        embeddings = [span.embeddings for _, span, _ in self._parts if span.embeddings is not None]
        return np.concatenate(embeddings, dtype=np.float32).reshape(-1, *shape)

    def rope(self, x: np.ndarray, *, op: ops.Rope) -> np.ndarray:
        key = op.frequencies.tobytes(), op.magnitude
        if key not in self._turns:
            self._turns[key] = attention.turns(op, self.positions)
        return attention.rope(self.for_every_row(x), *self._turns[key])

    def write_cache(self, keys: np.ndarray, values: np.ndarray, *, cache: KvCache) -> np.ndarray:
        keys, values = self.for_every_row(keys), self.for_every_row(values)
        for slot, span, rows in self._parts:
            slot.caches[cache].write(span.start, keys[rows], values[rows])
        return _NOTHING

    def attend(self, queries: np.ndarray, *written: np.ndarray, op: ops.Attention) -> np.ndarray:
        queries = self.for_every_row(queries)
        output = np.empty(queries.shape, np.float32)
        for slot, span, rows in self._parts:
            slot.caches[op.cache].attend(op, span, queries[rows], output[rows], self._workers)
        return output

    def scan(self, *inputs: np.ndarray, op: ops.Scan) -> np.ndarray:
        outputs = []
        for slot, span, rows in self._parts:
            zeros = np.zeros(op.state.shape, np.float32)
            before = slot.states.get(op.state, zeros) if span.start else zeros
            output, slot.states[op.state] = scans.scan(op, before, [self.for_every_row(x)[rows] for x in inputs])
            outputs.append(output)
        return np.concatenate(outputs)

    def read_state(self, *, state: State) -> np.ndarray:
        zeros = np.zeros(state.shape, np.float32)
        return np.stack([slot.states.get(state, zeros) if span.start else zeros for slot, span, _ in self._parts])

    def write_state(self, x: np.ndarray, *, state: State) -> np.ndarray:
        self._new_states[state] = self.for_every_row(x)
        return _NOTHING

    def commit_states(self) -> None:
        for state, array in self._new_states.items():
            for (slot, _, _), row in zip(self._parts, array, strict=True):
                slot.states[state] = row


class Plan:
    def __init__(
        self, graph: Graph, matrices: Matrices, *, logits: bool, embeddings_given: bool, activations: bool
    ) -> None:
        values = graph.schedule(output=logits, embeddings_given=embeddings_given, activations=activations)
        given = graph.embeddings if embeddings_given else None
        places = {value: place for place, value in enumerate(values, 1)}  # place 0 holds the step
        self._results = [places[value] for value in graph.results(output=logits, activations=activations)]
        sources = {value: [] if value is given else [places[each] for each in value.inputs] for value in values}
        dead: dict[Value, list[int]] = {value: [] for value in values}
        for place, last_user in {place: value for value in values for place in sources[value]}.items():
            if place not in self._results:
                dead[last_user].append(place)
        self._calls = []
        for value in values:
            method = functools.partial(Step.given, shape=value.shape) if value is given else _method_for(value.op)
            function = method or _function_for(value, matrices)
            inputs = [0] * bool(method) + sources[value]
            self._calls.append((function, inputs, np.dtype(value.dtype.value), dead[value]))

    def run(self, step: Step) -> list[np.ndarray]:
        """The logits, then the activations, as far as they were asked for."""
        held: list = [step]
        get = held.__getitem__
        for function, inputs, dtype, dead in self._calls:
            result = function(*map(get, inputs))
            held.append(result if result.dtype is dtype else result.astype(dtype, copy=False))
            for place in dead:
                held[place] = None
        return [held[place] for place in self._results]


def _method_for(op: ops.Op) -> Callable[..., np.ndarray] | None:
    match op:
        case ops.Token():
            return lambda step: step.tokens
        case ops.Position():
            return lambda step: step.positions
        case ops.Rope():
            return functools.partial(Step.rope, op=op)
        case ops.Attention():
            return functools.partial(Step.attend, op=op)
        case ops.CacheWrite(cache):
            return functools.partial(Step.write_cache, cache=cache)
        case ops.Scan():
            return functools.partial(Step.scan, op=op)
        case ops.StateRead(state):
            return functools.partial(Step.read_state, state=state)
        case ops.StateWrite(state):
            return functools.partial(Step.write_state, state=state)
    return None


def _function_for(value: Value, matrices: Matrices) -> Callable[..., np.ndarray]:
    match value.op:
        case ops.Linear(weight, bias):
            multiply, shape = matrices[weight].multiply, (-1, *value.shape)

            def linear(x: np.ndarray) -> np.ndarray:
                product = multiply(x.reshape(-1, weight.columns))
                if bias is not None:
                    product += bias
                return product.reshape(shape)

            return linear
        case ops.Unary() | ops.RmsNorm() | ops.LayerNorm():
            return _in_blocks(generic.function_for(value), value, matrices.workers)
    return generic.function_for(value)


def _in_blocks(
    function: Callable[[np.ndarray], np.ndarray], value: Value, workers: Workers
) -> Callable[..., np.ndarray]:
    count = max(1, _BLOCK_ELEMENTS // value.size)

    def blocked(x: np.ndarray) -> np.ndarray:
        if len(x) < 2 * count:
            return function(x)
        output = np.empty(x.shape, value.dtype.value)
        workers.each(lambda rows: output.__setitem__(rows, function(x[rows])), slices(len(x), count))
        return output

    return blocked
