"""Runs encoders' stages, each on an executor of its own that is made when it is first needed."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from litert_lm.backends.executor import Executor, ExecutorOptions, Span
from litert_lm.errors import ClosedError, NumericalError, UnsupportedError
from litert_lm.media.stage import STEP_ROWS, Input, Stage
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

    def run(self, stage: Stage, inputs: Iterable[Input]) -> Iterator[np.ndarray]:
        """Packs as many inputs into a step as fit. The caller works on one step's outputs while the next runs."""
        waiting: Iterable[np.ndarray] = ()
        for batch in _batches(inputs, stage.row_counts[-1]):
            self.check_open()
            lengths = [len(each) for each in batch]
            places = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
            pools = [pooling(first, length) for first, length in places for pooling in stage.poolings]
            with self._lock:
                executor = self.executor(stage)
                try:
                    executor.forward([packed(stage, batch)], logits=True)
                    read = executor.request_logits(pools)
                except BaseException:
                    executor.reset()
                    raise
            yield from waiting
            waiting = _outputs(read, [len(stage.poolings) or length for length in lengths])
        yield from waiting

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            with self._lock:
                while self._executors:
                    self._executors.popitem()[1].close()


def check_finite(output: np.ndarray) -> None:
    if not np.isfinite(output).all():
        raise NumericalError("An encoder's output is not finite. Check the model, or use FLOAT32 activations.")


def _batches(inputs: Iterable[Input], most_rows: int) -> Iterator[list[Input]]:
    batch: list[Input] = []
    rows = 0
    for each in inputs:
        if batch and rows + len(each) > most_rows:
            yield batch
            batch, rows = [], 0
        batch.append(each)
        rows += len(each)
    if batch:
        yield batch


def _outputs(read: Callable[[], np.ndarray], lengths: list[int]) -> Iterator[np.ndarray]:
    rows, start = read(), 0
    for length in lengths:
        yield rows[start : (start := start + length)]


def packed(stage: Stage, batch: Sequence[Input]) -> Span:
    """The inputs, end to end."""
    lengths = np.array([len(each) for each in batch])
    ends = lengths.cumsum()
    positions, first = np.arange(ends[-1]), np.repeat(ends - lengths, lengths)
    visible = np.stack([first, positions if stage.causal else np.repeat(ends - 1, lengths)], axis=1)
    if isinstance(batch[0], np.ndarray):
        return Span(0, 0, [0] * len(positions), np.concatenate(batch), visible)
    places = (positions - first)[:, None] if stage.graph.embeddings else None
    return Span(0, 0, list(itertools.chain.from_iterable(batch)), places, visible)
