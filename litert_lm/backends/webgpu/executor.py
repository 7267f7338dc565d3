"""Runs steps: it finds or compiles the program for each, uploads the rows, and submits."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from litert_lm.backends.executor import PICKED, Executor, ExecutorOptions, PendingPicks, Pick, Picked, Span
from litert_lm.backends.webgpu.device import Device, open_device
from litert_lm.backends.webgpu.disk_cache import DiskCache
from litert_lm.backends.webgpu.dispatch import Scratch, Storage
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.lowering import Lowering, Resources, StepKind
from litert_lm.backends.webgpu.patterns import Patterns
from litert_lm.backends.webgpu.program import Arena, Program
from litert_lm.backends.webgpu.sampler import Sampler
from litert_lm.backends.webgpu.shaders import MAX_ROWS
from litert_lm.backends.webgpu.slots import Slots
from litert_lm.backends.webgpu.tiling import FEW_ROWS, Tiler
from litert_lm.backends.webgpu.tuning import Tuner
from litert_lm.backends.webgpu.weights import WeightStore
from litert_lm.errors import InvalidArgumentError, LiteRtLmError, OutOfMemoryError, UnsupportedModelError
from litert_lm.graph import Graph

_ROW = struct.Struct("IIII")
_MAX_LOGIT_BYTES = 2**26
_LEAST_TUNED_BYTES = 2**25
# A submission cannot be interrupted, and a long one trips the system's watchdog. These last tens of milliseconds.
_SUBMISSION_OPERATIONS = {"DiscreteGPU": 1e11, "CPU": float("inf")}
_SHORT_SUBMISSION_OPERATIONS = 2e10

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _typed_errors(
    method: Callable[Concatenate["WebGpuExecutor", _Parameters], _Result],
) -> Callable[Concatenate["WebGpuExecutor", _Parameters], _Result]:
    @functools.wraps(method)
    def guarded(self: "WebGpuExecutor", /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with self.device.typed_errors():
            return method(self, *args, **kwargs)

    return guarded


@dataclass(frozen=True)
class Step:
    """A program, with the memory that the host fills or reads."""

    program: Program
    embeddings: Any
    logits: Any
    sampler: Sampler | None


def _sights(start: int, visible: np.ndarray | None) -> Iterable[int]:
    """Each row's `sight`, as common.wgsl describes it."""
    if visible is None:
        return itertools.repeat(0)
    positions = start + np.arange(len(visible))
    behind = np.where(visible[:, 0] > 0, positions - visible[:, 0] + 1, 0)
    return (behind << 16 | visible[:, 1] - positions).tolist()


class WebGpuExecutor(Executor):
    def __init__(self, graph: Graph, options: ExecutorOptions, device: Device | None = None) -> None:
        super().__init__(graph, options)
        self.device = device or open_device(options.adapter_name)
        self.device_info = self.device.info
        cache = DiskCache(options.cache_dir) if options.cache_dir else None
        self._tuner = Tuner(self.device, cache, options.compile_threads) if cache and self._is_worth_tuning() else None
        tiler = Tiler(self.device.capabilities, options)
        tiler = replace(tiler, choose=self._tuner.choose) if self._tuner else tiler
        self._row_counts = tiler.row_counts(graph)
        if self._row_counts[-1] > MAX_ROWS:
            raise InvalidArgumentError(f"The GPU prefills at most {MAX_ROWS} rows at once, not {self._row_counts[-1]}.")
        self.max_rows = self._row_counts[-1]
        self.max_logit_rows = max(
            n for n in self._row_counts if n == 1 or 4 * n * graph.output.size <= _MAX_LOGIT_BYTES
        )
        self._waits = options.wait_after_submit or options.short_submissions
        self.max_pending = 1 if self._waits or self.device_info.is_software else 3
        self._submission_operations = _SUBMISSION_OPERATIONS.get(tiler.device.kind, _SHORT_SUBMISSION_OPERATIONS)
        if options.short_submissions:
            self._submission_operations = _SHORT_SUBMISSION_OPERATIONS / 4

        self._arena = Arena(self.device)
        self._weights = WeightStore(self.device, options)
        self.slots = Slots(self.device, graph, options, self.max_rows)
        self._resources = Resources(
            tiler, self._weights, self.slots, Storage(self.device.buffer(MAX_ROWS * _ROW.size, uniform=True)), cache
        )
        self._patterns: dict[Graph, Patterns] = {}
        self._steps: dict[StepKind, Step] = {}
        self._unsubmitted: list[Command] = []
        self._last_logits: tuple[Step, int] | None = None
        self._load()

    def _is_worth_tuning(self) -> bool:
        large = sum(weight.nbytes for weight in self.graph.weights) >= _LEAST_TUNED_BYTES
        return large and self.options.tuned and self.options.cache_tuning and not self.device_info.is_software

    def _load(self) -> None:
        try:
            self.resize_slots(1)
            self.prepare(1, logits=True)
            if self.options.wait_for_uploads:
                self.wait()
        except BaseException as error:
            self.close()
            if isinstance(error, OutOfMemoryError):
                raise OutOfMemoryError(
                    f"The model does not fit on {self.device_info.name}: its weights need "
                    f"{sum(weight.nbytes for weight in self.graph.weights):,} bytes, and a context of "
                    f"{self.options.capacity:,} tokens {self.slots.slot_bytes:,} more. Try quantization='int4', "
                    f"a lower max_num_tokens or Backend.CPU(). {error}"
                ) from error
            raise

    def step_for(
        self,
        rows: int,
        *,
        logits: bool,
        end: int = 1,
        spans: int = 1,
        given: bool = False,
        variant: Graph | None = None,
    ) -> Step:
        """The compiled step for so many rows, none at or past position `end`."""
        tiler, graph = self._resources.tiler, variant or self.graph
        rows = next(count for count in self._row_counts if count >= rows)
        given = given or (graph.embeddings is not None and not graph.embeddings.inputs)
        kind = StepKind(graph, rows, tiler.reach(end), logits, spans == 1 and rows > FEW_ROWS, given)
        if kind not in self._steps:
            self._steps[kind] = self._compile(kind)
        return self._steps[kind]

    def _compile(self, kind: StepKind) -> Step:
        if kind.graph not in self._patterns:
            fits = self._weights.rows_that_fit
            self._patterns[kind.graph] = Patterns(
                kind.graph, fuse=self.options.fuse, base=self.graph, rows_that_fit=fits
            )
        lower = functools.partial(Lowering, kind, self._patterns[kind.graph], self._resources)
        # Decoding and long prompts are where the time goes.
        tuner = self._tuner if kind.rows in (1, self.max_rows) and kind.graph is self.graph else None
        try:
            lowering = tuner.lower(lower, self._weights.finish_uploads) if tuner else lower()
        except RecursionError:
            raise UnsupportedModelError(
                "The model's ops are nested too deeply for the GPU; use Backend.CPU()."
            ) from None
        ends = lowering.embeddings, lowering.output
        own = [memory for memory in ends if isinstance(memory, Scratch)]
        program = Program(self._arena, lowering.dispatches, kind.rows, own, self.options.compile_threads)
        embeddings, logits = (memory and program.buffer(memory) for memory in ends)
        sampler = Sampler(self._arena, self._resources, logits, kind.rows, kind.graph.output.size) if logits else None
        return Step(program, embeddings, logits, sampler)

    @_typed_errors
    def prepare(self, rows: int, *, logits: bool) -> None:
        self.step_for(min(rows, self.max_logit_rows if logits else self.max_rows), logits=logits)

    def dispatch_count(self, rows: int, *, logits: bool) -> int:
        return len(self.step_for(rows, logits=logits).program.dispatches)

    @_typed_errors
    def forward(self, spans: Sequence[Span], *, logits: bool, variant: Graph | None = None) -> None:
        self._submit()  # it would see this step's uploads
        table, end = [], 0
        for slot, start, tokens, _, visible in spans:
            last = start + len(tokens) - 1
            for position, sight in zip(range(start, last + 1), _sights(start, visible), strict=False):
                table.append(_ROW.pack(slot, position, last - position, sight))
            end = max(end, last + 1)
            skipped = int(tokens[0] == PICKED)
            if skipped < len(tokens):
                at = 4 * (slot * self.slots.history_stride + start + skipped)
                self.device.write(self.slots.history.buffer, np.array(tokens[skipped:], np.int32), at)
        rows, given = len(table), spans[0].embeddings is not None
        step = self.step_for(rows, logits=logits, end=end, spans=len(spans), given=given, variant=variant)
        self._weights.finish_uploads()
        self.device.write(self._resources.step_rows.buffer, b"".join(table))
        if given:
            embeddings = [span.embeddings for span in spans if span.embeddings is not None]
            self.device.write(step.embeddings, np.concatenate(embeddings, dtype=np.float32))

        commands, done = step.program.commands(rows), 0
        for cut in step.program.cuts(self._submission_operations / rows):
            self._unsubmitted, done = commands[done:cut], cut
            self._submit()
        # A pick that follows goes in the same submission.
        self._unsubmitted = commands[done:]
        if logits:
            self._last_logits = step, rows
        else:
            self._submit()

    def _submit(self) -> None:
        commands, self._unsubmitted = self._unsubmitted, []
        if commands:
            self.device.submit(self.device.encode(commands))
            if self._waits:
                self.device.fence()()

    @_typed_errors
    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        assert self._last_logits
        step, rows = self._last_logits
        sampler = step.sampler
        assert sampler and len(picks) == rows
        commands, self._unsubmitted = self._unsubmitted + sampler.prepare(picks).commands(rows), []
        staging = sampler.staging.pop() if sampler.staging else self.device.staging_buffer(sampler.results.size)
        read = self.device.submit_and_read(self.device.encode(commands), sampler.results, staging)

        def result() -> list[Picked]:
            with self.device.typed_errors():
                self._submit()  # so that the GPU has work while the host waits
                picked = sampler.parse(read(), rows)
            sampler.staging.append(staging)
            return picked

        return result

    @_typed_errors
    def read_logits(self) -> np.ndarray:
        assert self._last_logits
        step, rows = self._last_logits
        self._submit()
        return self.device.read(step.logits, 4 * rows * self.graph.output.size).view(np.float32).reshape(rows, -1)

    @_typed_errors
    def resize_slots(self, count: int) -> None:
        self._submit()
        self.slots.resize(count)
        self.slot_count = count
        for step in self._steps.values():
            for program in [step.program, *(step.sampler.programs.values() if step.sampler else ())]:
                program.unbind()

    @_typed_errors
    def copy_slot(self, source: int, target: int, length: int) -> None:
        self._submit()
        self.slots.copy(source, target, length)

    @_typed_errors
    def clear_slot(self, slot: int) -> None:
        self._submit()
        self.slots.clear(slot)

    def can_resume(self, start: int, high_water: int) -> bool:
        return super().can_resume(start, high_water) and self.slots.rings_hold(start, high_water)

    def forget(self, variant: Graph) -> None:
        self.wait()
        self._steps = {kind: step for kind, step in self._steps.items() if kind.graph is not variant}
        self._patterns.pop(variant, None)
        self._weights.release(set(variant.weights) - set(self.graph.weights))

    @_typed_errors
    def wait(self) -> None:
        self._weights.finish_uploads()
        self._submit()
        self.device.fence()()

    def reset(self) -> None:
        self._unsubmitted, self._last_logits = [], None

    def close(self) -> None:
        self.reset()
        self._weights.close()
        self._steps.clear()
        self._arena.close()
        self.slots.close()
        # The driver frees memory only when it next sees that the GPU is idle.
        with contextlib.suppress(LiteRtLmError), self.device.typed_errors():
            self.device.fence()()
