"""Runs steps: it uploads their rows, submits their programs, and reads picks back."""

import functools
import logging
import operator
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from litert_lm.backends.executor import PICKED, Executor, ExecutorOptions, PendingPicks, Pick, Span
from litert_lm.backends.webgpu.compiler import Compiler, Step
from litert_lm.backends.webgpu.device import Device, open_device
from litert_lm.backends.webgpu.patterns import token_tables
from litert_lm.backends.webgpu.submissions import Submissions
from litert_lm.errors import OutOfMemoryError
from litert_lm.graph import Graph, Weight
from litert_lm.graph.pool import Pool

logger = logging.getLogger(__name__)

_ROW = struct.Struct("IIII")
_MAX_LOGIT_BYTES = 2**27
_PIECES_WHEN_IDLE = 3
_LARGE_TABLE_BYTES = 2**28
_MAX_PAIRED_BYTES = 2**30  # of weights. With more, a step is too long for the gap after its submission to matter
# A submission cannot be interrupted, and a long one trips the system's watchdog. These last tens of milliseconds.
_SUBMISSION_OPERATIONS = {"DiscreteGPU": 1e11, "CPU": float("inf")}
_SHORT_SUBMISSION_OPERATIONS = 2e10

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _LastStep(NamedTuple):
    """The last one, if it had logits."""

    step: Step
    rows: int
    spans: Sequence[Span]
    follows: bool  # the one before it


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
        self._waits = options.wait_after_submit or options.short_submissions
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
        weight_bytes = sum(weight.nbytes for weight in graph.weights if weight not in tables)
        self._pairs_steps = capabilities.kind == "DiscreteGPU" and weight_bytes <= _MAX_PAIRED_BYTES
        runs_ahead = not (self._waits or self._host_tables or capabilities.kind == "CPU")
        self.max_pending = 1 if not runs_ahead else 4 if self._pairs_steps else 3
        self._submission_operations = _SUBMISSION_OPERATIONS.get(capabilities.kind, _SHORT_SUBMISSION_OPERATIONS)
        if options.short_submissions:
            self._submission_operations = _SHORT_SUBMISSION_OPERATIONS / 4

    def _forget_steps(self) -> None:
        self._submissions = Submissions(self.device, waits=self._waits)
        self._last: _LastStep | None = None
        self._last_picks: Sequence[Pick] = ()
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
        rows, end = sum(len(span.tokens) for span in spans), max(span.start + len(span.tokens) for span in spans)
        given, submissions = spans[0].embeddings is not None, self._submissions
        step = self.compiler.step(
            rows, logits=logits, end=end, spans=len(spans), given=given, variant=variant, activations=activations
        )
        follows = self._follows_last_step(spans, step)
        self._last = _LastStep(step, rows, spans, follows) if logits else None
        if submissions.commands or not follows:
            submissions.flush()
        if follows and step.sampler:
            submissions.commands += step.sampler.advance().commands(rows)
        else:
            self._upload_rows(spans, step)

        commands, done = step.program.commands(rows), 0
        # An idle GPU starts on the first part of a step while the host encodes the rest.
        least_pieces = 1 if submissions.unread or self._waits else _PIECES_WHEN_IDLE
        for cut in step.program.cuts(self._submission_operations / rows, end, least_pieces):
            submissions.commands += commands[done:cut]
            submissions.flush()
            done = cut
        submissions.commands += commands[done:]
        if not logits:  # else a pick that follows goes in the same submission
            submissions.flush()

    def _upload_rows(self, spans: Sequence[Span], step: Step) -> None:
        self._weights.finish_uploads()
        for slot, start, tokens, _, _ in spans:
            skipped = int(tokens[0] == PICKED)
            if skipped < len(tokens):
                at = 4 * (slot * self.slots.history_stride + start + skipped)
                self.device.write(self.slots.history.buffer, np.array(tokens[skipped:], np.int32), at)
        self.device.write(self.compiler.resources.step_rows.buffer, b"".join(map(_describe_rows, spans)))
        if spans[0].embeddings is not None:
            embeddings = [span.embeddings for span in spans if span.embeddings is not None]
            self.device.write(step.embeddings, np.concatenate(embeddings, dtype=np.float32))
        for weight, buffer in step.gathered.items():
            ids = np.concatenate([span.tokens for span in spans]).clip(0, weight.rows - 1)
            self.device.write(buffer, np.ascontiguousarray(weight.take(ids).to_float32()))

    def _follows_last_step(self, spans: Sequence[Span], step: Step) -> bool:
        """Whether each row only takes the token picked for it, so that the GPU has all that the step needs."""
        last = self._last
        return (
            last is not None
            and last.step is step
            and not (step.embeddings or step.gathered)
            and len(spans) == len(last.spans) == last.rows
            and all(
                (span.slot, span.start, *span.tokens) == (before.slot, before.start + 1, PICKED)
                and span.visible is before.visible is None
                for span, before in zip(spans, last.spans, strict=True)
            )
        )

    @_typed_errors
    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        assert self._last
        sampler, rows, submissions = self._last.step.sampler, self._last.rows, self._submissions
        assert sampler and len(picks) == rows
        steady = self._last.follows and all(map(operator.is_, picks, self._last_picks))
        if not steady:
            submissions.release_held()  # it would see these picks' uploads
        # A second pick from this step has no `advance` before it, so it must not pair with this one.
        self._last, self._last_picks = self._last._replace(follows=False), tuple(picks)
        submissions.commands += sampler.prepare(picks).commands(rows)
        # Only a caller that runs four steps ahead gets pairs. The scheduler stays at three where they would hurt.
        return submissions.pick(sampler, rows, may_hold=steady and self._pairs_steps and submissions.unread > 2)

    def read_logits(self) -> np.ndarray:
        return self.request_logits()()

    @_typed_errors
    def request_logits(self, pools: Sequence[Pool] = ()) -> Callable[[], np.ndarray]:
        assert self._last
        step, rows, _, _ = self._last
        commands, buffer = step.pooler.prepare(pools) if pools else ([], step.logits)
        self._submissions.commands += commands
        return self._request(buffer, len(pools) or rows, self.graph.output.size)

    def read_activations(self) -> np.ndarray:
        assert self._last and self.graph.activations
        step, rows, _, _ = self._last
        return self._request(step.activations, rows, self.graph.activations.size)()

    @_typed_errors
    def _request(self, buffer: Any, rows: int, size: int) -> Callable[[], np.ndarray]:
        # Sizes go up in powers of two, so that the next step can mostly use the same staging buffer.
        nbytes = min(buffer.size, 1 << (4 * rows * size - 1).bit_length())
        staging = self._spare_staging.pop(nbytes, None) or self.device.staging_buffer(nbytes)
        read = self._submissions.flush_and_read(buffer, staging)

        def result() -> np.ndarray:
            with self.device.typed_errors():
                values = read().view(np.float32)[: rows * size].reshape(rows, size)
            self._spare_staging = {nbytes: staging}
            return values

        return result

    @_typed_errors
    def resize_slots(self, count: int) -> None:
        self._submissions.flush()
        self._last = None  # its rows may be cleared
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
