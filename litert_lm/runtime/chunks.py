"""What a `*_async` method returns."""

import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from litert_lm.runtime.stream import TextStream
from litert_lm.settings import FinishReason

_T = TypeVar("_T")


@functools.cache
def _readers(process: int) -> ThreadPoolExecutor:
    """Readers wait for tools, which may need the loop's own threads, or further readers. A fork has none of them."""
    return ThreadPoolExecutor(sys.maxsize, "litert-lm reader")


async def next_in_thread(iterator: Iterator[_T], cancel: Callable[[], None]) -> _T:
    """`__anext__` for a blocking iterator that never yields None."""
    import asyncio

    context, read = contextvars.copy_context(), lambda: next(iterator, None)
    try:
        item = await asyncio.wrap_future(_readers(os.getpid()).submit(context.run, read))
    except asyncio.CancelledError:
        cancel()
        raise
    if item is None:
        raise StopAsyncIteration
    return item


class Chunks(Generic[_T]):
    """A reply in pieces, for `for` or `async for`. Nothing runs until it is read, and dropping it ends the reply."""

    def __init__(self, chunks: Iterator[_T], streams: Sequence[TextStream]) -> None:
        self._chunks = chunks
        self._streams = streams

    @property
    def finish_reason(self) -> FinishReason | None:
        """Of the first candidate, once it has ended."""
        return self._streams[0].finish_reason

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        return next(self._chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        return await next_in_thread(self._chunks, self.close)

    def close(self) -> None:
        """Ends the reply where it has been read to."""
        for stream in self._streams:
            stream.close()
