"""A CPU executor that behaves like a device: it runs ahead, has ring caches, checks its contract and fails on cue."""

import collections

import litert_lm as lm
from litert_lm.backends import webgpu
from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import DeviceInfo
from litert_lm.runtime import startup

RING_SLACK = 24


class StrictExecutor(CpuExecutor):
    def __init__(self, graph, options):
        self.calls = []  # (method, detail), where a forward's detail is its spans
        self.faults = {}  # method -> [calls to let through, exception]
        self.slots_that_fit = 1000
        self.most_unread = 0
        self._unread = collections.deque()
        self._high_water = collections.defaultdict(int)
        super().__init__(graph, options)
        self.max_pending = 6
        self.max_logit_rows = min(self.max_rows, 16)
        self._has_ring = options.ring_caches and any(cache.window for cache in graph.caches)

    def _note(self, method, detail=None):
        self.calls.append((method, detail))
        if fault := self.faults.get(method):
            fault[0] -= 1
            if fault[0] < 0:
                raise self.faults.pop(method)[1]

    def details(self, method):
        return [detail for name, detail in self.calls if name == method]

    def rows(self, method):
        """Of each "prefill" or "decode" step."""
        return [sum(len(span.tokens) for span in spans) for spans in self.details(method)]

    def can_resume(self, start, high_water):
        overwritten = self._has_ring and start and high_water - start > RING_SLACK
        return super().can_resume(start, high_water) and not overwritten

    def forward(self, spans, *, logits, **keywords):
        assert 0 < sum(len(span.tokens) for span in spans) <= (self.max_logit_rows if logits else self.max_rows)
        assert len({span.slot for span in spans}) == len(spans)
        assert len({span.embeddings is None for span in spans}) == 1
        for span in spans:
            end = span.start + len(span.tokens)
            assert span.start <= len(self._slots[span.slot].tokens) and end <= self.options.capacity
            assert self.can_resume(span.start, self._high_water[span.slot])
            assert len(span.tokens) == 1 or not self.graph.goes_row_by_row
            self._high_water[span.slot] = max(end, self._high_water[span.slot] if span.start else 0)
        super().forward(spans, logits=logits, **keywords)
        self._note("decode" if logits else "prefill", spans)

    def pick(self, picks):
        self._note("pick", picks)
        pending = super().pick(picks)
        self._unread.append(pending)
        self.most_unread = max(self.most_unread, len(self._unread))
        assert len(self._unread) <= self.max_pending

        def read():
            assert self._unread.popleft() is pending
            self._note("read")
            return pending()

        return read

    def read_logits(self):
        self._note("read_logits")
        return super().read_logits()

    def resize_slots(self, count):
        assert not self._unread
        if count > self.slots_that_fit:
            raise lm.OutOfMemoryError("The slots do not fit.")
        self._note("resize_slots", count)
        super().resize_slots(count)

    def copy_slot(self, source, target, length):
        self._note("copy_slot", length)
        self._high_water[target] = self._high_water[source]
        super().copy_slot(source, target, length)

    def clear_slot(self, slot):
        self._note("clear_slot")
        super().clear_slot(slot)

    def forget(self, variant):
        self._note("forget")
        super().forget(variant)

    def prepare(self, rows, *, logits, **keywords):
        self._note("prepare", (rows, logits))

    def wait(self):
        self._note("wait")

    def reset(self):
        self._note("reset")
        self._unread.clear()
        self._slots = [self._empty_slot() for _ in self._slots]


def use_strict_executor(monkeypatch, adapter=None):
    """Every engine then runs on a StrictExecutor, whichever back end it names."""
    monkeypatch.setattr(startup, "create_executor", lambda backend, graph, options: StrictExecutor(graph, options))
    monkeypatch.setattr(webgpu, "find_adapter", lambda name: adapter or DeviceInfo("Test GPU", "gpu", "none"))


def executor_of(engine):
    return engine._runtime.scheduler.executor
