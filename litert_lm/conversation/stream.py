"""A reply in progress."""

import collections
import inspect
import threading
import weakref
from collections.abc import Generator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Self

from litert_lm.errors import ClosedError, InvalidArgumentError
from litert_lm.messages import Message, Usage
from litert_lm.runtime import TextStream
from litert_lm.runtime.chunks import next_in_thread
from litert_lm.settings import FinishReason


@dataclass
class Progress:
    """What a reply's generator shares with its stream. It holds neither, so a dropped stream ends at once."""

    reply: Message | None = None  # the last round's, when that has ended
    source: TextStream | None = None
    is_live: bool = False  # begun and not ended
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        if source := self.source:
            source.request.cancelled = True


class ReplyStream:
    """The chunks of a reply, for `for` or `async for`. Nothing runs until it is read, and dropping it cancels it."""

    def __init__(
        self, chunks: Generator[Message, None, None], progress: Progress, lock: AbstractContextManager[Any]
    ) -> None:
        self._chunks, self._progress, self._lock = chunks, progress, lock
        self._unread: collections.deque[Message] = collections.deque()

    @property
    def message(self) -> Message | None:
        """The whole reply, once the stream has ended."""
        self._settle()
        return self._progress.reply

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.message is None else self.message.finish_reason

    @property
    def usage(self) -> Usage | None:
        return None if self.message is None else self.message.usage

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        with self._lock:
            return self._unread.popleft() if self._unread else next(self._chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        return await next_in_thread(self, self._progress.cancel)

    def close(self) -> None:
        """Ends the reply where it has been read to. The conversation keeps that much."""
        self._progress.cancel()
        with self._lock:
            if not self._is_running:
                self._chunks.close()

    def _settle(self) -> None:
        """A cancel only sets a flag. This ends the reply that has one, and keeps its last chunks for the reader."""
        if self._progress.cancelled and self._progress.is_live:
            with self._lock, suppress(ClosedError):
                if not self._is_running:
                    self._unread.extend(self._chunks)

    @property
    def _is_running(self) -> bool:
        """With the lock held, this means that the caller is one of the reply's own tools."""
        return inspect.getgeneratorstate(self._chunks) == inspect.GEN_RUNNING


class Turns:
    """Keeps a conversation's replies from overlapping."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while a reply's generator runs
        self._streams: weakref.WeakKeyDictionary[ReplyStream, None] = weakref.WeakKeyDictionary()

    def stream(self, chunks: Generator[Message, None, None], progress: Progress) -> ReplyStream:
        stream = ReplyStream(chunks, progress, self.lock)
        self._streams[stream] = None
        return stream

    def begin(self, progress: Progress) -> None:
        for stream in self._existing():
            if stream._progress.is_live:
                if stream._is_running:
                    raise InvalidArgumentError("A tool cannot send to the conversation that called it. Use a clone.")
                stream.close()
        progress.is_live = True

    def cancel(self) -> None:
        for stream in self._existing():
            stream._progress.cancel()

    def settle(self) -> None:
        for stream in self._existing():
            stream._settle()

    def _existing(self) -> list[ReplyStream]:
        # keyrefs is a snapshot, so another thread may add a stream meanwhile.
        return [stream for reference in self._streams.keyrefs() if (stream := reference())]
