"""The most that an adapter does of each thing that the kernels need."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from litert_lm.backends.webgpu.adapters import open_device
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Command, Dawn
from litert_lm.backends.webgpu.shaders import kernel
from litert_lm.backends.webgpu.timing import Stopwatch
from litert_lm.benchmark.tables import markdown_table
from litert_lm.benchmark.timer import THOROUGH, Job, KernelTimer, Method, Timing
from litert_lm.benchmark.workloads import check_result

_THREADS, _CHAINS, _ROUNDS, _READS = 256, 8, 1024, 64
_MOST_GROUPS = 65535
_READ_BYTES = 2**29  # far more than any cache holds


class _Tile(NamedTuple):
    side: int
    subgroup_size: int


class _Case(NamedTuple):
    amount: int  # of bytes or operations, in one workgroup
    source: np.ndarray
    expected: np.ndarray
    parameters: dict[str, Any]


def _empty(device: Device) -> _Case:
    return _Case(1, np.zeros(4, np.uint32), np.zeros(_THREADS, np.uint32), {})


def _read(device: Device) -> _Case:
    source = np.random.default_rng(0).integers(2**32, size=(_READS, _THREADS, 4), dtype=np.uint32)
    return _Case(source.nbytes, source, source.sum((0, 2), np.uint32), {"chains": _READS})


def _f32(device: Device) -> _Case:
    source = np.random.default_rng(0).uniform(0.99, 0.999, (1 + _CHAINS, _THREADS)).astype(np.float32)
    factor, sums = source[0].astype(np.float64), source[1:]
    for _ in range(_ROUNDS):
        sums = sums * factor + factor
    return _Case(2 * _THREADS * _CHAINS * _ROUNDS, source, sums.sum(0).astype(np.float32), {})


def _i8(device: Device) -> _Case:
    source = np.random.default_rng(0).integers(-(2**31), 2**31, (1 + _CHAINS, _THREADS), np.int32)
    factor, sums = source[0].view(np.int8).reshape(-1, 4).astype(np.int32), source[1:].copy().reshape(2, -1)
    factor = np.tile(factor, (_CHAINS // 2, 1))
    for half in [0, 1] * _ROUNDS:
        sums[half] += np.vecdot(sums[1 - half].view(np.int8).reshape(-1, 4), factor)
    return _Case(8 * _THREADS * _CHAINS * _ROUNDS, source, sums.reshape(_CHAINS, -1).sum(0, np.int32), {})


def _matrix(device: Device) -> _Case:
    assert device.capabilities.matrix
    tile, rounds = _Tile(*device.capabilities.matrix), _ROUNDS // 8
    source = np.random.default_rng(0).integers(-4, 5, (_CHAINS + 1, tile.side, tile.side)).astype(np.float32)
    amount = 2 * tile.side**3 * _CHAINS * rounds * _THREADS // tile.subgroup_size
    return _Case(amount, source.astype(np.float16), rounds * source[:-1] @ source[-1], {"tile": tile, "rounds": rounds})


# name: (what the kernel is called in the template, its case, the unit, how many of the amount are one of those)
_CEILINGS: dict[str, tuple[str, Callable[[Device], _Case], str, float]] = {
    "memory read": ("read", _read, "GB/s", 1e9),
    "f32 multiply-add": ("f32", _f32, "TOP/s", 1e12),
    "int8 dot product": ("i8", _i8, "TOP/s", 1e12),
    "f16 subgroup matrix": ("matrix", _matrix, "TOP/s", 1e12),
    "empty dispatch": ("empty", _empty, "million/s", 1e6),
}


class _Probe:
    """Compiled, and checked against numpy, before it is timed."""

    def __init__(self, device: Device, name: str) -> None:
        kind, make_case, _, _ = _CEILINGS[name]
        self.case = case = make_case(device)
        self._device = device
        parameters = {"kind": kind, "threads": _THREADS, "chains": _CHAINS, "rounds": _ROUNDS} | case.parameters
        ((self._pipeline, layout),) = device.pipelines([kernel("ceiling", **parameters)])
        nbytes = min(_READ_BYTES, device.capabilities.max_buffer_bytes) if kind == "read" else case.source.nbytes
        self._buffers = source, output = device.buffer(nbytes), device.buffer(2**20)
        device.write(source, case.source)
        self._bind_group = device.bind_group(layout, self._buffers)
        device.submit(device.encode(self.commands(1)))
        result = device.read(output, case.expected.nbytes).view(case.expected.dtype)
        check_result(name, result, case.expected.ravel())

    def commands(self, groups: int) -> list[Command]:
        return [self._device.driver.command(self._pipeline, self._bind_group, (groups, 1, 1))]


@dataclass(frozen=True)
class Ceilings:
    rates: dict[str, float]  # in the units of the table; one that was skipped is absent
    timings: list[Timing]
    submit_seconds: float  # an empty submission, read back

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows: list[list[object]] = [
            [each.name, None, None, None, f"skipped: {each.skipped}"]
            if each.skipped
            else [each.name, self.rates[each.name], _CEILINGS[each.name][2], f"{each.spread:.1%}", each.remarks]
            for each in self.timings
        ]
        rows.append(["empty submission", 1e6 * self.submit_seconds, "µs", None, ""])
        return markdown_table(["Ceiling", "Measured", "Unit", "Spread", "Remarks"], rows)


def measure_ceilings(
    method: Method = THOROUGH, device: Device | None = None, names: Iterable[str] = _CEILINGS
) -> Ceilings:
    device = device or open_device()
    probe = functools.cache(functools.partial(_Probe, device))

    def job(name: str) -> Job:
        kind = _CEILINGS[name][0]
        # An adapter can have the features, but no matrix of a shape that the kernels use.
        needs = (*Dawn.MATRIX_FEATURES[:1], *(() if device.capabilities.matrix else ["f16 matrices"]))
        most_work = 1 if kind == "empty" else _MOST_GROUPS
        return Job(name, lambda groups: probe(name).commands(groups), most_work, needs if kind == "matrix" else ())

    timer = KernelTimer(Stopwatch(device), method)
    timings = timer.measure([job(name) for name in names])
    rates = {
        each.name: each.work * probe(each.name).case.amount / each.seconds / _CEILINGS[each.name][3]
        for each in timings
        if not each.skipped
    }
    return Ceilings(rates, timings, timer.overhead_seconds)
