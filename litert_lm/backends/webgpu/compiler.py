"""Makes each kind of step on first use, and owns the memory that they share."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.disk_cache import DiskCache
from litert_lm.backends.webgpu.dispatch import Scratch, Storage
from litert_lm.backends.webgpu.lowering import Lowering, Resources, StepKind
from litert_lm.backends.webgpu.patterns import Patterns
from litert_lm.backends.webgpu.pooler import Pooler
from litert_lm.backends.webgpu.program import Arena, Program
from litert_lm.backends.webgpu.sampler import Sampler
from litert_lm.backends.webgpu.shaders import MAX_ROWS
from litert_lm.backends.webgpu.slots import Slots
from litert_lm.backends.webgpu.tiling import FEW_ROWS, Tiler
from litert_lm.backends.webgpu.tuning import Tuner
from litert_lm.backends.webgpu.weights import WeightStore
from litert_lm.errors import InvalidArgumentError, LiteRtLmError, UnsupportedModelError
from litert_lm.graph import Graph, Weight

_LEAST_TUNED_BYTES = 2**25  # a smaller model is bound by the host, whatever its tiles


@dataclass(frozen=True)
class Step:
    """A program, with the buffers that the host fills or reads."""

    program: Program
    embeddings: Any
    gathered: dict[Weight, Any]
    logits: Any
    activations: Any
    sampler: Sampler | None
    pooler: Pooler


class Compiler:
    def __init__(self, device: Device, graph: Graph, options: ExecutorOptions, host_tables: frozenset[Weight]) -> None:
        self._device = device
        self._graph = graph
        self._options = options
        cache = DiskCache(options.cache_dir) if options.cache_dir else None
        self._tuner = Tuner(device, cache, options.compile_threads) if cache and self._is_worth_tuning() else None
        tiler = Tiler(device.capabilities, options)
        tiler = replace(tiler, choose=self._tuner.choose) if self._tuner else tiler
        self.row_counts = tiler.row_counts(graph)
        if self.row_counts[-1] > MAX_ROWS:
            raise InvalidArgumentError(f"The GPU prefills at most {MAX_ROWS} rows at once, not {self.row_counts[-1]}.")
        slots = Slots(device, graph, options, self.row_counts[-1])
        step_rows = Storage(device.buffer(16 * MAX_ROWS, uniform=True))
        self.resources = Resources(tiler, WeightStore(device, options), slots, step_rows, cache, host_tables)
        self._arena = Arena(device)
        self._patterns: dict[tuple[Graph, bool], Patterns] = {}
        self._steps: dict[StepKind, Step] = {}

    def _is_worth_tuning(self) -> bool:
        large = sum(weight.nbytes for weight in self._graph.weights) >= _LEAST_TUNED_BYTES
        return large and self._options.tuned and self._options.cache_tuning and self._device.capabilities.kind != "CPU"

    def step(
        self,
        rows: int,
        *,
        logits: bool,
        end: int = 1,
        spans: int = 1,
        given: bool = False,
        variant: Graph | None = None,
        activations: bool = False,
    ) -> Step:
        """The step for so many rows, none at or past position `end`."""
        graph = variant or self._graph
        rows = next(count for count in self.row_counts if count >= rows)
        given = given or graph.needs_input
        one_span = spans == 1 and rows > FEW_ROWS
        kind = StepKind(graph, rows, self.resources.tiler.reach(end), logits, one_span, given, activations)
        if kind not in self._steps:
            self._steps[kind] = self._compile(kind)
        return self._steps[kind]

    def _compile(self, kind: StepKind) -> Step:
        try:
            lowering = self._lower(kind)
        except RecursionError:
            raise UnsupportedModelError("The model's ops nest too deeply for the GPU; use Backend.CPU().") from None
        ends = lowering.embeddings, lowering.output, lowering.activations
        own = [memory for memory in (*ends, *lowering.gathered.values()) if isinstance(memory, Scratch)]
        program = Program(self._arena, lowering.dispatches, kind.rows, own, self._options.compile_threads)
        embeddings, logits, activations = (memory and program.buffer(memory) for memory in ends)
        gathered = {table: program.buffer(memory) for table, memory in lowering.gathered.items()}
        sampler = Sampler(self._arena, self.resources, logits, kind.rows, kind.graph.output.size) if logits else None
        pooler = Pooler(self._arena, self.resources, logits, kind.graph.output.size)
        return Step(program, embeddings, gathered, logits, activations, sampler, pooler)

    def _lower(self, kind: StepKind) -> Lowering:
        graph, weights = kind.graph, self.resources.weights
        if (key := (graph, kind.activations)) not in self._patterns:
            self._patterns[key] = Patterns(
                *key, fuse=self._options.fuse, base=self._graph, rows_that_fit=weights.rows_that_fit
            )
        lower = functools.partial(Lowering, kind, self._patterns[key], self.resources)
        # Decoding and long prompts are where the time goes.
        if self._tuner and graph is self._graph and kind.rows in (1, self.row_counts[-1]):
            return self._tuner.lower(lower, weights.finish_uploads)
        return lower()

    def resize_slots(self, count: int) -> None:
        self.resources.slots.resize(count)
        self.reset()

    def reset(self) -> None:
        """Drops all that assumes which buffers the slots have, or what was last uploaded."""
        # Tuning runs on whatever rows are there, so they must name no slot that has gone.
        self._device.write(self.resources.step_rows.buffer, bytes(16 * self.row_counts[-1]))
        for step in self._steps.values():
            if step.sampler:
                step.sampler.forget_uploads()
            for program in [step.program, *(step.sampler.programs.values() if step.sampler else ())]:
                program.unbind(self.resources.slots.storage)

    def forget(self, variant: Graph) -> None:
        self._steps = {kind: step for kind, step in self._steps.items() if kind.graph is not variant}
        self._patterns = {key: patterns for key, patterns in self._patterns.items() if key[0] is not variant}
        self.resources.weights.release(set(variant.weights) - set(self._graph.weights))

    def close(self) -> None:
        self.resources.weights.close()
        self.resources.slots.close()
        self.resources.step_rows.buffer = None
        self._steps.clear()
        self._arena.close()
        # The driver frees memory only when it next sees that the GPU is idle.
        with contextlib.suppress(LiteRtLmError), self._device.typed_errors():
            self._device.fence()()
