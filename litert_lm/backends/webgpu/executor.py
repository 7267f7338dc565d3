"""Runs steps: it uploads their rows, submits their programs, and reads picks back."""

import functools
import logging
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from litert_lm.backends.executor import PICKED, Executor, ExecutorOptions, PendingPicks, Pick, Picked, Span
from litert_lm.backends.webgpu.adapters import open_device
from litert_lm.backends.webgpu.compiler import Compiler, Step
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.patterns import token_tables
from litert_lm.backends.webgpu.submissions import Submissions
from litert_lm.errors import OutOfMemoryError
from litert_lm.graph import Graph, Weight
from litert_lm.graph.pool import Pool

logger = logging.getLogger(__name__)

_ROW = struct.Struct("IIII")
_MAX_LOGIT_BYTES = 2**27
_LARGE_TABLE_BYTES = 2**28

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


def _describe_rows(span: Span) -> bytes:
    """Each as a `Row` of common.wgsl."""
    count = len(span.tokens)
    if count == 1 and span.visible is None:  # decoding, where numpy's overhead would show
        return _ROW.pack(span.slot, span.start, 0, 0)
    positions = np.arange(span.start, span.start + count)
    first, last = (0, positions) if span.visible is None else span.visible.T
    sights = np.where(first > 0, positions - first + 1, 0) << 16 | last - positions
    return (
        np.stack([np.full(count, span.slot), positions, positions[-1] - positions, sights], 1).astype("<u4").tobytes()
    )


class WebGpuExecutor(Executor):
    def __init__(self, graph: Graph, options: ExecutorOptions, device: Device | None = None) -> None:
        super().__init__(graph, options)
        self.device = device or open_device(options.adapter_name)
        self.device_info = self.device.info
        self._submissions = Submissions(self.device, options)
        self._forget_steps()
        capabilities = self.device.capabilities

        # A large table of which a step reads one row can stay in the file. That stops the host from running ahead, so
        # a GPU with memory of its own takes the table if it can.
        tables = token_tables(graph)
        spare = tables if sum(table.nbytes for table in tables) >= _LARGE_TABLE_BYTES else frozenset()
        self._host_tables = frozenset() if capabilities.kind == "DiscreteGPU" else spare
        try:
            self._load(self._host_tables)
        except OutOfMemoryError:
            if self._host_tables == spare:
                raise
            logger.info("The model's lookup tables do not fit on the GPU, so the host reads them.")
            self._load(spare)

        counts, logit_bytes = self.compiler.row_counts, min(_MAX_LOGIT_BYTES, capabilities.max_buffer_bytes)
        self.max_rows = counts[-1]
        self.max_logit_rows = max(rows for rows in counts if rows == 1 or 4 * rows * graph.output.size <= logit_bytes)
        self.max_pending = 1 if self._submissions.waits or self._host_tables or capabilities.kind == "CPU" else 3

    def _forget_steps(self) -> None:
        self._submissions.reset()
        self._last_logits: tuple[Step, int] | None = None
        self._spare_staging: dict[int, Any] = {}  # by size

    def _load(self, host_tables: frozenset[Weight]) -> None:
        self._host_tables = host_tables
        self.compiler = Compiler(self.device, self.graph, self.options, host_tables)
        self.slots, self._weights = self.compiler.resources.slots, self.compiler.resources.weights
        try:
            self.resize_slots(1)
            with self.device.typed_errors():
                self.compiler.step(1, logits=True)
            if self.options.wait_for_uploads:
                self.wait()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            self.close()
            if isinstance(error, OutOfMemoryError):
                needed = sum(weight.nbytes for weight in self.graph.weights if weight not in host_tables)
                raise OutOfMemoryError(
                    f"The model does not fit on {self.device_info.name}: its weights need {needed:,} bytes, and a "
                    f"context of {self.options.capacity:,} tokens {self.slots.slot_bytes:,} more. Try "
                    f"quantization='int4', a lower max_num_tokens or Backend.CPU(). {error}"
                ) from error
            raise

    @_typed_errors
    def prepare(self, rows: int, *, logits: bool, variant: Graph | None = None, activations: bool = False) -> None:
        rows = min(rows, self.max_logit_rows if logits else self.max_rows)
        self.compiler.step(rows, logits=logits, variant=variant, activations=activations)

    def dispatch_count(self, rows: int, *, logits: bool) -> int:
        return len(self.compiler.step(rows, logits=logits).program.dispatches)

    @_typed_errors
    def forward(
        self, spans: Sequence[Span], *, logits: bool, variant: Graph | None = None, activations: bool = False
    ) -> None:
        self._submissions.flush()  # it would see this step's uploads
        rows = end = 0
        for slot, start, tokens, _, _ in spans:
            rows, end = rows + len(tokens), max(end, start + len(tokens))
            skipped = int(tokens[0] == PICKED)
            if skipped < len(tokens):
                at = 4 * (slot * self.slots.history_stride + start + skipped)
                self.device.write(self.slots.history.buffer, np.array(tokens[skipped:], np.int32), at)
        given = spans[0].embeddings is not None
        step = self.compiler.step(
            rows, logits=logits, end=end, spans=len(spans), given=given, variant=variant, activations=activations
        )
        self._weights.finish_uploads()
        self.device.write(self.compiler.resources.step_rows.buffer, b"".join(map(_describe_rows, spans)))
        if given:
            embeddings = [span.embeddings for span in spans if span.embeddings is not None]
            self.device.write(step.embeddings, np.concatenate(embeddings, dtype=np.float32))
        for weight, buffer in step.gathered.items():
            ids = np.concatenate([span.tokens for span in spans]).clip(0, weight.rows - 1)
            self.device.write(buffer, np.ascontiguousarray(weight.take(ids).to_float32()))

        self._submissions.add_step(step.program, rows, end)
        if logits:
            self._last_logits = step, rows
        else:
            self._submissions.flush()

    @_typed_errors
    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        assert self._last_logits
        step, rows = self._last_logits
        sampler = step.sampler
        assert sampler and len(picks) == rows
        commands = sampler.prepare(picks).commands(rows)
        staging = sampler.staging.pop() if sampler.staging else self.device.staging_buffer(sampler.results.size)
        read = self._submissions.read(commands, sampler.results, staging)

        def result() -> list[Picked]:
            picked = sampler.parse(read(), rows)
            sampler.staging.append(staging)
            return picked

        return result

    def read_logits(self) -> np.ndarray:
        return self.request_logits()()

    @_typed_errors
    def request_logits(self, pools: Sequence[Pool] = ()) -> Callable[[], np.ndarray]:
        assert self._last_logits
        step, rows = self._last_logits
        commands, buffer = step.pooler.prepare(pools) if pools else ([], step.logits)
        return self._request(buffer, len(pools) or rows, self.graph.output.size, commands)

    def read_activations(self) -> np.ndarray:
        assert self._last_logits and self.graph.activations
        step, rows = self._last_logits
        return self._request(step.activations, rows, self.graph.activations.size)()

    @_typed_errors
    def _request(self, buffer: Any, rows: int, size: int, commands: Sequence[Command] = ()) -> Callable[[], np.ndarray]:
        # Sizes go up in powers of two, so that the next step can mostly use the same staging buffer.
        nbytes = min(buffer.size, 1 << (4 * rows * size - 1).bit_length())
        staging = self._spare_staging.pop(nbytes, None) or self.device.staging_buffer(nbytes)
        read = self._submissions.read(commands, buffer, staging)

        def result() -> np.ndarray:
            values = read().view(np.float32)[: rows * size].reshape(rows, size)
            self._spare_staging = {nbytes: staging}
            return values

        return result

    @_typed_errors
    def resize_slots(self, count: int) -> None:
        self._submissions.flush()
        self._submissions.forget_last_step()
        self.compiler.resize_slots(count)
        self.slot_count = count

    @_typed_errors
    def copy_slot(self, source: int, target: int, length: int) -> None:
        self._submissions.flush()
        self.slots.copy(source, target, length)

    @_typed_errors
    def clear_slot(self, slot: int) -> None:
        self._submissions.flush()
        self.slots.clear(slot)

    def can_resume(self, start: int, high_water: int) -> bool:
        return super().can_resume(start, high_water) and self.slots.rings_hold(start, high_water)

    def forget(self, variant: Graph) -> None:
        self.wait()
        self._submissions.forget_last_step()
        self.compiler.forget(variant)

    @_typed_errors
    def wait(self) -> None:
        self._weights.finish_uploads()
        self._submissions.flush()
        self.device.fence()()

    @_typed_errors
    def reset(self) -> None:
        self._forget_steps()
        self.slot_count = self.slots.count
        self.compiler.reset()

    def close(self) -> None:
        self._forget_steps()
        self.compiler.close()
