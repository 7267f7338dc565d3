"""Runs encoders' stages, each on an executor of its own that is made when it is first needed."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from litert_lm.backends.executor import Executor, ExecutorOptions, Span
from litert_lm.errors import ClosedError, NumericalError, UnsupportedError
from litert_lm.media.stage import STEP_ROWS, Stage
from litert_lm.runtime.startup import create_executor


class Encoders:
    """Any thread may use it."""

    def __init__(self, backend: str, options: ExecutorOptions) -> None:
        self.backend = backend
        self._options = options
        self._executors: dict[Stage, Executor] = {}
        self._lock = threading.RLock()
        self._process: int | None = os.getpid()

    def check_open(self) -> None:
        if self._process is None:
            raise ClosedError("The engine is closed.")
        if self._process != os.getpid():
            raise ClosedError("An engine cannot be used after a fork. Create one in this process.")

    def executor(self, stage: Stage) -> Executor:
        self.check_open()
        with self._lock:
            self.check_open()
            if stage not in self._executors:
                most = stage.row_counts[-1]
                if self.backend == "gpu" and most > STEP_ROWS:
                    raise UnsupportedError(
                        f"This encoder takes {most} patches at once, and the GPU runs {STEP_ROWS}. "
                        "Lower the budget of tokens for an image, or set vision_backend to Backend.CPU()."
                    )
                options = replace(self._options, capacity=most, prefill_rows=stage.row_counts)
                self._executors[stage] = create_executor(self.backend, stage.graph, options)
            return self._executors[stage]

    def run(self, stage: Stage, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Packs as many inputs into a step as fit."""
        outputs: list[np.ndarray] = []
        unread: deque[tuple[Callable[[], np.ndarray], np.ndarray]] = deque()

        def read() -> None:
            result, lengths = unread.popleft()
            if not np.isfinite(rows := result()).all():
                raise NumericalError("An encoder's output is not finite. Check the model, or use FLOAT32 activations.")
            outputs.extend(np.split(rows, lengths.cumsum()[:-1]))

        for batch in _batches(inputs, stage.row_counts[-1]):
            lengths = np.array([len(rows) for rows in batch])
            self.check_open()
            with self._lock:
                executor = self.executor(stage)
                try:
                    executor.forward([packed(np.concatenate(batch), lengths, stage.causal)], logits=True)
                    unread.append((executor.request_logits(), lengths))
                except BaseException:
                    executor.reset()
                    raise
            if len(unread) > 1:  # while the device runs this step
                read()
        if unread:
            read()
        return outputs

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            with self._lock:
                while self._executors:
                    self._executors.popitem()[1].close()


def _batches(inputs: Sequence[np.ndarray], most_rows: int) -> Iterator[Sequence[np.ndarray]]:
    first = rows = 0
    for index, each in enumerate(inputs):
        if rows + len(each) > most_rows:
            yield inputs[first:index]
            first, rows = index, 0
        rows += len(each)
    if rows:
        yield inputs[first:]


def packed(rows: np.ndarray, lengths: np.ndarray, causal: bool) -> Span:
    """Inputs of these lengths, end to end."""
    ends = lengths.cumsum()
    last = np.arange(len(rows)) if causal else np.repeat(ends - 1, lengths)
    visible = np.stack([np.repeat(ends - lengths, lengths), last], axis=1)
    if rows.ndim == 1:
        return Span(0, 0, rows.tolist(), None, visible)
    return Span(0, 0, [0] * len(rows), rows, visible)
