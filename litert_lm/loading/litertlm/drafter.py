"""Makes a file's MTP drafter into a variant of its decoder's graph, which reads that graph's caches and writes none."""

from dataclasses import replace

import numpy as np

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import DType, Graph, State, Value, build, ops
from litert_lm.loading.litertlm.container import DRAFTER, Container
from litert_lm.loading.litertlm.decoder import Decoder
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.importer import Importer
from litert_lm.loading.tflite.lifting import lift


def drafter_graph(container: Container, decoder: Decoder, main: Graph) -> Graph:
    """Each row is given activations and then a token's id, as a float. Errors hold a bare cause."""
    model = container.graph(DRAFTER)
    if not model or not model.signature_names or not main.activations or not main.embeddings:
        raise UnsupportedModelError("it has no signature, or the decoder gives it no activations or no embeddings")
    signature, width = model.signature(model.signature_names[0]), main.activations.size
    importer, position, given = Importer(), build.position(), build.given((width + 1,))
    token = build.reshape(build.cast(build.narrow(given, width, 1), DType.I32), ())
    cache_names = {name for cache in main.caches for name in cache.names}
    inputs, writes = {}, []
    with np.errstate(all="ignore"):  # a damaged constant may overflow
        for name, index in signature.inputs.items():
            tensor = signature.subgraph.tensor(index)
            if name in cache_names:
                state = State(importer.context.shape(tensor), name)
                inputs[name] = _as_if_written(state, position)
                writes.append(build.state_write(state, inputs[name]))
            elif name == "activations":
                inputs[name] = build.concat([_embedding(main.embeddings, token), build.narrow(given, 0, width)])
            else:
                inputs[name] = decoder.feed(name, tensor, importer, token, position)
        outputs = importer.call(signature, inputs)
        for name, like in {"logits": main.output, "projected_activations": main.activations}.items():
            fits = (
                name in outputs and outputs[name].size == like.size and outputs[name].dtype is like.dtype is DType.F32
            )
            require(fits, f"it does not return {like.size} floats as {name}")
        logits = build.reshape(outputs["logits"], main.output.shape)
        graph = lift(Graph(logits, given, tuple(writes), outputs["projected_activations"]), decoder.stored_context)
    if graph.states or not graph.embeddings:
        raise UnsupportedModelError("its attention does not lift, or it reads no activations")
    return _reading_caches_of(main, graph)


def _as_if_written(state: State, position: Value) -> Value:
    """The cache after a stand-in for the decoder's write, without which attention would not lift."""
    require(state.shape, "a cache has an impossible shape")
    slots = max(state.shape)
    axis = state.shape.index(slots)
    entry = build.given((*state.shape[:axis], 1, *state.shape[axis + 1 :]))
    return build.update_slice(build.state_read(state), entry, build.binary("floor_mod", position, slots), axis)


def _embedding(embeddings: Value, token: Value) -> Value:
    """The decoder's own lookup, so that the table is held once, of another token."""
    lookup = Graph(embeddings).rewrite(lambda value: token if isinstance(value.op, ops.Token) else value)
    return build.reshape(lookup.output, [embeddings.size])


def _reading_caches_of(main: Graph, drafter: Graph) -> Graph:
    """Drops the stand-ins. A cache keeps the decoder's window, which is all that its ring holds."""
    caches = {(cache.names, cache.heads, cache.head_size): cache for cache in main.caches}

    def rule(value: Value) -> Value:
        if not isinstance(op := value.op, ops.Attention):
            return value
        cache = caches.get((op.cache.names, op.cache.heads, op.cache.head_size))
        if cache is None:
            raise UnsupportedModelError("its caches are not those of the decoder")
        return Value(replace(op, cache=cache), value.inputs[:1], value.shape)

    return drafter.rewrite(rule)
