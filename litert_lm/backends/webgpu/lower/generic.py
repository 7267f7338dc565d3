"""Every other op, as a WGSL function from (row, flat index) to an element. Calling one from another fuses them.

Booleans are the integers 0 and 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory, Scratch, Storage, View
from litert_lm.backends.webgpu.lower import pointwise
from litert_lm.backends.webgpu.patterns import operands, unreshaped
from litert_lm.backends.webgpu.shaders import ceil_div, fold
from litert_lm.backends.webgpu.tiling import THREADS
from litert_lm.graph import DType, Value, build, ops

if TYPE_CHECKING:
    from litert_lm.backends.webgpu.lowering import Lowering

# Of a kernel's eight buffers, two are the constants and the output.
_MAX_INPUTS = 6
_MAX_DEPTH = 24
_LONG_RUN = 128  # elements: four for each thread of the smallest workgroup

# These cost nothing, so they are fused into every user. The others are fused only where each element is used once.
_FREE = ops.Constant | ops.Token | ops.Position | ops.StateRead | ops.Broadcast | ops.Transpose | ops.Slice
_COMPUTED = ops.Unary | ops.Binary | ops.Select | ops.Cast | ops.Concat | ops.DynamicSlice | ops.UpdateSlice
_REPEATS_INPUTS = ops.Broadcast | ops.MatMul | ops.Rope


def phases(rope: ops.Rope) -> np.ndarray:
    """The turn for each position, as `rotation` in math.wgsl takes it."""
    return np.rint(rope.frequencies.astype(np.float64) / (2 * np.pi) * 2**32).astype(np.int64).astype(np.uint32)


def lower(lowering: Lowering, value: Value) -> Scratch:
    """Computes a value into dense memory, or copies it there."""
    output = Scratch(value.size)
    _Map(lowering).emit(value, output)
    return output


def lower_state_write(lowering: Lowering, write: Value) -> None:
    assert isinstance(write.op, ops.StateWrite)
    _Map(lowering).emit(operands(write)[0], lowering.resources.slots.states[write.op.state])


def sum_splits(lowering: Lowering, partials: Scratch, count: int, splits: int, width: int) -> Scratch:
    stacked = build.given((count, splits, width))
    lowering.views[stacked] = View(partials, stacked.size)
    return lower(lowering, build.reduce("sum", stacked, 1))


def _type(value: Value) -> str:
    return "f32" if value.dtype is DType.F32 else "i32"


def _strides(shape: ops.Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _index(shape: ops.Shape, strides: Sequence[int]) -> str:
    """The sum of element i's coordinates in `shape`, each times a stride."""
    terms = zip(shape, _strides(shape), strides, strict=True)
    return (
        " + ".join(f"i / {own}u % {length}u * {stride}u" for length, own, stride in terms if length > 1 and stride)
        or "0u"
    )


class Run(NamedTuple):
    """Adjacent elements that a workgroup reduces to one."""

    function: str
    length: int


def _long_run(value: Value) -> Run | None:
    """If the value is a reduction that would leave one thread waiting for each of many loads in turn."""
    op = value.op
    if not (isinstance(op, ops.Reduce) and op.function in ("sum", "max") and value.dtype is DType.F32):
        return None
    length, *inner = value.inputs[0].shape[op.axis :]
    return Run(op.function, length) if length >= _LONG_RUN and math.prod(inner) == 1 else None


class _Map:
    """Builds one dispatch of map.wgsl."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._constants = Constants()
        self._inputs: dict[Memory, tuple[str, str]] = {}
        self._functions: list[tuple[str, str]] = []
        self._names: dict[Value, str] = {}
        self._unvisited = 0  # operands still to come, each of which may need a buffer

    def emit(self, value: Value, output: Storage | Scratch) -> None:
        label = "copy" if value in self._lowering.views else type(value.op).__name__.lower()
        run = None if value in self._lowering.views else _long_run(value)
        if run:
            self._operand(operands(value)[0], 0, False)
            threads, groups = min(THREADS, run.length // _LONG_RUN * 32), value.size
        else:
            self._define(value, self._load(value) if value in self._lowering.views else self._body(value, 0, False))
            threads = min(THREADS, ceil_div(value.size, 32) * 32)
            groups = ceil_div(value.size, threads)
        program = self._lowering.resources.kernel(
            "map",
            inputs=tuple(self._inputs.values()),
            functions=tuple(self._functions),
            size=value.size,
            threads=threads,
            run=run,
            by_slot=isinstance(output, Storage),
        )
        memory = {name: memory for memory, (name, _) in self._inputs.items()}
        memory |= {"step_rows": self._lowering.resources.step_rows, "constants": self._constants, "output": output}
        self._lowering.emit(Dispatch(f"{label} {value.size}", program, memory, fold(groups)))

    def _define(self, value: Value, body: str) -> str:
        self._functions.append((_type(value), body))
        self._names[value] = f"value{len(self._functions) - 1}"
        return self._names[value]

    def _bind(self, memory: Memory, type: str) -> str:
        return self._inputs.setdefault(memory, (f"input{len(self._inputs)}", type))[0]

    def _load(self, value: Value) -> str:
        view = self._lowering.view(value)
        return f"return {self._bind(view.memory, _type(value))}[row * {view.stride}u + {view.offset}u + i];"

    def _operand(self, value: Value, depth: int, repeated: bool) -> str:
        if value in self._names:
            return self._names[value]
        lowering = self._lowering
        once = not repeated and lowering.patterns.only_user(value)
        fusable = isinstance(value.op, _FREE) or (once and isinstance(value.op, _COMPUTED))
        fits = len(self._inputs) + self._unvisited + len(value.inputs) <= _MAX_INPUTS and depth < _MAX_DEPTH
        fused = fusable and fits and value not in lowering.views
        return self._define(value, self._body(value, depth + 1, repeated) if fused else self._load(value))

    def _body(self, value: Value, depth: int, repeated: bool) -> str:
        if isinstance(value.op, ops.Concat) and len(value.inputs) > _MAX_INPUTS:
            step = ceil_div(len(value.inputs), _MAX_INPUTS)
            runs = [value.inputs[at : at + step] for at in range(0, len(value.inputs), step)]
            value = build.concat([build.concat(run, value.op.axis) for run in runs], value.op.axis)
        self._unvisited += len(value.inputs)
        calls = []
        for source in value.inputs:
            self._unvisited -= 1
            calls.append(self._operand(unreshaped(source), depth, repeated or isinstance(value.op, _REPEATS_INPUTS)))
        return self._statements(value, calls)

    def _statements(self, value: Value, calls: list[str]) -> str:
        slots, type = self._lowering.resources.slots, _type(value)
        a, b, c = (f"{call}(row, i)" for call in [*calls, "", "", ""][:3])
        whole = value.inputs[0].shape if value.inputs else ()
        match op := value.op:
            case ops.Constant(array):
                return f"return bitcast<{type}>(constants[{self._constants.add(array.astype(f'{type[0]}4'))}u + i]);"
            case ops.Position():
                return "return i32(step_rows[row].position);"
            case ops.Token():
                at = f"step_rows[row].slot * {slots.history_stride}u + step_rows[row].position"
                return f"return {self._bind(slots.history, type)}[{at}];"
            case ops.StateRead(state):
                stored = f"{self._bind(slots.states[state], type)}[step_rows[row].slot * {value.size}u + i]"
                return f"return select({stored}, 0.0, step_rows[row].position == 0u);"
            case ops.Unary(function):
                return f"return {pointwise.unary(function, a)};"
            case ops.Binary(function):
                return f"let a = {a}; let b = {b}; return {pointwise.binary(function, 'a', 'b', type)};"
            case ops.Select():
                return f"return select({c}, {b}, {a} != 0);"
            case ops.Cast():
                return f"return i32({a} != 0);" if value.dtype is DType.BOOL else f"return {type}({a});"
            case ops.Broadcast():
                strides = [stride * (length > 1) for stride, length in zip(_strides(whole), whole, strict=True)]
                return f"return {calls[0]}(row, {_index(value.shape, strides)});"
            case ops.Transpose(axes):
                return f"return {calls[0]}(row, {_index(value.shape, [_strides(whole)[axis] for axis in axes])});"
            case ops.Slice(starts):
                first = sum(start * stride for start, stride in zip(starts, _strides(whole), strict=True))
                return f"return {calls[0]}(row, {first}u + {_index(value.shape, _strides(whole))});"
            case ops.DynamicSlice() | ops.UpdateSlice() | ops.Concat() | ops.Reduce():
                return _along_axis(value, op.axis, calls)
            case ops.MatMul():
                (m, k), n = whole[-2:], value.shape[-1]
                left, right = f"i / {n}u * {k}u + j", f"(i / {m * n}u * {k}u + j) * {n}u + i % {n}u"
                term = f"{calls[0]}(row, {left}) * {calls[1]}(row, {right})"
                return f"var sum = {type}(); for (var j = 0u; j < {k}u; j++) {{ sum += {term}; }} return sum;"
            case ops.Rope(frequencies, magnitude):
                pairs, first = len(frequencies), self._constants.add(phases(op))
                phase = f"constants[{first}u + element % {pairs}u]"
                return (
                    f"let element = i % {value.shape[1]}u; if element >= {2 * pairs}u {{ return {a}; }} "
                    f"let turn = rotation(step_rows[row].position, {phase}) * {magnitude}; "
                    f"if element < {pairs}u {{ return {a} * turn.x - {calls[0]}(row, i + {pairs}u) * turn.y; }} "
                    f"return {a} * turn.x + {calls[0]}(row, i - {pairs}u) * turn.y;"
                )
        raise AssertionError(f"{value} was not given, and has no generic form")


def _along_axis(value: Value, axis: int, calls: list[str]) -> str:
    inner, length = math.prod(value.shape[axis + 1 :]), value.shape[axis]
    lengths = [source.shape[axis] if source.shape else 0 for source in value.inputs]

    def element(operand: int, at: str) -> str:
        return f"{calls[operand]}(row, (i / {inner * length}u * {lengths[operand]}u + {at}) * {inner}u + i % {inner}u)"

    def start(spare: int) -> str:
        return f"let start = u32(clamp({calls[-1]}(row, 0u), 0, {spare}));"

    here = f"let at = i / {inner}u % {length}u;"
    match value.op:
        case ops.DynamicSlice():
            return f"{here} {start(lengths[0] - length)} return {element(0, 'start + at')};"
        case ops.UpdateSlice():
            inside = f"if at - start < {lengths[1]}u {{ return {element(1, 'at - start')}; }}"
            return f"{here} {start(length - lengths[1])} {inside} return {calls[0]}(row, i);"
        case ops.Reduce(function):
            step = f"total + {element(0, 'j')}" if function == "sum" else f"{function}(total, {element(0, 'j')})"
            loop = f"for (var j = 1u; j < {lengths[0]}u; j++) {{ total = {step}; }}"
            return f"var total = {element(0, '0u')}; {loop} return total;"
    returns = [f"return {element(part, f'at - {sum(lengths[:part])}u')};" for part in range(len(calls))]
    tests = [f"if at < {sum(lengths[: part + 1])}u {{ {returns[part]} }}" for part in range(len(calls) - 1)]
    return " ".join([here, *tests, returns[-1]])
