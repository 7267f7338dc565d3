"""Rewrites local patterns of generic ops to the large ops. What is not proven stays as it is, and still runs."""

from collections import Counter
from collections.abc import Callable

from litert_lm.graph import Graph, State, Value, ops
from litert_lm.graph.graph import ancestors
from litert_lm.loading.tflite.lifting import pointwise
from litert_lm.loading.tflite.lifting.attention import AttentionLifter
from litert_lm.loading.tflite.lifting.matching import MAX_ELEMENTS, unshaped
from litert_lm.loading.tflite.lifting.rope import RopeLifter

_MAX_WORK = 2**29  # elements that patterns may have to look at
_GENERIC = (
    ops.Select, ops.Transpose, ops.DynamicSlice, ops.UpdateSlice, ops.Concat, ops.Reduce, ops.MatMul, ops.StateWrite,
)  # fmt: skip


def lift(graph: Graph, context: int) -> Graph:
    """An equal graph for the positions below `context`."""
    new: dict[Value, Value] = {}
    next_states = {
        write.op.state: write.inputs[0] for write in graph.state_writes if isinstance(write.op, ops.StateWrite)
    }
    attention = AttentionLifter(context, lambda state: new.get(unshaped(next_states[state])))
    rope = RopeLifter()
    rules: dict[type[ops.Op], list[Callable[[Value], Value | None]]] = {
        ops.Binary: [pointwise.norm, pointwise.norm_gain, pointwise.silu, rope.rotate_half],
        ops.Concat: [rope.joined_parts],
        ops.Embed: [pointwise.clamped_ids],
        ops.MatMul: [attention.attention],
        ops.Reshape: [pointwise.single_reshape],
    }
    work = 0
    for old in graph.values:
        work += min(old.size, MAX_ELEMENTS)
        inputs = tuple([new[source] for source in old.inputs])
        value = old if inputs == old.inputs else Value(old.op, inputs, old.shape, old.dtype)
        for rule in rules.get(type(value.op), ()) if work < _MAX_WORK else ():
            if lifted := rule(value):
                value = lifted
                break
        new[old] = value
    output = new[graph.output]
    writes = _needed_writes(output, [new[write] for write in graph.state_writes])
    embeddings, activations = (
        unshaped(new[end]) if end in new else None for end in (graph.embeddings, graph.activations)
    )
    return Graph(output, embeddings, writes, activations)


def _needed_writes(output: Value, writes: list[Value]) -> tuple[Value, ...]:
    """Drops each state that nothing reads but its own update: it has become a KvCache."""
    needed: list[Value] = []
    while True:
        read: set[State] = {
            value.op.state for value in ancestors([output, *needed]) if isinstance(value.op, ops.StateRead)
        }
        wanted = [write for write in writes if isinstance(write.op, ops.StateWrite) and write.op.state in read]
        if len(wanted) == len(needed):
            return tuple(needed)
        if needed:  # states that feed states: keep them all rather than follow a chain of any length
            return tuple(writes)
        needed = wanted


def unlifted_ops(graph: Graph) -> dict[str, int]:
    """How many ops of each kind run on generic kernels, elementwise ones aside. Empty for a plain decoder."""
    return dict(Counter(type(value.op).__name__ for value in graph.values if isinstance(value.op, _GENERIC)))
