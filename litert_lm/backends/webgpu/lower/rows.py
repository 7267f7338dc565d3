"""Norms, residual sums and the merge of attention: see row_source.wgsl."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch, View
from litert_lm.backends.webgpu.lower import pointwise
from litert_lm.backends.webgpu.patterns import Chain, operands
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
    x_chain: str = ""
    branch_norm: Norm | None = None
    adds_residual: bool = False
    sum_chain: str = ""
    norm: Norm | None = None
    last_chain: str = ""
    step: int | None = None  # see `packer` in int8.wgsl

    @property
    def is_plain(self) -> bool:
        return self == Source(self.width, step=self.step)

    @property
    def words_read(self) -> int:
        return self.width * (max(self.splits, 1) + bool(self.branch_norm) + self.adds_residual + bool(self.norm))


class Rows(NamedTuple):
    """How to compute a value as vectors. One dispatch must do so before any other is emitted."""

    source: Source
    vectors: int  # in each row of the step
    memory: dict[str, Memory]
    constants: Constants


def absorb(lowering: Lowering, value: Value, width: int, *, owned: bool) -> Rows:
    """Takes in as much as it can of what leads to `value`. If that is `owned`, nothing else needs it in memory."""
    source, vectors, constants = Source(width), value.size // width, Constants()
    source = source._replace(step=pointwise.int8_step(value, constants))
    if owned:
        inner, chain = lowering.absorb_chain(value, constants, owned=True)
        source, owned, value = source._replace(last_chain=chain), not chain or lowering.patterns.only_user(inner), inner
    if owned and value not in lowering.views:
        if isinstance(value.op, ops.Attention) and width == value.size:
            partials, splits = lowering.unmerged[value]
            return Rows(source._replace(splits=splits, head_size=value.shape[1]), 1, {"x": partials}, constants)
        if isinstance(value.op, ops.RmsNorm | ops.LayerNorm) and width == value.shape[-1]:
            source, (value,) = source._replace(norm=Norm.of(value, constants)), operands(value)

    total, residual = value, None
    if found := _residual_sum(lowering, total, width, needs_norm=not source.norm):
        residual, value, sum_chain = found
        source = source._replace(adds_residual=True, sum_chain=pointwise.statements(sum_chain, constants))
        if _is_branch_norm(lowering, value, width):
            source, (value,) = source._replace(branch_norm=Norm.of(value, constants)), operands(value)
    value, x_chain = lowering.absorb_chain(value, constants)
    memory: dict[str, Memory] = {"x": lowering.dense(value)}
    if residual:
        memory |= {"residual": lowering.dense(residual), "sum": lowering.allocate(total)}
    return Rows(source._replace(x_chain=x_chain), vectors, memory, constants)


def _residual_sum(
    lowering: Lowering, total: Value, width: int, *, needs_norm: bool
) -> tuple[Value, Value, Chain] | None:
    """(residual, branch, the chain after their sum). With no norm on either side, a map kernel does as well."""
    added, chain = lowering.patterns.chain_to(total, lowering.views)
    is_sum = isinstance(added.op, ops.Binary) and added.op.function == "add" and added not in lowering.views
    if not (is_sum and lowering.patterns.fuse and (not chain or lowering.patterns.only_user(added))):
        return None
    residual, branch = sorted(operands(added), key=lambda operand: operand.serial)
    return None if needs_norm and not _is_branch_norm(lowering, branch, width) else (residual, branch, chain)


def _is_branch_norm(lowering: Lowering, branch: Value, width: int) -> bool:
    return lowering.can_absorb(branch, ops.RmsNorm) and branch.shape[-1] == width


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
    lowering.views[value] = View(store(lowering, absorb(lowering, value, width, owned=True), "f32")["x"], value.size)
