"""A reply in progress."""

import collections
import contextvars
import functools
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from litert_lm.conversation.coroutines import RECHECK_SECONDS
from litert_lm.conversation.rounds import Round
from litert_lm.errors import ClosedError, InvalidArgumentError
from litert_lm.messages import Message, Usage
from litert_lm.runtime.chunks import next_in_thread
from litert_lm.settings import FinishReason

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_SECONDS_TO_LEAVE_A_TOOL = 0.25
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
        message, progress = self.message, self._progress
        if progress.cancelled and (message is None or progress.is_live):
            return FinishReason.CANCELLED
        return None if message is None else message.finish_reason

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
        with self._turns.held_to_end(self._progress), suppress(ValueError):  # it is running, and will see the cancel
            self._chunks.close()

    def _read(self, loop: "AbstractEventLoop | None") -> Message:
        has_ended = inspect.getgeneratorstate(self._chunks) == inspect.GEN_CLOSED
        with nullcontext() if has_ended else self._turns.held():
            self._progress.loop = loop
            return self._unread.popleft() if self._unread else next(self._chunks)

    def _settle(self) -> None:
        """A cancel only sets a flag. This ends the reply that has one, and keeps its last chunks for the reader."""
        if self._progress.cancelled and self._progress.is_live:
            with self._turns.held_to_end(self._progress), suppress(ClosedError):
                if not self._is_running:
                    self._unread.extend(self._chunks)

    @property
    def _is_running(self) -> bool:
        """With the lock held, this means that the caller is one of the reply's own tools."""
        return inspect.getgeneratorstate(self._chunks) == inspect.GEN_RUNNING


class Turns:
    """Keeps a conversation's replies from overlapping."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tool_run: object | None = None
        self._streams: weakref.WeakKeyDictionary[ReplyStream, None] = weakref.WeakKeyDictionary()

    def stream(self, chunks: Generator[Message, None, None], progress: Progress) -> ReplyStream:
        stream = ReplyStream(chunks, progress, self)
        self._streams[stream] = None
        return stream

    def held(self) -> AbstractContextManager[Any]:
        """The lock that is held while a reply's generator runs. The reply's own tools count as holding it."""
        if self._tool_run in _tool_runs.get():
            return nullcontext()
        # asyncio is slow to import, and until it has been there is no loop.
        running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
        if not (loop := running_loop and running_loop()):
            return self._lock

        def make_way() -> bool:
            """This wait blocks an event loop, which an older reply's tool may be waiting for."""
            for progress in self._live() if self._tool_run else ():
                if progress.loop is loop:
                    progress.cancel()
            return True

        return self._held_while(make_way)

    def held_to_end(self, progress: Progress) -> AbstractContextManager[Any]:
        """For a cancelled reply. It gives up on a tool that goes on: that may be waiting for this thread."""
        if not progress.is_live or self._tool_run in _tool_runs.get():
            return nullcontext()
        deadline = time.monotonic() + _SECONDS_TO_LEAVE_A_TOOL
        return self._held_while(lambda: progress.is_live and (not self._tool_run or time.monotonic() < deadline))

    @contextmanager
    def _held_while(self, keeps_waiting: Callable[[], bool]) -> Iterator[None]:
        is_held = False
        try:
            while not (is_held := self._lock.acquire(timeout=RECHECK_SECONDS)) and keeps_waiting():
                pass
            yield
        finally:
            if is_held:
                self._lock.release()

    @contextmanager
    def running_tools(self) -> Iterator[None]:
        token = _tool_runs.set((*_tool_runs.get(), run := object()))
        try:
            self._tool_run = run
            yield
        finally:
            self._tool_run = None
            _tool_runs.reset(token)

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
