"""Norms, residual sums and the merge of attention: see row_source.wgsl."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch, View
from litert_lm.backends.webgpu.patterns import operands
from litert_lm.backends.webgpu.shaders import ceil_div, fold
from litert_lm.graph import Value, ops

if TYPE_CHECKING:
    from litert_lm.backends.webgpu.lowering import Lowering


class Norm(NamedTuple):
    gain: int  # its index in the constants
    epsilon: float
    bias: int | None  # likewise, for a LayerNorm

    @classmethod
    def of(cls, value: Value, constants: Constants) -> Norm:
        op = value.op
        assert isinstance(op, ops.RmsNorm | ops.LayerNorm)
        return cls(
            constants.add(op.gain), op.epsilon, constants.add(op.bias) if isinstance(op, ops.LayerNorm) else None
        )


class Source(NamedTuple):
    width: int
    splits: int = 0
    head_size: int = 0
    branch_norm: Norm | None = None
    adds_residual: bool = False
    norm: Norm | None = None

    @property
    def is_plain(self) -> bool:
        return not self.splits and not self.norm

    @property
    def words_read(self) -> int:
        return self.width * (max(self.splits, 1) + bool(self.branch_norm) + self.adds_residual + bool(self.norm))


class Rows(NamedTuple):
    """How to compute a value as vectors. One dispatch must do so before any other is emitted."""

    source: Source
    vectors: int  # in each row of the step
    memory: dict[str, Memory]
    constants: Constants


def plain(lowering: Lowering, value: Value, width: int) -> Rows:
    return Rows(Source(width), value.size // width, {"x": lowering.dense(value)}, Constants())


def absorb(lowering: Lowering, value: Value, width: int) -> Rows:
    """Takes in as much as it can of what leads to `value`, which itself gets no memory."""
    constants = Constants()
    if value in lowering.views:
        return plain(lowering, value, width)
    if isinstance(value.op, ops.Attention) and width == value.size:
        partials, splits = lowering.unmerged[value]
        return Rows(Source(width, splits, value.shape[1]), 1, {"x": partials}, constants)
    if not (isinstance(value.op, ops.RmsNorm | ops.LayerNorm) and width == value.shape[-1]):
        return plain(lowering, value, width)

    source = Source(width, norm=Norm.of(value, constants))
    (x,) = operands(value)
    is_sum = isinstance(x.op, ops.Binary) and x.op.function == "add"
    if not (is_sum and lowering.patterns.fuse and x not in lowering.views):
        return Rows(source, value.size // width, {"x": lowering.dense(x)}, constants)
    residual, branch = sorted(operands(x), key=lambda operand: operand.serial)
    if lowering.can_absorb(branch, ops.RmsNorm) and branch.shape[-1] == width:
        source = source._replace(branch_norm=Norm.of(branch, constants))
        (branch,) = operands(branch)
    memory: dict[str, Memory] = {"x": lowering.dense(branch), "residual": lowering.dense(residual)}
    memory["sum"] = lowering.allocate(x)
    return Rows(source._replace(adds_residual=True), value.size // width, memory, constants)


def store(lowering: Lowering, rows: Rows, operand: str, bits: int = 0) -> dict[str, Scratch]:
    """Emits the rows' own dispatch, and returns its results under the names that a product binds them by."""
    width, blocks = rows.source.width, ceil_div(rows.source.width, 32)
    words = {"f32": width, "f16": blocks * 16, "i8": blocks * 8}[operand]
    output, factors = Scratch(rows.vectors * words), Scratch(rows.vectors * (2 * blocks if operand == "i8" else 1))
    threads = lowering.resources.tiler.row_threads(width, lowering.kind.rows * rows.vectors)
    program = lowering.resources.kernel(
        "rows",
        source=rows.source,
        threads=threads,
        operand=operand,
        bits=bits * (operand == "i8"),
        rows_per_row=rows.vectors,
    )
    memory = {**rows.memory, "constants": rows.constants, "output": output, "factors": factors}
    stage = "merge" if rows.source.splits else "norm" if rows.source.norm else "pack"
    lowering.emit(Dispatch(f"{stage} {width}", program, memory, fold(rows.vectors)))
    return {"x": output, "factors": factors}


def lower(lowering: Lowering, value: Value) -> None:
    """A norm or an attention result that is needed in memory."""
    width = value.size if isinstance(value.op, ops.Attention) else value.shape[-1]
    lowering.views[value] = View(store(lowering, absorb(lowering, value, width), "f32")["x"], value.size)
