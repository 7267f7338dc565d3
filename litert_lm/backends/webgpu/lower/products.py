"""The ops that read weights: matrix products and embedding lookups."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch, View
from litert_lm.backends.webgpu.lower import generic, rows
from litert_lm.backends.webgpu.patterns import Product, operands, weight_of
from litert_lm.backends.webgpu.shaders import ceil_div, fold, kernel
from litert_lm.backends.webgpu.tiling import MatmulTile, MatvecTile
from litert_lm.backends.webgpu.weights import Shard
from litert_lm.graph import Value, ops

if TYPE_CHECKING:
    from litert_lm.backends.webgpu.lowering import Lowering

_EMBED_THREADS = 64


class Target(NamedTuple):
    """What product_output.wgsl needs to know."""

    columns: int
    first_column: int
    stride: int
    bias: int | None
    gate: str | None
    gate_half: int


def lower(lowering: Lowering, product: Product) -> None:
    first, gate = product.linears[0], product.gate
    if (gate.result if gate else first) in lowering.views:
        return
    shards = lowering.resources.weights.place([weight_of(linear) for linear in product.linears])
    format, (x,) = shards[0].format, operands(first)
    count = x.size // format.columns
    tiler = lowering.resources.tiler
    tile = tiler.product(format, shards[0].rows, lowering.kind.rows * count, gate is not None)

    private = lowering.patterns.fuse and set(lowering.patterns.users[x]) <= set(product.linears)
    inputs = (rows.absorb if private else rows.plain)(lowering, x, format.columns)
    operand = tile.operand if isinstance(tile, MatmulTile) else "f32"
    memory: dict[str, Memory] = dict(inputs.memory)
    source, constants = None, Constants()
    if inputs.source.is_plain and operand == "f32":
        pass
    elif (
        isinstance(tile, MatvecTile)
        and len(shards) == 1
        and tiler.fuses_source(format, shards[0].rows, tile, inputs.source.words_read)
    ):
        source, constants = inputs.source, inputs.constants
    else:
        memory = dict(rows.store(lowering, inputs, operand))

    halves = 2 if gate else 1
    width = sum(linear.shape[-1] for linear in product.linears) // halves
    splits = tile.splits if isinstance(tile, MatmulTile) else 1
    output = Scratch(count * splits * width)
    bias = _stacked_bias(product)
    target = Target(0, 0, width, None, *((gate.activation, gate.half) if gate else (None, 0)))
    if bias is not None:
        target = target._replace(bias=constants.add(bias / np.float32(splits)))
    for shard in shards:
        target = target._replace(columns=shard.rows // halves, first_column=shard.first_row)
        bound = {**memory, **shard.planes, "constants": constants, "output": output}
        lowering.emit(_dispatch(shard, target, tile, source, bound, count))
    if splits > 1:
        output = generic.sum_splits(lowering, output, count, splits, width)

    offset = 0
    for result in [gate.result] if gate else product.linears:
        lowering.views[result] = View(output, count * width, offset)
        offset += result.size


def _stacked_bias(product: Product) -> np.ndarray | None:
    linears = [linear.op for linear in product.linears if isinstance(linear.op, ops.Linear)]
    if all(linear.bias is None for linear in linears):
        return None
    return np.concatenate([np.zeros(op.weight.rows, np.float32) if op.bias is None else op.bias for op in linears])


def _dispatch(
    shard: Shard,
    target: Target,
    tile: MatvecTile | MatmulTile,
    source: rows.Source | None,
    memory: dict[str, Memory],
    count: int,
) -> Dispatch:
    if isinstance(tile, MatvecTile):
        program = kernel("matvec", format=shard.format, target=target, tile=tile, source=source)
        grid, rows_per_group = fold(ceil_div(shard.rows, tile.column_lanes * tile.depth)), tile.tokens
    else:
        name = "matmul_matrix" if tile.operand == "f16" else "matmul"
        program = kernel(name, format=shard.format, target=target, tile=tile)
        grid, rows_per_group = (ceil_div(shard.rows, tile.columns), tile.splits), tile.rows
    label = f"{program.name} {shard.rows}x{shard.format.columns}"
    operations = 2 * count * shard.rows * shard.format.columns
    return Dispatch(label, program, memory, grid, rows_per_group, count, shard.nbytes, operations)


def lower_embedding(lowering: Lowering, value: Value) -> bool:
    """Lowers a lookup, or a lookup times a number. Returns whether the value is one."""
    lookup, scale = value, 1.0
    if isinstance(value.op, ops.Binary) and value.op.function == "mul":
        for candidate, other in (operands(value), operands(value)[::-1]):
            if lowering.can_absorb(candidate, ops.Embed) and (number := _as_number(other)) is not None:
                lookup, scale = candidate, number
    if not isinstance(lookup.op, ops.Embed):
        return False

    resources, table, (ids,) = lowering.resources, lookup.op.table, operands(lookup)
    from_history = isinstance(ids.op, ops.Token)
    memory: dict[str, Memory] = {"step_rows": resources.step_rows, "history": resources.slots.history}
    if not from_history:
        memory["ids"] = lowering.dense(ids)
    memory["output"] = lowering.allocate(value)
    for shard in resources.weights.place([table], table=True):
        program = kernel(
            "embed",
            format=shard.format,
            threads=_EMBED_THREADS,
            history_stride=resources.slots.history_stride if from_history else 0,
            ids_per_row=ids.size,
            table_rows=table.rows,
            first_row=shard.first_row,
            shard_rows=shard.rows,
            scale=scale,
        )
        grid = fold(ceil_div(ids.size * shard.format.blocks, _EMBED_THREADS))
        lowering.emit(Dispatch(f"embed {table.columns}", program, memory | shard.planes, grid))
    return True


def _as_number(value: Value) -> float | None:
    while isinstance(value.op, ops.Broadcast):
        (value,) = operands(value)
    is_number = isinstance(value.op, ops.Constant) and value.size == 1 and np.isfinite(value.op.array).all()
    return value.op.array.item() if is_number and isinstance(value.op, ops.Constant) else None
