"""Every kernel against numpy, over memory that is full of NaN."""

import numpy as np
import pytest

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.backends.webgpu import WebGpuExecutor
from litert_lm.backends.webgpu.dispatch import Scratch
from litert_lm.graph import Graph, build
from litert_lm.graph.pool import Pool
from tests.backends.op_cases import CASES
from tests.support.watchful import poison


def assert_exact(actual, expected, magnitude):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * min(np.std(expected), magnitude))


def assert_rounded(actual, expected):
    """Rounding an operand to 8 bits moves a row by about 0.6% of its length, and a case does that twice at most."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.02


def check(device, case, **options):
    graph = case.graph()
    options = ExecutorOptions(capacity=sum(case.steps), prefill_rows=(4, 16, 72), **options)
    cpu, gpu = CpuExecutor(graph, options), WebGpuExecutor(graph, options, device)
    for executor in (cpu, gpu):
        executor.resize_slots(2)
    for storage in [*gpu.slots.caches.values(), *gpu.slots.states.values()]:
        poison(device, storage.buffer)

    rng, start = np.random.default_rng(1), 0
    for rows in case.steps:
        program = gpu.compiler.step(rows, logits=True).program
        scratch = {
            memory for dispatch in program.dispatches for memory in dispatch.bound if isinstance(memory, Scratch)
        }
        for buffer in set(map(program.buffer, scratch)):
            poison(device, buffer)
        span = Span(
            1, start, rng.integers(0, 23, rows).tolist(), case.magnitude * rng.standard_normal((rows, case.width))
        )
        if case.blocks:
            firsts = start + np.arange(rows) // case.blocks * case.blocks
            span = span._replace(visible=np.stack([firsts, np.minimum(firsts + case.blocks, start + rows) - 1], 1))
        for executor in (cpu, gpu):
            executor.forward([span], logits=True)
        if case.shortcuts and not options.exact:
            assert_rounded(gpu.read_logits(), cpu.read_logits())
        else:
            assert_exact(gpu.read_logits(), cpu.read_logits(), case.magnitude)
        start += rows
    gpu.close()


def test_chains_cost_no_dispatch(device):
    """Projections, attention, output, gate, down, and the last sum."""
    graph = next(case for case in CASES if case.name == "chains").graph()
    assert WebGpuExecutor(graph, ExecutorOptions(capacity=8), device).dispatch_count(1, logits=True) == 6


def test_mixed_k_types_share_a_dispatch(device):
    """The gate, the stack, and the concatenation."""
    graph = next(case for case in CASES if case.name == "mixed-k-types").graph()
    assert WebGpuExecutor(graph, ExecutorOptions(capacity=8), device).dispatch_count(1, logits=True) == 3


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@named(CASES)
def test_float32(device, case):
    check(device, case, exact=True)


@named([case for case in CASES if case.shortcuts])
def test_default_precision(device, case):
    check(device, case)


@named([case for case in CASES if case.name in ("gate-halves", "norms-aligned", "attention-ring", "movement")])
def test_unfused(device, case):
    check(device, case, exact=True, fuse=False)


@pytest.mark.parametrize("width", [7, 132])
def test_pools(device, width):
    x = build.given((width,))
    graph, options = Graph(build.add(x, x), x), ExecutorOptions(capacity=16, prefill_rows=(16,))
    given = np.random.default_rng(0).standard_normal((11, width))
    rows = 2 * given
    expected = {
        Pool(10, 1): rows[10],
        Pool(2, 5, 0.2): rows[2:7].mean(axis=0),
        Pool(0, 11, largest=True): rows.max(axis=0),
        Pool(7, 4, 0.1, slope=0.1): np.average(rows[7:], axis=0, weights=[1, 2, 3, 4]),
    }
    for executor in (CpuExecutor(graph, options), WebGpuExecutor(graph, options, device)):
        reads = []
        for count in (1, 4, 2):  # the second needs more room, while the first is unread
            executor.forward([Span(0, 0, [0] * 11, given)], logits=True)
            reads.append((count, executor.request_logits(list(expected)[:count])))
        for count, read in reads:
            np.testing.assert_allclose(read(), list(expected.values())[:count], atol=1e-5)
