"""The ops that read weights: matrix products and embedding lookups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch, View
from litert_lm.backends.webgpu.lower import generic, pointwise, rows
from litert_lm.backends.webgpu.patterns import Product, as_number, operands, weight_of
from litert_lm.backends.webgpu.shaders import ceil_div, fold
from litert_lm.backends.webgpu.tiling import GATED_BLOCK_ROWS, MatmulTile, MatvecTile, ProductShape, ProductTile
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
    gate: tuple[str, ...] | None  # the chains of the two halves, and of their product
    packs_for: int = 0  # the bits of the weights that the output is packed for
    step: int | None = None  # see `packer` in int8.wgsl


def lower(lowering: Lowering, product: Product) -> ProductShape:
    shards, shape, tile = _place(lowering, product)
    (x,), gate = operands(product.linears[0]), product.gate
    count = x.size // shards[0].format.columns
    halves = 2 if gate else 1
    width = sum(shard.rows for shard in shards) // halves
    splits = tile.splits if isinstance(tile, MatmulTile) else 1
    memory, source, constants = _input(lowering, product, shape, tile, whole=len(shards) == 1)

    chains = gate and tuple(pointwise.statements(chain, constants) for chain in (*gate.halves, gate.after))
    target = Target(0, 0, width, None, chains)
    if (bias := _stacked_bias(product)) is not None:
        target = target._replace(bias=constants.add(bias / np.float32(splits)))
    makes_blocks = isinstance(tile, MatvecTile) and tile.column_lanes * tile.depth % GATED_BLOCK_ROWS == width % 32 == 0
    if gate and makes_blocks and len(memory) + len(shards[0].planes) + 3 <= lowering.resources.tiler.device.max_buffers:
        target = target._replace(
            packs_for=_packed_for(lowering, gate.result), step=pointwise.int8_step(gate.result, constants)
        )
    output, factors = Scratch(width // 4 if target.packs_for else count * splits * width), Scratch(width // 16)
    for shard in shards:
        target = target._replace(columns=shard.rows // halves, first_column=shard.first_row)
        bound = {**memory, **shard.planes, "constants": constants, "output": output, "output_factors": factors}
        lowering.emit(_dispatch(lowering, shard, target, tile, source, bound, count))

    if gate and target.packs_for:
        lowering.packed[gate.result] = {"x": output, "factors": factors}
        return shape
    if splits > 1:
        output = generic.sum_splits(lowering, output, count, splits, width)
    offset = 0
    for result in [gate.result] if gate else product.linears:
        lowering.views[result] = View(output, count * width, offset)
        offset += result.size
    return shape


def _place(lowering: Lowering, product: Product) -> tuple[list[Shard], ProductShape, ProductTile]:
    first = product.linears[0]
    shards = lowering.resources.weights.place([weight_of(linear) for linear in product.linears])
    vectors = lowering.kind.rows * first.size // first.shape[-1]
    shape = ProductShape(shards[0].format, shards[0].rows, vectors, product.gate is not None)
    return shards, shape, lowering.resources.tiler.product(shape)


def _is_only_reader(lowering: Lowering, product: Product, x: Value) -> bool:
    return lowering.patterns.fuse and set(lowering.patterns.users[x]) <= set(product.linears)


def _packed_for(lowering: Lowering, value: Value) -> int:
    """The bits of the one int8 product that reads the whole value as one vector, or 0."""
    user = lowering.patterns.users[value][0]
    reader = user and lowering.patterns.products.get(user)
    if not reader or not _is_only_reader(lowering, reader, value):
        return 0
    _, shape, tile = _place(lowering, reader)
    return shape.format.bits if tile.operand == "i8" and shape.format.columns == value.size else 0


def _input(
    lowering: Lowering, product: Product, shape: ProductShape, tile: ProductTile, *, whole: bool
) -> tuple[Mapping[str, Memory], rows.Source | None, Constants]:
    """The input's buffers and, if the product is to compute the input itself, how. Only a `whole` one can."""
    format, (x,) = shape.format, operands(product.linears[0])
    if x in lowering.packed:
        return lowering.packed[x], None, Constants()
    inputs = rows.absorb(lowering, x, format.columns, owned=_is_only_reader(lowering, product, x))
    if inputs.source.is_plain and tile.operand == "f32":
        return inputs.memory, None, Constants()
    fusable = lowering.patterns.fuse and whole
    if fusable and lowering.resources.tiler.fuses_source(shape, tile, inputs.source.words_read):
        return inputs.memory, inputs.source, inputs.constants
    return rows.store(lowering, inputs, tile.operand, format.bits), None, Constants()


def _stacked_bias(product: Product) -> np.ndarray | None:
    linears = [linear.op for linear in product.linears if isinstance(linear.op, ops.Linear)]
    if all(linear.bias is None for linear in linears):
        return None
    return np.concatenate([np.zeros(op.weight.rows, np.float32) if op.bias is None else op.bias for op in linears])


def _dispatch(
    lowering: Lowering,
    shard: Shard,
    target: Target,
    tile: ProductTile,
    source: rows.Source | None,
    memory: dict[str, Memory],
    count: int,
) -> Dispatch:
    if isinstance(tile, MatvecTile):
        program = lowering.resources.kernel("matvec", format=shard.format, target=target, tile=tile, source=source)
        grid, rows_per_group = fold(ceil_div(shard.rows, tile.column_lanes * tile.depth)), tile.tokens
    else:
        name = "matmul_matrix" if tile.operand == "f16" else "matmul"
        program = lowering.resources.kernel(name, format=shard.format, target=target, tile=tile)
        grid, rows_per_group = (ceil_div(shard.rows, tile.columns), tile.splits), tile.rows
    label = f"{program.name} {shard.rows}x{shard.format.columns}"
    operations = 2 * count * shard.rows * shard.format.columns
    return Dispatch(label, program, memory, grid, rows_per_group, count, shard.nbytes, operations)


def _is_for_the_host(lowering: Lowering, op: ops.Embed, lookup: Value) -> bool:
    """The host looks up only the row's token. A drafter asks the same table for another."""
    return op.table in lowering.resources.host_tables and isinstance(operands(lookup)[0].op, ops.Token)


def lower_embedding(lowering: Lowering, value: Value) -> bool:
    """Lowers a lookup, or a lookup times a number. Returns whether the value is one."""
    if isinstance(value.op, ops.Embed) and _is_for_the_host(lowering, value.op, value):
        lowering.views[value] = View(lowering.gathered.setdefault(value.op.table, Scratch(value.size)), value.size)
        return True
    lookup, scale = value, 1.0
    if isinstance(value.op, ops.Binary) and value.op.function == "mul":
        for candidate, other in (operands(value), operands(value)[::-1]):
            if (
                lowering.can_absorb(candidate, ops.Embed)
                and (number := as_number(other)) is not None
                and np.isfinite(number)
            ):
                lookup, scale = candidate, number
    if not isinstance(lookup.op, ops.Embed) or _is_for_the_host(lowering, lookup.op, lookup):
        return False

    resources, table, (ids,) = lowering.resources, lookup.op.table, operands(lookup)
    from_history = isinstance(ids.op, ops.Token)
    memory: dict[str, Memory] = {"step_rows": resources.step_rows, "history": resources.slots.history}
    if not from_history:
        memory["ids"] = lowering.dense(ids)
    memory["output"] = lowering.allocate(value)
    for shard in resources.weights.place([table], table=True):
        program = lowering.resources.kernel(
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
