"""Decides whose work runs next. It has no thread: whoever needs a token steps for everyone."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from litert_lm.backends.executor import Executor
from litert_lm.errors import ClosedError, DeviceError, LiteRtLmError
from litert_lm.graph import Graph
from litert_lm.runtime.closing import UntilClosed, release
from litert_lm.runtime.options import RuntimeOptions
from litert_lm.runtime.pipeline import Pipeline
from litert_lm.runtime.request import Owner, Request
from litert_lm.runtime.slots import Slots

_logger = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.05  # in case Ctrl-C stops the stepping thread before it wakes the others


class Scheduler:
    """Any thread may call any method. To cancel a request, set its `cancelled`, which is safe in a finaliser too."""

    executor = UntilClosed[Executor]()
    slots = UntilClosed[Slots]()
    pipeline = UntilClosed[Pipeline]()

    def __init__(self, executor: Executor, options: RuntimeOptions) -> None:
        self.executor = executor
        self.slots = Slots(
            executor, options.max_slots, share_prefixes=not options.is_benchmark, clear=options.clear_slots
        )
        self.pipeline = Pipeline(executor, self.slots, options)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._closed: str | None = None  # the reason
        self.untidy = False  # a session has ended since the slots were last looked at
        self._unused_variants: list[Graph] = []
        self._lock = threading.RLock()  # held while the executor is in use
        self._stepper: int | None = None  # the thread that holds it
        self._stepped = threading.Condition()
        self._sleepers = 0
        _schedulers.add(self)

    @property
    def is_open(self) -> bool:
        return not self._closed

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError(self._closed)

    def advance(self, requests: Sequence[Request]) -> None:
        """Returns when one of the requests has a token to read, or is over."""
        while True:
            self.check_open()
            ready = False
            for request in requests:
                if request.over:
                    ready = True
                    continue
                ready |= request.read < len(request.tokens)
                if request not in self._waiting and request not in self._running:  # the order that it moves in
                    self._waiting.append(request)
            if ready:
                return
            self._step_or_sleep()

    def run(self, request: Request) -> None:
        """Runs a request to its end."""
        try:
            while not request.over:
                request.read = len(request.tokens)
                self.advance((request,))
        except BaseException:
            request.cancelled = True
            raise
        if request.error:
            raise request.error

    def call(self, work: Callable[[], None]) -> None:
        """Runs `work` with the executor to itself, and recovers if it is interrupted."""
        try:
            with self._lock:
                self.check_open()
                try:
                    self._stepper = threading.get_ident()
                    work()
                except BaseException as error:
                    if not self._recover(error):
                        raise
                finally:
                    self._stepper = None
                    if self._closed:
                        self._free()
        finally:
            if self._sleepers:
                with self._stepped:
                    self._stepped.notify_all()

    def step(self) -> None:
        """Queues at most one decode step and one prefill chunk, and reads at most one step's tokens."""
        pipeline = self.pipeline
        if self._waiting:
            self._retire()
            self._admit()
        decoding, prefilling, depth = [], [], pipeline.depth
        for request in self._running:
            length = len(request.tokens)
            if request.cancelled or request.paused:
                continue
            if request.cursor < length - 1:
                prefilling.append(request)
            elif request.cursor + 1 < request.end:
                decoding.append(request)
                # The batch runs ahead only as far as all of it can, which keeps it in step.
                if request.mask is not None:
                    depth = min(depth, 2)
                elif request.forced or (request.speculator and request.speculator.wanted):
                    depth = 1
                elif length - request.start + 2 < depth:  # a first token does not wait for many steps to be queued
                    depth = length - request.start + 2
        if prefilling:
            depth = min(depth, 2)
        queues = bool(decoding) and len(pipeline.unread) < depth
        if queues:
            pipeline.decode(decoding if len(decoding) == 1 else self._next_batch(decoding))
        if prefilling:
            pipeline.prefill(prefilling)
        if pipeline.unread and (not queues or len(pipeline.unread) >= depth):
            pipeline.read()
        self._retire()
        if self._unused_variants or (self.untidy and not self._running and not self._waiting):
            self._shrink()

    def tidy(self, unused_variants: Sequence[Graph] = ()) -> None:
        """Returns the memory that closed sessions leave unused: now, or when the running requests have ended."""
        self._unused_variants += unused_variants
        self.untidy = True
        if self._stepper != threading.get_ident():  # a finaliser may close a session in the middle of a step
            with contextlib.suppress(DeviceError, ClosedError):  # closing a session never fails
                self.call(self._shrink)

    def finish(self, owner: Owner | None, deadline: float) -> None:
        """Steps until each request, of this owner if one is given, is over or paused, and the device is idle."""
        while any(
            not (request.over or request.paused) and owner in (None, request.owner)
            for request in [*self._waiting, *self._running]
        ):
            if time.monotonic() >= deadline:
                raise TimeoutError("The engine was still working when the timeout ran out.")
            self._step_or_sleep()
        self.call(self.executor.wait)

    def close(self) -> None:
        if not self._closed:
            self._closed = "The engine is closed."
            with self._lock:
                if self._stepper is None:  # else this is a signal handler or a finaliser, and the step frees as it ends
                    self._free()

    def _free(self) -> None:
        with contextlib.suppress(ClosedError):  # freed already
            executor, self._running, self._unused_variants = self.executor, [], []
            self._waiting.clear()
            release(self)
            executor.close()

    def _step_or_sleep(self) -> None:
        if self._stepper is None:
            self.call(self.step)
            return
        with self._stepped:
            self._sleepers += 1
            try:
                if self._stepper is not None:
                    self._stepped.wait(_RECHECK_SECONDS)
            finally:
                self._sleepers -= 1

    def _admit(self) -> None:
        """First come, first served."""
        while self._waiting:
            request = self._waiting[0]
            if not request.over:
                if self.slots.should_grow_for(request):
                    self.pipeline.drain()
                    self._retire()
                    self.slots.grow(len(self._waiting))
                if len(self._running) == len(self.slots.all):
                    paused = [other for other in self._running if other.paused]
                    if not paused:
                        return
                    self._release(paused[0])
                if not self.slots.acquire(request):
                    return
                self._running.append(request)
            self._waiting.popleft()
            self._retire()

    def _next_batch(self, decoding: list[Request]) -> list[Request]:
        """Those that can share a step with the first. The others go first next time."""
        kind = decoding[0].kind
        batch = [request for request in decoding if request.kind == kind][: self.executor.max_logit_rows]
        if len(batch) < len(decoding):
            self._running = [request for request in self._running if request not in batch] + batch
        return batch

    def _retire(self) -> None:
        for request in self._running:
            if request.end == request.start == request.cursor + 1:
                request.finish_reason = request.end_reason
            if request.over:
                self._release(request)

    def _release(self, request: Request) -> None:
        """An unfinished request queues again when its reader comes back."""
        request.drop_in_flight()
        self.slots.release(request)
        self._running = [other for other in self._running if other is not request]

    def _shrink(self) -> None:
        self._retire()
        while self._unused_variants:
            self.pipeline.drain()
            self.slots.forget_variant(self._unused_variants.pop())
        if not self._running:
            self.untidy = False
            if (count := self.slots.shrunk_count()) < len(self.slots.all):
                self.pipeline.drain()
                self.slots.shrink(count)

    def _recover(self, error: BaseException) -> bool:
        """Forgets all that the device held. Says whether the error was some requests' own, and so is handled."""
        involved, self.pipeline.involved = self.pipeline.involved, ()
        for request in involved:
            if isinstance(error, Exception) and len(involved) == 1:
                request.error = error
            elif isinstance(error, Exception):  # any one of them may be the cause, or the size of the step
                _logger.info("A shared step failed, so a request runs again alone: %r", error)
                request.alone = True
            elif request.constraint:  # it may or may not have seen the last token
                request.error = LiteRtLmError("Another caller was interrupted while running this request; try again.")
        running, self._running = self._running, []
        for request in running:
            generated = len(request.tokens) - request.start
            del request.log_probabilities[generated:], (request.logits or [])[generated:]
            if generated:
                request.check_finished()
            request.drop_in_flight()
        self.pipeline.unread.clear()
        with contextlib.suppress(Exception):  # a device that is lost for good says so on the next call
            self.executor.reset()
        self.slots.forget()
        return bool(involved) and isinstance(error, Exception)


def _disown_after_fork() -> None:
    for scheduler in _schedulers:
        scheduler._closed = "An engine cannot be used after a fork. Create one in this process, started with 'spawn'."
        scheduler._lock, scheduler._stepped = threading.RLock(), threading.Condition()


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
