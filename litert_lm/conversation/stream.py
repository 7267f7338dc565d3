"""A reply in progress."""

import collections
import contextvars
import functools
import inspect
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from litert_lm.conversation.rounds import Round
from litert_lm.errors import ClosedError, InvalidArgumentError
from litert_lm.messages import Message, Usage
from litert_lm.runtime.chunks import next_in_thread
from litert_lm.settings import FinishReason

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The runs of tools that this code is inside. An async tool inherits it, though it is on another thread.
_tool_runs: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("tool_runs", default=())


@dataclass
class Progress:
    """What a reply's generator shares with its stream. It holds neither, so a dropped stream ends at once."""

    reply: Message | None = None  # the last round's, when that has ended
    round: Round | None = None  # while the model is generating
    loop: "AbstractEventLoop | None" = None  # while it is read with `async for`
    is_live: bool = False  # begun and not ended
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        if current := self.round:
            current.source.request.cancelled = True


class ReplyStream:
    """The chunks of a reply, for `for` or `async for`. Nothing runs until it is read, and dropping it cancels it."""

    def __init__(self, chunks: Generator[Message, None, None], progress: Progress, turns: "Turns") -> None:
        self._chunks, self._progress, self._turns = chunks, progress, turns
        self._unread: collections.deque[Message] = collections.deque()

    @property
    def message(self) -> Message | None:
        """The whole reply, once the stream has ended."""
        self._settle()
        return self._progress.reply

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.message is not None:
            return self.message.finish_reason
        return FinishReason.CANCELLED if self._progress.cancelled else None

    @property
    def usage(self) -> Usage | None:
        return None if self.message is None else self.message.usage

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        return self._read(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        import asyncio

        read = functools.partial(self._read, asyncio.get_running_loop())
        return await next_in_thread(iter(read, None), self._progress.cancel)

    def close(self) -> None:
        """Ends the reply where it has been read to. The conversation keeps that much."""
        self._progress.cancel()
        if not self._is_in_tools:
            with self._turns.held():
                if not self._is_running:
                    self._chunks.close()

    def _read(self, loop: "AbstractEventLoop | None") -> Message:
        if inspect.getgeneratorstate(self._chunks) == inspect.GEN_CREATED:
            self._turns.make_way()
        with self._turns.held():
            self._progress.loop = loop
            return self._unread.popleft() if self._unread else next(self._chunks)

    def _settle(self) -> None:
        """A cancel only sets a flag. This ends the reply that has one, and keeps its last chunks for the reader."""
        if self._progress.cancelled and self._progress.is_live and not self._is_in_tools:
            with self._turns.held(), suppress(ClosedError):
                if not self._is_running:
                    self._unread.extend(self._chunks)

    @property
    def _is_in_tools(self) -> bool:
        """A tool may take long, or may itself be waiting for this thread. After a cancel, no other begins."""
        return self._progress.is_live and self._turns.tool_run is not None

    @property
    def _is_running(self) -> bool:
        """With the lock held, this means that the caller is inside the reply: one of its tools, or a signal handler."""
        return inspect.getgeneratorstate(self._chunks) == inspect.GEN_RUNNING


class Turns:
    """Keeps a conversation's replies from overlapping."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.tool_run: object | None = None
        self._streams: weakref.WeakKeyDictionary[ReplyStream, None] = weakref.WeakKeyDictionary()

    def stream(self, chunks: Generator[Message, None, None], progress: Progress) -> ReplyStream:
        stream = ReplyStream(chunks, progress, self)
        self._streams[stream] = None
        return stream

    def held(self) -> AbstractContextManager[Any]:
        """The lock that is held while a reply's generator runs. The reply's own tools count as holding it."""
        return nullcontext() if self.tool_run in _tool_runs.get() else self._lock

    @contextmanager
    def running_tools(self) -> Iterator[None]:
        token = _tool_runs.set((*_tool_runs.get(), run := object()))
        try:
            self.tool_run = run
            yield
        finally:
            self.tool_run = None
            _tool_runs.reset(token)

    def make_way(self) -> None:
        """Before a new reply waits for the lock. An older one's async tool may need the loop that this will block."""
        if self.tool_run not in _tool_runs.get():
            for progress in self._live():
                if progress.loop:
                    progress.cancel()

    def current_round(self) -> Round | None:
        return next((progress.round for progress in self._live()), None)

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

    def _live(self) -> list[Progress]:
        return [stream._progress for stream in self._existing() if stream._progress.is_live]

    def _existing(self) -> list[ReplyStream]:
        # keyrefs is a snapshot, so another thread may add a stream meanwhile.
        return [stream for reference in self._streams.keyrefs() if (stream := reference())]
