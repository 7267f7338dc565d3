"""Every kernel against numpy, over memory that is full of NaN."""

import functools
import itertools

import numpy as np
import pytest

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.backends.webgpu import WebGpuExecutor
from litert_lm.backends.webgpu.adapters import best_adapter
from litert_lm.backends.webgpu.dispatch import Scratch
from litert_lm.graph import Graph, KvCache, build
from litert_lm.graph.pool import Pool
from tests.backends.op_cases import CASES, Case, attend
from tests.support.scoring import THOROUGH
from tests.support.subgroups import DeviceWithSubgroups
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


@pytest.mark.parametrize("rows", [1, 16, 72])
def test_every_visible_key_counts_and_no_other(device, rows):
    size, length, window = 16, 90, 70
    given = build.given((3 * size,))
    q, k, v = (build.reshape(build.narrow(given, part * size, size), (1, size)) for part in range(3))
    mixed = build.attention(q, build.cache_write(KvCache(1, size, window), k, v), size**-0.5)
    graph, options = (
        Graph(build.reshape(mixed, (size,)), given),
        ExecutorOptions(capacity=length, prefill_rows=(16, 72)),
    )
    gpu, inputs = WebGpuExecutor(graph, options, device), np.random.default_rng(0).standard_normal((length, 3 * size))

    def last_output(inputs):
        for start, end in itertools.pairwise([0, (length - rows) // 2, length - rows, length]):
            gpu.forward([Span(0, start, [0] * (end - start), inputs[start:end])], logits=end == length)
        return gpu.read_logits()[-1]

    usual, counted = last_output(inputs), []
    for position in range(length):
        changed = inputs.copy()
        changed[position, size : 2 * size] = 3 * inputs[-1, :size]  # the last query's best match
        counted.append(bool(np.abs(last_output(changed) - usual).max() > 0.01))
    assert counted == [False] * (length - window) + [True] * window


@pytest.mark.parametrize(("side", "size"), [(8, 32), (8, 64), *[(16, 16), (16, 64), (16, 128)] * THOROUGH])
def test_matrix_kernels_with_other_subgroups(gpu_adapter, side, size):
    """No other kernel uses subgroups. The larger matrices take 20 seconds each to compile on a software adapter."""
    device = DeviceWithSubgroups(*best_adapter("wgpu"), side, size)
    if 4 * size > device.capabilities.max_threads:
        pytest.skip("The adapter's workgroups are too small.")
    body = functools.partial(attend, heads=2, cache_heads=1, size=24, window=40)
    check(device, Case("matrices", 40, body, (60,), shortcuts=True))
    assert device.emulated == {"matmul_matrix", *["attend_matrix"] * (side * side >= 2 * size)}
