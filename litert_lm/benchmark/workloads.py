"""Plain numerical workloads, on the CPU and on WebGPU, through the graph and the kernels that models use."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from litert_lm.backends.executor import DeviceInfo, Executor, ExecutorOptions, Span
from litert_lm.benchmark.tables import markdown_table
from litert_lm.errors import NoAdapterError, NumericalError
from litert_lm.graph import Graph, Value, Weight, build
from litert_lm.runtime.startup import create_executor

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    width: int
    compute: Callable[[Value], Value]
    fuse: bool = True
    reads_back: bool = True  # otherwise a run ends by reading four bytes


def _matmul(x: Value) -> Value:
    return build.linear(x, Weight.of_floats(np.random.default_rng(0).random((x.size, x.size), np.float32)))


def _chain(x: Value) -> Value:
    return build.mul(build.add(build.mul(x, 2.0), 3.0), 1.5)


WORKLOADS = (
    Workload("matmul 512", 512, 512, _matmul),
    Workload("matmul 1024", 1024, 1024, _matmul),
    Workload("map of 4M elements", 1024, 4096, lambda x: build.add(build.mul(x, 2.0), 1.0)),
    Workload("chain of 3 kernels", 1024, 4096, _chain, fuse=False),
    Workload("chain of 3 kernels, no readback", 1024, 4096, _chain, fuse=False, reads_back=False),
)


@dataclass(frozen=True)
class WorkloadReport:
    adapter: DeviceInfo | None
    seconds: dict[str, dict[str, list[float]]]  # workload -> back end -> runs

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = []
        for name, runs in self.seconds.items():
            cpu, gpu = (1000 * statistics.median(runs[each]) if each in runs else None for each in ("cpu", "gpu"))
            rows.append([name, cpu, gpu or "unavailable", f"{cpu / gpu:.2f}x" if cpu and gpu else None])
        adapter = f"{self.adapter.name} ({self.adapter.api})" if self.adapter else "unavailable"
        return f"WebGPU: {adapter}\n\n" + markdown_table(["Workload", "CPU, ms", "WebGPU, ms", "Speed-up"], rows)


def check_result(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    """A wrong kernel's time means nothing."""
    tolerance = _TOLERANCE * np.maximum(1, abs(expected)) if expected.dtype.kind == "f" else 0
    if len(wrong := np.flatnonzero(~(abs(actual.astype(np.float64) - expected) <= tolerance))):
        at = wrong[0]
        raise NumericalError(
            f"{name} is wrong on the GPU, so it was not timed: element {at} is {actual.flat[at]}, and the CPU gives "
            f"{expected.flat[at]}. Update the GPU's driver, or use Backend.CPU()."
        )


def run_workloads(workloads: Sequence[Workload] = WORKLOADS, runs: int = 11, warmups: int = 3) -> WorkloadReport:
    """Each run is timed by the wall clock, from uploading its input to reading back."""
    adapter, seconds = None, {}
    for workload in workloads:
        x = build.given((workload.width,))
        graph = Graph(workload.compute(x), x)
        options = ExecutorOptions(workload.rows, (workload.rows,), exact=True, fuse=workload.fuse)
        # Two inputs alternate, so that no driver can skip a run as a repeat.
        inputs = np.random.default_rng(1).random((2, workload.rows, workload.width), np.float32)
        with contextlib.ExitStack() as stack:
            executors = {}
            for backend in ("cpu", "gpu"):
                with contextlib.suppress(NoAdapterError):
                    executors[backend] = stack.enter_context(
                        contextlib.closing(create_executor(backend, graph, options))
                    )
            if gpu := executors.get("gpu"):
                adapter = gpu.device_info
                for rows in inputs:
                    check_result(workload.name, _run(gpu, rows), _run(executors["cpu"], rows))
            seconds[workload.name] = {
                backend: [_time(executor, inputs[run % 2], workload) for run in range(warmups + runs)][warmups:]
                for backend, executor in executors.items()
            }
    return WorkloadReport(adapter, seconds)


def _start(executor: Executor, rows: np.ndarray) -> None:
    executor.forward([Span(0, 0, [0] * len(rows), rows)], logits=True)


def _run(executor: Executor, rows: np.ndarray) -> np.ndarray:
    _start(executor, rows)
    return executor.read_logits()


def _time(executor: Executor, rows: np.ndarray, workload: Workload) -> float:
    finish = executor.read_logits if workload.reads_back else executor.wait
    began = time.perf_counter()
    _start(executor, rows)
    finish()
    return time.perf_counter() - began
