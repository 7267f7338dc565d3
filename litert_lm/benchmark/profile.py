"""Where a real step's time goes on the GPU, kernel by kernel.

A timestamp around each dispatch would take longer than many of them do. So all the dispatches that share a label are
timed back to back, which also walks through every layer's weights as a real step does.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from litert_lm.backends.executor import DeviceInfo, Pick, Span
from litert_lm.backends.webgpu import WebGpuExecutor
from litert_lm.backends.webgpu.dispatch import Dispatch
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.timing import Stopwatch
from litert_lm.benchmark.ceilings import Ceilings, measure_ceilings
from litert_lm.benchmark.tables import figure, markdown_table
from litert_lm.benchmark.timer import THOROUGH, Job, KernelTimer, Method, Timing
from litert_lm.errors import InvalidArgumentError, UnsupportedError
from litert_lm.runtime import Runtime
from litert_lm.settings import EngineSettings
from litert_lm.settings.checks import check_integer


@dataclass(frozen=True)
class KernelProfile:
    """Totals for the dispatches of one step that share a label."""

    timing: Timing
    count: int
    weight_bytes: int
    operations: int

    @property
    def gigabytes_per_second(self) -> float:
        return self.weight_bytes / self.timing.seconds / 1e9

    @property
    def teraops_per_second(self) -> float:
        return self.operations / self.timing.seconds / 1e12


@dataclass(frozen=True)
class StepProfile:
    name: str
    whole: KernelProfile
    kernels: list[KernelProfile]  # slowest first
    order: list[str]  # each dispatch's label
    host_seconds: float  # to encode and submit the step

    def markdown(self, ceilings: Ceilings | None = None) -> str:
        rates = ceilings.rates if ceilings else {}
        most_operations = max((rate for name, rate in rates.items() if name.startswith(("f", "int"))), default=None)
        total = sum(kernel.timing.seconds for kernel in self.kernels)
        rows = [
            [
                kernel.timing.name,
                kernel.count,
                1e6 * kernel.timing.seconds / kernel.count,
                1e6 * kernel.timing.seconds,
                f"{kernel.timing.seconds / total:.1%}",
                _beside(kernel.gigabytes_per_second, rates.get("memory read")),
                _beside(kernel.teraops_per_second, most_operations),
                f"{kernel.timing.spread:.1%} {kernel.timing.remarks}".strip(),
            ]
            for kernel in [*self.kernels, self.whole]
        ]
        header = ["Kernel", "Count", "Each, µs", "In all, µs", "Share", "GB/s", "TOP/s", "Spread"]
        times = (
            f"{figure(1e6 * self.whole.timing.seconds)} µs on the GPU, {figure(1e6 * self.host_seconds)} on the host"
        )
        return f"{self.name}: {times}\n\n{markdown_table(header, rows)}"

    __str__ = markdown


def _beside(rate: float, ceiling: float | None) -> str | None:
    return figure(rate) + (f" ({rate / ceiling:.0%})" if ceiling else "") if rate else None


@dataclass(frozen=True)
class Profile:
    adapter: DeviceInfo
    steps: list[StepProfile]
    ceilings: Ceilings

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        steps = (step.markdown(self.ceilings) for step in self.steps)
        return "\n\n".join([f"{self.adapter.name} ({self.adapter.api})", str(self.ceilings), *steps])

    def chrome_trace(self) -> dict[str, Any]:
        """For Perfetto or chrome://tracing. Each dispatch is drawn in order, at the mean time of its label."""
        events: list[dict[str, Any]] = []
        for process, step in enumerate(self.steps, 1):
            events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": step.name}})
            each = {kernel.timing.name: kernel.timing.seconds / kernel.count for kernel in step.kernels}
            tracks = {"Host": [("encode and submit", step.host_seconds)], "GPU": [(n, each[n]) for n in step.order]}
            now = 0.0
            for thread, (track, spans) in enumerate(tracks.items(), 1):
                where = {"pid": process, "tid": thread}
                events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **where})
                for name, seconds in spans:
                    events.append({"ph": "X", "name": name, "ts": now, "dur": 1e6 * seconds, **where})
                    now += 1e6 * seconds
        return {"traceEvents": events}


def profile_model(settings: EngineSettings, prompt_tokens: int = 1024, method: Method = THOROUGH) -> Profile:
    """Profiles the last step that prefills a prompt of this length, and the decode step after it."""
    check_integer("prompt_tokens", prompt_tokens, 1)
    runtime = Runtime(settings)
    try:
        executor = runtime.scheduler.executor
        if not isinstance(executor, WebGpuExecutor):
            raise UnsupportedError("A profile is of GPU kernels, so it needs Backend.GPU().")
        if prompt_tokens >= runtime.capacity:
            raise InvalidArgumentError(f"A prompt of {prompt_tokens} needs max_num_tokens above {runtime.capacity}.")
        rows = 1 if executor.graph.goes_row_by_row else min(prompt_tokens, executor.max_rows)
        last = prompt_tokens - rows
        for start in range(0, last, rows):
            executor.forward([_span(executor, 0, start, min(rows, last - start))], logits=False)
        steps = [
            profile_step(executor, rows, last, logits=False, method=method),
            profile_step(executor, 1, prompt_tokens, logits=True, method=method),
        ]
    finally:
        runtime.close()
    return Profile(executor.device_info, steps, measure_ceilings(method, executor.device))


def profile_step(
    executor: WebGpuExecutor, rows: int, start: int, *, logits: bool, slots: int = 1, method: Method = THOROUGH
) -> StepProfile:
    """Profiles `rows` rows from position `start` in each of the first `slots` slots, whose contents are lost."""
    spans = [_span(executor, slot, start, rows) for slot in range(slots)]
    total = rows * slots
    picks = [Pick()] * total if logits else []
    _host_seconds(executor, spans, picks)  # compiles, and leaves the step's inputs in place
    step = executor.compiler.step(total, logits=logits, end=start + rows, spans=slots)
    programs = [step.program, *([step.sampler.prepare(picks)] if step.sampler else [])]
    launches = [pair for each in programs for pair in zip(each.dispatches, each.commands(total), strict=True)]
    # Last first, because scratch memory is reused: a kernel's input lasts only until an earlier kernel runs again.
    groups: dict[str, list[tuple[Dispatch, Command]]] = {"whole step": launches}
    for launch in reversed(launches):
        groups.setdefault(launch[0].label, []).insert(0, launch)

    timer = KernelTimer(Stopwatch(executor.device), method)
    timings = timer.measure([Job(label, _commands_of(group)) for label, group in groups.items()])
    whole, *kernels = (
        KernelProfile(
            timing,
            len(group),
            sum(dispatch.weight_bytes for dispatch, _ in group),
            total * sum(dispatch.operations_per_row for dispatch, _ in group),
        )
        for timing, group in zip(timings, groups.values(), strict=True)
    )
    return StepProfile(
        f"{'Decode' if logits else 'Prefill'} of {total} row{'s' * (total > 1)} from position {start}",
        whole,
        sorted(kernels, key=lambda kernel: -kernel.timing.seconds),
        [dispatch.label for dispatch, _ in launches],
        statistics.median(_host_seconds(executor, spans, picks) for _ in range(method.samples)),
    )


def _commands_of(group: list[tuple[Dispatch, Command]]) -> Callable[[int], list[Command]]:
    return lambda _: [command for _, command in group]


def _span(executor: WebGpuExecutor, slot: int, start: int, rows: int) -> Span:
    return Span(slot, start, [7919 * position % executor.graph.output.size for position in range(start, start + rows)])


def _host_seconds(executor: WebGpuExecutor, spans: Sequence[Span], picks: Sequence[Pick]) -> float:
    """Runs the step, and leaves out the wait for it."""
    began = time.perf_counter()
    executor.forward(spans, logits=bool(picks))
    read = executor.pick(picks) if picks else list
    queued = time.perf_counter()
    executor.wait()
    finished = time.perf_counter()
    read()
    return queued - began + time.perf_counter() - finished
