"""Quantises a graph's float weights."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litert_lm.errors import InvalidArgumentError, ModelFormatError
from litert_lm.graph import ops
from litert_lm.graph.graph import Graph, Value
from litert_lm.graph.weight import Weight, release_pages
from litert_lm.progress import with_progress

GROUP_SIZE = 32
# Small enough to stay in a core's cache, and large enough that threads seldom wait for the interpreter's lock.
_BLOCK_ELEMENTS = 2**20
_BLOCKS_PER_RELEASE = 16
_MAX_THREADS = 8
# Each int4 group tries mapping its largest value to each of these codes. Past -8, that value is clipped.
_INT4_PEAKS = (-7.2, -7.6, -8.0, -8.4)


class RowSource(NamedTuple):
    """A weight that is made a block of rows at a time, from a [rows, ...] array."""

    data: np.ndarray
    convert: Callable[[np.ndarray], Weight]


def quantize(graph: Graph, scheme: str) -> Graph:
    """With "int8", a scale for each row. With "int4", a float16 scale for each 32 columns."""
    if (convert := {"int8": _to_int8, "int4": _to_int4}.get(scheme)) is None:
        raise InvalidArgumentError(f'quantization is {scheme!r}, but must be "int8", "int4" or None.')
    if any(weight.bits < 16 for weight in graph.weights):
        raise InvalidArgumentError(
            f"quantization={scheme!r} needs float weights, and this model's are quantised already; leave it out."
        )
    # Routers and gates that are narrower than a group weigh nothing, and much depends on each of their values.
    weights = [weight for weight in graph.weights if min(weight.rows, weight.columns) >= GROUP_SIZE]
    converted = convert_rows([RowSource(weight.data, convert) for weight in weights], f"Quantising to {scheme}")
    new = dict(zip(weights, converted, strict=True))

    def swap(value: Value) -> Value:
        match op := value.op:
            case ops.Linear(weight) if weight in new:
                return replace(value, op=replace(op, weight=new[weight]))
            case ops.Embed(table) if table in new:
                return replace(value, op=ops.Embed(new[table]))
        return value

    return graph.rewrite(swap)


def convert_rows(sources: Sequence[RowSource], label: str) -> list[Weight]:
    """Converts on every core. Mapped pages are released as it goes, so it needs little memory beyond the results."""
    results = [_allocate(source.convert(source.data[:1]), len(source.data)) for source in sources]
    tasks = []
    for source, result in zip(sources, results, strict=True):
        step = max(1, _BLOCK_ELEMENTS // result.columns)
        tasks += [(source, result, slice(at, at + step)) for at in range(0, result.rows, step)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        futures = [pool.submit(_fill, *task) for task in tasks]
        for index, (source, result, rows) in enumerate(with_progress(tasks, label)):
            futures[index].result()
            if rows.stop >= result.rows or index % _BLOCKS_PER_RELEASE == 0:
                release_pages(source.data[: rows.stop])
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _planes(weight: Weight) -> dict[str, np.ndarray]:
    planes = {"data": weight.data, "scales": weight.scales, "offsets": weight.offsets}
    return {name: plane for name, plane in planes.items() if plane is not None}


def _allocate(sample: Weight, rows: int) -> Weight:
    planes = {name: np.empty((rows, plane.shape[1]), plane.dtype) for name, plane in _planes(sample).items()}
    return replace(sample, **planes)  # type: ignore[arg-type]


def _fill(source: RowSource, result: Weight, rows: slice) -> None:
    for name, plane in _planes(source.convert(source.data[rows])).items():
        getattr(result, name)[rows] = plane


def _check_finite(scales: np.ndarray) -> np.ndarray:
    if not np.isfinite(scales).all():
        raise ModelFormatError("The model has weights that are not finite, or too large to quantise.")
    return scales


def _to_int8(rows: np.ndarray) -> Weight:
    x = rows.astype(np.float32)
    scales = _check_finite(np.abs(x).max(axis=1, keepdims=True) / 127)
    x /= np.maximum(scales, np.finfo(np.float32).tiny)
    return Weight(np.rint(x, out=x).astype(np.int8).view(np.uint8), x.shape[1], 8, scales, None, x.shape[1])


@np.errstate(all="ignore")
def _to_int4(rows: np.ndarray) -> Weight:
    count, columns = rows.shape
    if columns % GROUP_SIZE:
        rows = np.pad(rows, ((0, 0), (0, -columns % GROUP_SIZE)))
    # A group is a column of `x`, so that each pass runs along contiguous memory.
    x = rows.reshape(-1, GROUP_SIZE).T.astype(np.float32, order="C")
    low, high = x.min(axis=0), x.max(axis=0)
    peak = _check_finite(np.where(high > -low, high, low))
    codes = np.empty_like(x)

    def round_with(scales: np.ndarray) -> None:
        np.multiply(x, np.where(np.abs(scales) > 1e-30, 1 / scales, 0), out=codes)
        np.rint(codes, out=codes).clip(-8, 7, out=codes)

    # Each error is weighted by its value's size: plain squared error would clip the large values, which matter most.
    # For given codes, the best scale is then <x, codes> / <codes, codes>, and it removes scale * <x, codes> of error.
    importance, weighted = np.abs(x), np.empty_like(x)
    best_scales, best_gains = np.zeros_like(peak), np.zeros_like(peak)
    for code in _INT4_PEAKS:
        round_with(peak / code)
        np.multiply(codes, importance, out=weighted)
        overlap = np.einsum("ij,ij->j", x, weighted)
        scales = overlap / np.einsum("ij,ij->j", codes, weighted)
        better = scales * overlap > best_gains
        best_scales, best_gains = np.where(better, scales, best_scales), np.where(better, scales * overlap, best_gains)
    stored = _check_finite(best_scales.astype(np.float16))
    round_with(stored.astype(np.float32))
    nibbles = codes.astype(np.int8).view(np.uint8)
    packed = (nibbles[0::2] & 15 | nibbles[1::2] * 16).T.reshape(count, -1)[:, : (columns + 1) // 2]
    return Weight(packed, columns, 4, stored.reshape(count, -1), None, GROUP_SIZE)
