"""Makes a graph of the `decode` signature, with the embedders and what Google's runtime would feed it built in.

Our graph describes one row, as `decode` does, and back ends run any number. So the prefill signatures go unread.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.graph import DType, Graph, State, Value, build, ops
from litert_lm.graph.ops import Shape
from litert_lm.loading.litertlm import metadata
from litert_lm.loading.litertlm.container import ARTISAN, DECODER, DRAFTER, Container, Kind
from litert_lm.loading.model import GraphOptions
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.importer import Importer
from litert_lm.loading.tflite.lifting import lift
from litert_lm.loading.tflite.lifting.matching import scaled, unshaped
from litert_lm.loading.tflite.node import dtype_of
from litert_lm.loading.tflite.schema import Signature, Tensor

MAX_CONTEXT = 2**21
EMBEDDERS = {"embeddings": "tf_lite_embedder", "per_layer_embeddings": "tf_lite_per_layer_embedder"}
_MASKS = ("mask", "attn_mask")
_TOKENS, _POSITIONS = ("tokens", "token_ids"), ("input_pos", "positions")
_LORA_INPUT = re.compile(r"lora_atten_\w+|\w+_w_prime_(left|right)_\d+")
_HIDDEN = -1e30
_BIDIRECTIONAL = 2


def is_magic(length: int) -> bool:
    """A prime above 10 stands for "any length up to this"."""
    return length > 10 and all(length % divisor for divisor in range(2, math.isqrt(length) + 1))


class Decoder:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._executor = metadata.executor_metadata(container)
        model = container.graph(DECODER)
        if model is None and container.find(Kind.GRAPH, ARTISAN):
            raise UnsupportedModelError("it is an artisan (-gpu or -web) file, which holds weights but no graph")
        if model is None or "decode" not in model.signature_names:
            raise UnsupportedModelError("it has no decode graph, so it is not a model that generates text")
        self._signature = model.signature("decode")
        self._inputs = {name: self._signature.subgraph.tensor(index) for name, index in self._signature.inputs.items()}
        if any(tensor.is_dynamic for tensor in self._inputs.values()):
            raise UnsupportedModelError("it was exported with dynamic shapes")

    @cached_property
    def _state_outputs(self) -> dict[str, str]:
        """For each input that is a state, the output that it comes from. Without metadata they share a name."""
        named = {buffer.decode_input_name: buffer.decode_output_name for buffer in self._executor.state_buffers}
        pairs = {name: named.get(name, name) for name in self._inputs}
        return {name: output for name, output in pairs.items() if output in self._signature.outputs}

    @cached_property
    def stored_context(self) -> int:
        """The length of the mask, or else of the longest cache."""
        masks = [self._inputs[name].shape[-1:] for name in _MASKS if name in self._inputs]
        declared = [(buffer.maximum_sequence_length,) for buffer in self._executor.state_buffers]
        caches = [self._inputs[name].shape[1:2] for name in self._state_outputs]  # [1, slots, heads, size]
        length = max((length for shape in masks or declared or caches for length in shape), default=0)
        if not 1 < length <= MAX_CONTEXT:
            raise UnsupportedModelError(f"its cache has {length} positions, not between 2 and {MAX_CONTEXT}")
        return length

    @property
    def max_context(self) -> int:
        length = self.stored_context
        return length - length % 256 if length > 256 and is_magic(length) else length

    def load_graph(self, options: GraphOptions) -> Graph:
        stored = self.stored_context
        graph = self._graph(options.lift, stored)
        # A lifted cache has no length. One that stays a state must shrink, or each step would copy all of it.
        length = max(2, min(options.max_num_tokens or stored, stored))
        keeps_length = any(stored in state.shape for state in graph.states)
        if options.configure_magic_numbers and is_magic(stored) and length < stored and keeps_length:
            return self._graph(options.lift, length)
        return graph

    def _graph(self, lifted: bool, context: int) -> Graph:
        importer = Importer(None if context == self.stored_context else (self.stored_context, context))
        states = {name: State(importer.context.shape(self._inputs[name]), name) for name in self._state_outputs}
        token, position = build.token(), build.position()
        with np.errstate(all="ignore"):  # a damaged constant may overflow; the logits then say so
            inputs = {
                name: build.state_read(states[name])
                if name in states
                else self.feed(name, tensor, importer, token, position)
                for name, tensor in self._inputs.items()
            }
            outputs = importer.call(self._signature, inputs)
            if "logits" not in outputs:
                raise UnsupportedModelError("its decode graph returns no logits")
            logits = outputs["logits"]
            require(logits.dtype is DType.F32 and logits.shape[-1:] == (logits.size,), "its logits are not one row")
            writes = tuple(
                build.state_write(state, outputs[self._state_outputs[name]]) for name, state in states.items()
            )
            embeddings = unshaped(inputs["embeddings"]) if "embeddings" in inputs else None
            activations = outputs.get("activations") if self._container.find(Kind.GRAPH, DRAFTER) else None
            graph = Graph(build.reshape(logits, [logits.size]), embeddings, writes, activations)
            graph = lift(graph, context) if lifted else graph
        return graph if embeddings else replace(graph, embeddings=_inline_embeddings(graph))

    def feed(self, name: str, tensor: Tensor, importer: Importer, token: Value, position: Value) -> Value:
        """What Google's runtime would give an input that is not a state."""
        shape = importer.context.shape(tensor)
        if name in _TOKENS + _POSITIONS:
            if tensor.size != 1:
                raise UnsupportedModelError(f"its decode graph takes a batch of {tensor.size}")
            return token if name in _TOKENS else position
        if name in EMBEDDERS:
            signature = embedder(self._container, EMBEDDERS[name])
            return next(iter(importer.call(signature, dict.fromkeys(signature.inputs, token)).values()))
        if name in _MASKS:
            return self._mask(tensor, shape, position, None)
        if name == "local_mask":
            return self._mask(tensor, shape, position, self._window())
        if name == "param_tensor" and 3 < tensor.size <= 64:  # the step's first position, its end twice, then zeros
            start = build.reshape(position, [1])
            end = build.add(start, 1)
            return build.concat([start, end, end, build.constant(np.zeros(tensor.size - 3), DType.I32)])
        if _LORA_INPUT.fullmatch(name):
            return build.broadcast(build.constant(0), shape)
        raise UnsupportedModelError(f"its decode graph takes an input named {name!r}, which this library cannot supply")

    def _window(self) -> int:
        buffers = self._executor.state_buffers
        windows = {buffer.minimum_sequence_length for buffer in buffers if buffer.type == buffer.TYPE_LOCAL_KEY_CACHE}
        window = self._executor.attention_mask_settings.sliding_window_size or (
            windows.pop() if len(windows) == 1 else 0
        )
        require(0 < window <= MAX_CONTEXT, "its metadata does not give the one window that its local mask needs")
        return window

    def _mask(self, tensor: Tensor, shape: Shape, position: Value, window: int | None) -> Value:
        """Causal; or with a window, over a ring whose slot is the position modulo its length."""
        settings = self._executor.attention_mask_settings
        if _BIDIRECTIONAL in (settings.attention_mask_type, settings.local_attention_mask_type):
            raise UnsupportedModelError("its attention is not causal")
        require(shape and shape[-1] <= MAX_CONTEXT, "a mask has an impossible shape")
        slots = shape[-1]
        if not any(tensor.shape[-1] in self._inputs[name].shape for name in self._state_outputs):
            raise UnsupportedModelError("its mask is not as long as any of its caches")
        age = build.binary("sub", position, build.constant(np.arange(slots), DType.I32))
        visible = build.binary("ge", age, 0)
        if window:
            visible = build.binary("and", visible, build.binary("lt", build.binary("floor_mod", age, slots), window))
        return build.broadcast(visible if dtype_of(tensor) is DType.BOOL else build.select(visible, 0, _HIDDEN), shape)


def embedder(container: Container, role: str) -> Signature:
    """The signature that embeds one token."""
    if model := container.graph(role):
        for signature in map(model.signature, model.signature_names):
            sizes = [signature.subgraph.tensor(index).size for index in signature.inputs.values()]
            if sizes == [1] and len(signature.outputs) == 1:
                return signature
    raise ModelFormatError(f"it lacks the {role} graph that its model needs")


def _inline_embeddings(graph: Graph) -> Value | None:
    """The start of the residual stream: the token's row, after any scale or rotation that is its only use."""
    users: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in graph.values:
        if value is unshaped(value):
            for source in value.inputs:
                users[unshaped(source)].append(value)
    lookups = [value for value in graph.values if isinstance(value.op, ops.Embed)]
    if len(lookups) != 1:
        return None
    (x,) = lookups
    while len(users[x]) == 1 and (isinstance((user := users[x][0]).op, ops.Linear) or scaled(user)[0] is not user):
        x = user
    return x
