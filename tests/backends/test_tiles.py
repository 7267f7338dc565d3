"""Any tile that tuning may pick, on any device, stays within its limits and its buffers."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.backends.webgpu import WebGpuExecutor, compiler
from litert_lm.backends.webgpu.adapters import best_adapter
from litert_lm.backends.webgpu.program import Arena
from litert_lm.backends.webgpu.tiling import Tiler
from litert_lm.errors import ModelFormatError
from litert_lm.graph import Graph, build
from tests.backends.op_cases import CASES, INT4, attend
from tests.backends.test_kernels import check
from tests.fuzz import graphs
from tests.support.watchful import WatchfulDevice, plan_apart, poison


@pytest.fixture
def watchful(gpu_adapter):
    return WatchfulDevice(*best_adapter("wgpu"))


def test_a_random_graph(watchful):
    graphs.check(watchful, seed=1)


@pytest.mark.parametrize("index", range(5))
def test_each_tile_of_a_feed_forward_for_one_row(watchful, monkeypatch, index):
    watchful.pretend(kind="DiscreteGPU")
    monkeypatch.setattr(compiler, "Tiler", functools.partial(Tiler, choose=lambda _, tiles: tiles[index % len(tiles)]))
    case = next(case for case in CASES if case.name == "feed-forward-int4-64-offsets")
    check(watchful, dataclasses.replace(case, steps=(1,)))
    assert watchful.take_stray() is None


def test_a_stray_index_would_be_noticed(watchful, monkeypatch):
    monkeypatch.setattr(Arena, "plan", lambda arena, dispatches, rows, own: plan_apart(arena, dispatches, 1, own))
    graph = Graph(build.embed(INT4(np.random.default_rng(0), 5, 32), build.token()))
    executor = WebGpuExecutor(graph, ExecutorOptions(capacity=4), watchful)
    executor.forward([Span(0, 0, [1, 2])], logits=True)
    executor.wait()
    assert watchful.take_stray() == "output in embed"


@pytest.mark.parametrize("name", ["embed-int2", "embed-int4-64-offsets", "embed-int8"])
def test_codes_as_decoded_under_fast_math(watchful, name):
    watchful.pretend(fast_math=True)
    check(watchful, next(case for case in CASES if case.name == name), exact=True)


def test_a_row_never_reads_its_own_stale_cache_entry(watchful):
    """With heads of 96, a round of 64 positions loads 70 values."""
    x = build.given((4,))
    graph = Graph(attend(np.random.default_rng(0), x, heads=8, cache_heads=8, size=96, norms=True), x)
    options = ExecutorOptions(capacity=72, exact=True, prefill_rows=(4,))
    gpu, cpu = WebGpuExecutor(graph, options, watchful), CpuExecutor(graph, options)
    poison(watchful, gpu.slots.caches[graph.caches[0]].buffer)
    for position, row in enumerate(np.random.default_rng(1).standard_normal((72, 1, 4))):
        for executor in (gpu, cpu):
            executor.forward([Span(0, position, [0], row)], logits=True)
        np.testing.assert_allclose(gpu.read_logits(), cpu.read_logits(), atol=1e-4)


def test_a_weight_whose_arrays_disagree_is_refused():
    weight = INT4(np.random.default_rng(0), 4, 96)
    scales = weight.scales
    changes = [{"scales": wrong} for wrong in (scales[:3], scales[:, :2], scales.astype(np.float64), None)]
    changes += [{"offsets": scales[:, :1]}, {"data": weight.data[:, :40]}, {"data": weight.data[:0]}]
    uses = [lambda wrong: build.linear(build.given((96,)), wrong), lambda wrong: build.embed(wrong, build.token())]
    for change, use in itertools.product(changes, uses):
        with pytest.raises(ModelFormatError, match="storage"):
            use(dataclasses.replace(weight, **change))
