"""Attention, with the norms, RoPE and cache write that lead to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch
from litert_lm.backends.webgpu.lower.generic import phases
from litert_lm.backends.webgpu.lower.rows import Norm
from litert_lm.backends.webgpu.patterns import operands, unreshaped
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.backends.webgpu.tiling import FEW_ROWS, THREADS
from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import KvCache, Value, ops

if TYPE_CHECKING:
    from litert_lm.backends.webgpu.lowering import Lowering


class Rope(NamedTuple):
    phases: int  # their index in the constants
    pairs: int
    magnitude: float


class Part(NamedTuple):
    """Queries, keys or values, as heads.wgsl makes them."""

    name: str
    stride: int
    offset: int
    norm: Norm | None
    rope: Rope | None
    before: str  # chains
    after: str


def _parts(lowering: Lowering, cache: KvCache, heads: dict[str, Value]) -> tuple[tuple[Part, ...], dict[str, Memory]]:
    limit = min(4 * THREADS, lowering.resources.tiler.device.shared_bytes // 32)
    if cache.head_size > limit:
        raise UnsupportedModelError(
            f"Heads of {cache.head_size} are past the GPU's limit of {limit}; use Backend.CPU()."
        )
    constants = Constants()
    memory: dict[str, Memory] = {"constants": constants}
    parts = []
    for name, value in heads.items():
        norm = rope = None
        value, after = lowering.absorb_chain(unreshaped(value), constants)
        if (
            isinstance(op := value.op, ops.Rope)
            and lowering.can_absorb(value, ops.Rope)
            and value.shape[-1] == cache.head_size
        ):
            rope = Rope(constants.add(phases(op)), len(op.frequencies), op.magnitude)
            (value,) = operands(value)
        if lowering.can_absorb(value, ops.RmsNorm) and value.shape[-1] == cache.head_size:
            norm = Norm.of(value, constants)
            (value,) = operands(value)
        value, before = lowering.absorb_chain(value, constants)
        memory[name], stride, offset = lowering.view(value)
        parts.append(Part(name, stride, offset, norm, rope, before, after))
    return tuple(parts), memory


def _unwritten(lowering: Lowering, write: Value) -> dict[str, Value]:
    """The keys and values, unless an earlier dispatch writes them. The caller's must."""
    if write in lowering.written:
        return {}
    lowering.written.add(write)
    return {"keys": write.inputs[0], "values": write.inputs[1]}


def _shared_memory(lowering: Lowering, cache: KvCache) -> dict[str, Memory]:
    return {"step_rows": lowering.resources.step_rows, "cache": lowering.resources.slots.caches[cache]}


def _write_heads(lowering: Lowering, cache: KvCache, heads: dict[str, Value]) -> Scratch:
    layout = lowering.resources.slots.layouts[cache]
    query_heads = heads["queries"].shape[0] if "queries" in heads else 0
    total = query_heads + (2 * cache.heads if "keys" in heads else 0)
    per_group = ceil_div(total, ceil_div(total, THREADS // layout.quads))
    parts, memory = _parts(lowering, cache, heads)
    queries = Scratch(query_heads * layout.quads * 4)
    program = lowering.resources.kernel(
        "write_heads", layout=layout, parts=parts, query_heads=query_heads, threads=per_group * layout.quads
    )
    memory |= _shared_memory(lowering, cache) | {"output": queries}
    lowering.emit(Dispatch("write_heads", program, memory, (ceil_div(total, per_group), 1)))
    return queries


def lower_write(lowering: Lowering, write: Value) -> None:
    assert isinstance(write.op, ops.CacheWrite)
    _write_heads(lowering, write.op.cache, _unwritten(lowering, write))


def lower(lowering: Lowering, value: Value) -> None:
    op = value.op
    assert isinstance(op, ops.Attention)
    kind, tiler, layout = lowering.kind, lowering.resources.tiler, lowering.resources.slots.layouts[op.cache]
    query_heads = value.shape[0]
    heads = {"queries": value.inputs[0]}
    for write in value.inputs[1:]:
        heads |= _unwritten(lowering, write)
    parts: tuple[Part, ...] = ()
    if kind.rows == 1 and lowering.patterns.fuse:
        parts, memory = _parts(lowering, op.cache, heads)
    else:
        memory = {"queries": _write_heads(lowering, op.cache, heads)}

    common = {"layout": layout, "query_heads": query_heads, "scale": op.scale, "soft_cap": op.soft_cap}
    if kind.one_span and kind.rows > FEW_ROWS:
        tile = tiler.attend_tile(layout, query_heads, kind.rows)
        program, groups, splits, rows_per_group = (
            lowering.resources.kernel("attend_matrix" if tile.side else "attend_tile", tile=tile, **common),
            query_heads,
            tile.splits,
            tile.rows,
        )
    else:
        row_tile = tiler.attend_row(layout, query_heads, kind.rows, kind.reach)
        program = lowering.resources.kernel("attend_row", tile=row_tile, parts=parts, **common)
        groups, splits, rows_per_group = query_heads // row_tile.heads, row_tile.splits, 1
    partials = Scratch(splits * query_heads * (layout.quads + 1) * 4)
    lowering.unmerged[value] = partials, splits
    memory |= _shared_memory(lowering, op.cache) | {"output": partials}
    label = f"{program.name} {query_heads}x{layout.head_size}" + (f" window {layout.window}" if layout.window else "")
    lowering.emit(
        Dispatch(
            label,
            program,
            memory,
            (groups, splits),
            rows_per_group,
            operations_per_position=4 * value.size,
            window=layout.window,
        )
    )
