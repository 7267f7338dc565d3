"""The timer's logic, on a fake clock. A command is (a job's name, the seconds that it takes)."""

from itertools import pairwise

import pytest

from litert_lm.backends.webgpu.timing import Reading
from litert_lm.benchmark import Job, KernelTimer, Method, Timing

OVERHEAD = 0.0002
AWAKE = Method(wake_seconds=0)


class FakeClocks:
    def __init__(self, stamp=lambda seconds: seconds, features=("timestamp-query",), slowdown=lambda now: 1, host=0.0):
        self.features, self.stamp, self.slowdown, self.host = features, stamp, slowdown, host
        self.now, self.runs = 0.0, []

    def run(self, commands, *, timestamps):
        seconds = sum(each for _, each in commands) * self.slowdown(self.now)
        submitting = self.host * len(commands)
        self.now += OVERHEAD + submitting + seconds
        self.runs.append((commands, seconds))
        return Reading(OVERHEAD + submitting + seconds, submitting, self.stamp(seconds) if timestamps else None)


def job(seconds, name="job", **fields):
    return Job(name, lambda work: [(name, work * seconds)], **fields)


def measure(clocks, *jobs, method=AWAKE):
    return KernelTimer(clocks, method).measure(jobs)


def test_work_ramps_to_the_target_and_batches_fill_theirs():
    clocks = FakeClocks()
    (timing,) = measure(clocks, job(1e-6, most_work=10**6))
    dispatches = [commands[0][1] for commands, _ in clocks.runs if commands]
    assert all(later <= 4.001 * earlier for earlier, later in pairwise(dispatches))
    assert timing.seconds == pytest.approx(timing.work * 1e-6) and 0.008 <= timing.seconds <= 0.01
    assert all(0.05 <= seconds <= 0.1 for _, seconds in clocks.runs[-10:])
    assert (len(timing.samples), timing.spread, timing.remarks) == (10, 0, "")


def test_work_stays_within_its_limits():
    slow, fast = measure(FakeClocks(), job(0.5, most_work=100), job(1e-6, most_work=100))
    assert (slow.work, fast.work) == (1, 100)


def test_without_timestamps_the_overhead_is_taken_off_the_wall_clock():
    (timing,) = measure(FakeClocks(features=()), job(0.003))
    assert timing.seconds == pytest.approx(0.003) and timing.remarks == "wall clock"


@pytest.mark.parametrize("factor", [0, -1, 1 / 40, 40])
def test_false_timestamps_are_dropped_and_never_make_a_long_submission(factor):
    clocks = FakeClocks(lambda seconds: factor * seconds)
    timer = KernelTimer(clocks, AWAKE)
    (timing,) = timer.measure([job(1e-6, most_work=10**9)])
    assert not timer.trusts_timestamps and timing.seconds == pytest.approx(timing.work * 1e-6)
    assert max(seconds for _, seconds in clocks.runs) <= 0.1


@pytest.mark.parametrize(("false", "trusted"), [({8}, True), ({8, 10, 12}, True), ({8, 9}, False)])
def test_only_two_false_readings_in_a_row_end_the_trust(false, trusted):
    clocks = FakeClocks(lambda seconds: seconds / 10 if len(clocks.runs) in false else seconds)
    timer = KernelTimer(clocks, AWAKE)
    (timing,) = timer.measure([job(0.01)])
    assert timer.trusts_timestamps == trusted
    assert timing.samples == pytest.approx([0.01] * 10)


def test_a_slow_driver_call_does_not_discredit_timestamps():
    (timing,) = measure(FakeClocks(host=1e-5), job(2e-6))
    assert timing.seconds == pytest.approx(2e-6) and timing.clock == "timestamps"


def test_jobs_are_sampled_in_turn():
    clocks = FakeClocks()
    measure(clocks, job(0.01, "a"), job(0.02, "b"))
    assert [commands[0][0] for commands, _ in clocks.runs[-22:]] == ["a", "b"] * 11


def test_a_job_that_needs_a_missing_feature_is_never_built():
    skipped, timed = measure(FakeClocks(), Job("f16", pytest.fail, needs=("shader-f16",)), job(0.01))
    assert (skipped.skipped, skipped.samples, len(timed.samples)) == ("needs shader-f16", [], 10)


def test_an_idle_gpu_is_woken_first():
    clocks = FakeClocks(slowdown=lambda now: 6 if now < 0.3 else 1)
    (timing,) = measure(clocks, job(1e-4), method=Method(batch_seconds=0.002, warmups=0, samples=3))
    assert timing.seconds == pytest.approx(1e-4)


def test_throttling_is_a_lasting_slowdown():
    (timing,) = measure(FakeClocks(slowdown=lambda now: 1 + now / 2), job(0.01))
    assert timing.remarks == "throttled" and timing.spread > 0.1
    assert not Timing("one outlier", samples=[1.0] * 9 + [5.0]).throttled
