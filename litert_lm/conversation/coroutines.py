"""Waits, in blocking code, for a user's `async` function."""

import contextlib
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

RECHECK_SECONDS = 0.02
_ABANDONED_SECONDS = 2  # that a loop has stood still; the process could not exit while this waited for it


def awaited(result: Any, loop: "AbstractEventLoop | None" = None, is_cancelled: Callable[[], bool] = bool) -> Any:
    """What a function gave, whether or not it is `async`. `loop` must be running in another thread.

    A cancel raises `futures.CancelledError`. That and Ctrl-C both cancel the function's task.
    """
    result = _collected(result) if inspect.isasyncgen(result) else result
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    with contextlib.ExitStack() as on_leaving:
        future = asyncio.run_coroutine_threadsafe(result, loop or on_leaving.enter_context(_own_loop()))
        if loop:
            on_leaving.callback(future.cancel)
        last_ran = time.monotonic()
        while not (future.done() or is_cancelled()) and time.monotonic() - last_ran < _ABANDONED_SECONDS:
            futures.wait([future], RECHECK_SECONDS)
            if not loop or loop.is_running():
                last_ran = time.monotonic()
    future.cancel()
    return future.result()


async def _collected(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


@contextlib.contextmanager
def _own_loop() -> Iterator["AbstractEventLoop"]:
    """In a new thread, because this one may be running an event loop already. Leaving it cancels its tasks."""
    import asyncio

    loop = asyncio.new_event_loop()

    def run() -> None:
        # The task's future carries a SystemExit to the caller.
        with contextlib.suppress(SystemExit), asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    thread = threading.Thread(target=run, name="litert-lm tool", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        with contextlib.suppress(RuntimeError):  # sys.exit has closed it already
            loop.call_soon_threadsafe(loop.stop)
        thread.join()
