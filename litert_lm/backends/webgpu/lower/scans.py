"""The recurrent ops: see scan.wgsl."""

from __future__ import annotations

from typing import TYPE_CHECKING

from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Memory
from litert_lm.backends.webgpu.shaders import ceil_div, fold
from litert_lm.graph import Value, ops

if TYPE_CHECKING:
    from litert_lm.backends.webgpu.lowering import Lowering

_THREADS = 32  # there are few columns, so small workgroups spread them over more cores


def lower(lowering: Lowering, value: Value) -> None:
    op, resources = value.op, lowering.resources
    assert isinstance(op, ops.Scan)
    memory: dict[str, Memory]
    if isinstance(op, ops.Convolution):
        x, constants = lowering.view(value.inputs[0]), Constants()
        constants.add(op.taps)
        memory = {"x": x.memory, "constants": constants}
        shape = {"width": value.size, "taps": len(op.taps), "stride": x.stride, "offset": x.offset}
        program = resources.kernel("convolution", threads=_THREADS, **shape)
    else:
        names = "queries", "keys", "values", "log_decays", "strengths"
        memory = dict(zip(names, map(lowering.dense, value.inputs), strict=True))
        heads, key_size, size = op.state.shape
        program = resources.kernel("delta_rule", threads=_THREADS, heads=heads, key_size=key_size, size=size)
    memory |= {"step_rows": resources.step_rows, "state": resources.slots.states[op.state]}
    memory["output"] = lowering.allocate(value)
    lowering.emit(Dispatch(f"{program.name} {value.size}", program, memory, fold(ceil_div(value.size, _THREADS))))
