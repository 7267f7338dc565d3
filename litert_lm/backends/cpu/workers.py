"""The threads of one executor. numpy calls and compiled kernels both release the interpreter's lock."""

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
_Tasks: TypeAlias = "queue.SimpleQueue[Callable[[], object] | None]"


class Workers:
    """The caller always takes part, and work is claimed piece by piece. So a helper that starts late delays nothing."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks: _Tasks = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self.close = weakref.finalize(self, _dismiss, self._tasks, self._helpers)

    def offer(self, task: Callable[[], object], threads: int) -> None:
        """Has helpers run `task`, so that up to `threads` are at work with the caller. It must not raise."""
        wanted = min(threads, self.count) - 1
        while len(self._helpers) < wanted:
            self._helpers.append(threading.Thread(target=_serve, args=[self._tasks], name="litert_lm-cpu", daemon=True))
            self._helpers[-1].start()
        for _ in range(wanted):
            self._tasks.put(task)

    def each(self, work: Callable[[_T], object], pieces: Sequence[_T]) -> None:
        if self.count == 1 or len(pieces) == 1:
            for piece in pieces:
                work(piece)
            return
        unclaimed, context = iter(pieces), contextvars.copy_context()  # numpy keeps its error state there
        outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def claim() -> None:
            for piece in unclaimed:
                try:
                    context.copy().run(work, piece)
                    outcomes.put(None)
                except Exception as error:
                    outcomes.put(error)

        self.offer(claim, len(pieces))
        claim()
        for error in filter(None, [outcomes.get() for _ in pieces]):
            raise error


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # it holds arrays, and a mapped file


def _dismiss(tasks: _Tasks, helpers: list[threading.Thread]) -> None:
    for _ in helpers:
        tasks.put(None)
