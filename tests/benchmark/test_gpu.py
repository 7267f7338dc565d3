"""What the GPU measurements count and check. How fast anything is plays no part."""

import json
from dataclasses import replace

import numpy as np
import pytest

import litert_lm as lm
from litert_lm.backends.webgpu import WebGpuExecutor
from litert_lm.benchmark import Method, measure_ceilings, profile_model, run_workloads, workloads
from litert_lm.graph import ops
from litert_lm.loading import open_model
from litert_lm.loading.model import GraphOptions
from litert_lm.runtime import startup

ONCE = Method(dispatch_seconds=0, batch_seconds=0, warmups=0, samples=1, wake_seconds=0)
SMALL = [replace(each, rows=4, width=64) for each in workloads.WORKLOADS[1:]]


def test_profile_accounts_for_every_dispatch_and_weight(tiny_models, gpu_adapter):
    path = tiny_models / "llama_f32.litertlm"
    profile = profile_model(lm.Benchmark(path, lm.Backend.GPU()).settings, 4, ONCE)
    for step in profile.steps:
        assert sum(kernel.count for kernel in step.kernels) == step.whole.count == len(step.order)
        assert all(kernel.timing.seconds > 0 and kernel.timing.name in str(profile) for kernel in step.kernels)
    values = open_model(path).load_graph(GraphOptions(max_num_tokens=64)).values
    weights = [value.op.weight for value in values if isinstance(value.op, ops.Linear)]
    assert profile.steps[1].whole.operations == sum(2 * weight.rows * weight.columns for weight in weights)

    events = json.loads(json.dumps(profile.chrome_trace()))["traceEvents"]
    decode = [event for event in events if (event["ph"], event["pid"], event.get("tid")) == ("X", 2, 2)]
    assert [event["name"] for event in decode] == profile.steps[1].order
    assert np.diff([event["ts"] for event in decode]) == pytest.approx([event["dur"] for event in decode[:-1]])
    assert json.loads(json.dumps(profile.to_dict()))["adapter"]["name"] == gpu_adapter.name


def test_each_ceiling_is_measured_or_skipped(gpu_adapter):
    ceilings = measure_ceilings(ONCE)
    has_matrices = "chromium-experimental-subgroup-matrix" in gpu_adapter.features
    assert [each.name for each in ceilings.timings if each.skipped] == ["f16 subgroup matrix"] * (not has_matrices)
    assert len(ceilings.rates) == 4 + has_matrices and min(ceilings.rates.values()) > 0


def test_workloads_run_on_both_back_ends(gpu_adapter, monkeypatch):
    counts, close = [], WebGpuExecutor.close
    monkeypatch.setattr(
        WebGpuExecutor, "close", lambda self: (counts.append(self.dispatch_count(4, logits=True)), close(self))
    )
    report = run_workloads(SMALL)
    assert all(len(runs["cpu"]) == len(runs["gpu"]) == 11 for runs in report.seconds.values())
    assert counts == [1, 1, 3, 3] and gpu_adapter.name in str(report)


@pytest.mark.parametrize("error", [1e-2, np.nan])
def test_a_wrong_result_aborts(gpu_adapter, monkeypatch, error):
    read = WebGpuExecutor.read_logits
    monkeypatch.setattr(WebGpuExecutor, "read_logits", lambda self: read(self) + error)
    with pytest.raises(lm.NumericalError, match="map of 4M elements is wrong"):
        run_workloads(SMALL[1:2])


def test_without_an_adapter_the_cpu_is_still_timed(monkeypatch):
    def cpu_only(backend, *rest):
        if backend == "gpu":
            raise lm.NoAdapterError("none")
        return startup.create_executor(backend, *rest)

    monkeypatch.setattr(workloads, "create_executor", cpu_only)
    report = run_workloads(SMALL[:1])
    assert list(report.seconds["matmul 1024"]) == ["cpu"] and "| unavailable |" in str(report)
