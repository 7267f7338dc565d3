"""Waits, in blocking code, for a user's `async` function."""

import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_RECHECK_SECONDS = 0.02


def awaited(result: Any, loop: "AbstractEventLoop | None" = None, is_cancelled: Callable[[], bool] = bool) -> Any:
    """What a function gave, whether or not it is `async`. `loop` must be running in another thread.

    A cancel raises `futures.CancelledError`. That and Ctrl-C both cancel the function's task.
    """
    result = _collected(result) if inspect.isasyncgen(result) else result
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    with contextlib.nullcontext(loop) if loop else _own_loop() as running:
        future = asyncio.run_coroutine_threadsafe(result, running)
        try:
            while not future.done() and not is_cancelled():
                futures.wait([future], _RECHECK_SECONDS)
        finally:
            future.cancel()
        return future.result()


async def _collected(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


@contextlib.contextmanager
def _own_loop() -> Iterator["AbstractEventLoop"]:
    """In a new thread, because this one may be running an event loop already."""
    import asyncio

    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    threading.Thread(target=run, name="litert-lm tool", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
