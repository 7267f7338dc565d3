"""Times GPU work without trusting any one clock, and without handing a slow GPU a long submission."""

import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from litert_lm.backends.webgpu.timing import Reading

_OVERHEAD_PROBES = 3
_MOST_GROWTH = 4
_MOST_COMMANDS = 8192  # the GPU idles, and slows its clock, while the host encodes a batch
_CHECKED_SECONDS = 0.004  # below this, the wall clock is too rough to accuse a timestamp of being short
_MOST_STRIKES = 2
_THROTTLED = 1.1


class Clocks(Protocol):
    @property
    def features(self) -> Collection[str]: ...

    def run(self, commands: Sequence[Any], *, timestamps: bool) -> Reading: ...


@dataclass(frozen=True)
class Method:
    dispatch_seconds: float = 0.01  # what a job's work is ramped toward
    batch_seconds: float = 0.1  # what its repeats are sized toward
    warmups: int = 1
    samples: int = 10
    wake_seconds: float = 0.3  # an idle GPU needs this much work to reach its full clock


THOROUGH = Method()
QUICK = Method(dispatch_seconds=0.002, batch_seconds=0.002, warmups=0, samples=3)


@dataclass(frozen=True)
class Job:
    name: str
    commands: Callable[[int], Sequence[Any]]  # for an amount of work, from 1 to `most_work`
    most_work: int = 1
    needs: tuple[str, ...] = ()  # features; without them, `commands` is never called


@dataclass
class Timing:
    name: str
    work: int = 1
    samples: list[float] = field(default_factory=list)  # seconds for the job's commands, once
    clock: str = "timestamps"  # or "wall clock", if any sample came from that
    skipped: str = ""  # the reason

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples * (1 + (len(self.samples) < 2)), method="inclusive")
        return (high - low) / self.seconds

    @property
    def throttled(self) -> bool:
        """Whether all of the last third of the samples are clearly slower than the first third was."""
        third = len(self.samples) // 3
        return third > 1 and min(self.samples[-third:]) > _THROTTLED * statistics.median(self.samples[:third])

    @property
    def remarks(self) -> str:
        return ", ".join(["throttled"] * self.throttled + [self.clock] * (self.clock != "timestamps"))


class KernelTimer:
    def __init__(self, clocks: Clocks, method: Method = THOROUGH) -> None:
        self.method = method
        self.trusts_timestamps = "timestamp-query" in clocks.features
        self._clocks = clocks
        self._strikes = 0
        self.overhead_seconds = min(self._run([]).wall for _ in range(_OVERHEAD_PROBES))

    def measure(self, jobs: Sequence[Job]) -> list[Timing]:
        """Samples the jobs in turn, so that heat and other load touch them all alike."""
        timings = []
        batches: list[tuple[Timing, list[Any], int]] = []
        for job in jobs:
            timings.append(timing := Timing(job.name))
            if missing := [feature for feature in job.needs if feature not in self._clocks.features]:
                timing.skipped = f"needs {', '.join(missing)}"
                continue
            if not batches:
                self._wake(job)
            timing.work = self._ramp(job)
            commands = list(job.commands(timing.work))
            batches.append((timing, commands, self._repeats(commands)))
        for turn in range(-self.method.warmups, self.method.samples):
            for timing, commands, repeats in batches:
                seconds, trusted = self._seconds(commands * repeats)
                if turn >= 0:
                    timing.samples.append(seconds / repeats)
                    timing.clock = timing.clock if trusted else "wall clock"
        return timings

    def _run(self, commands: Sequence[Any]) -> Reading:
        return self._clocks.run(commands, timestamps=self.trusts_timestamps)

    def _seconds(self, commands: Sequence[Any]) -> tuple[float, bool]:
        """How long the GPU took, and whether timestamps said so."""
        wall, submitting, gpu = self._run(commands)
        if gpu is not None:
            waited = wall - submitting - self.overhead_seconds
            if 0 < gpu <= 1.05 * wall and (waited < _CHECKED_SECONDS or 2 * gpu >= waited):
                self._strikes = 0
                return gpu, True
            self._strikes += 1
            self.trusts_timestamps = self._strikes < _MOST_STRIKES
        return (wall - self.overhead_seconds if wall > 2 * self.overhead_seconds else wall / 2), False

    def _wake(self, job: Job) -> None:
        commands = list(job.commands(self._ramp(job)))
        batch, left = commands * self._repeats(commands), self.method.wake_seconds
        while left > 0:
            left -= self._run(batch).wall

    def _ramp(self, job: Job) -> int:
        """Growth is bounded, so a false reading overshoots by one step at most."""
        work = 1
        while work < job.most_work:
            seconds, _ = self._seconds(job.commands(work))
            wanted = min(int(work * min(self.method.dispatch_seconds / seconds, _MOST_GROWTH)), job.most_work)
            if wanted < 1.25 * work:
                break
            work = wanted
        return work

    def _repeats(self, commands: list[Any]) -> int:
        """By the wall clock, which can only make a batch too short. A false timestamp could make it far too long."""
        repeats, most = 1, max(1, _MOST_COMMANDS // len(commands))
        while True:
            wall = self._run(commands * repeats).wall
            wanted = min(max(repeats, int(repeats * self.method.batch_seconds / wall)), most)
            if wanted <= 2 * repeats:
                return wanted
            repeats = wanted
