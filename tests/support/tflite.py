"""Writes TFLite models and .litertlm containers, so that tests can have graphs that no converter makes."""

import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.graph import Weight
from litert_lm.loading.litertlm import read_litertlm
from litert_lm.loading.litertlm.container import DECODER, Container, Kind, Section
from litert_lm.loading.tflite.names import BUILTIN_OPERATORS, TENSOR_TYPES

_CODES = {name: code for code, name in BUILTIN_OPERATORS.items()}
_TYPES = {name: code for code, name in TENSOR_TYPES.items()}
_OPTIONS_TYPES = {
    "ADD": 11, "MUL": 21, "SUB": 28, "DIV": 29, "FULLY_CONNECTED": 8, "SOFTMAX": 9, "CONCATENATION": 10,
    "BATCH_MATMUL": 101, "GELU": 116, "PACK": 59, "UNPACK": 64, "GATHER": 23, "ONE_HOT": 61, "STRIDED_SLICE": 32,
    "SPLIT": 35, "SPLIT_V": 79, "DEPTHWISE_CONV_2D": 2, "CONV_2D": 1, "AVERAGE_POOL_2D": 5, "SQUEEZE": 30,
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "REDUCE_ANY"], 27),
}  # fmt: skip
_BLOCK = 16384
u8, i32, u32, u64, f32 = np.uint8, np.int32, np.uint32, np.uint64, np.float32


def flatbuffer(root, identifier=None):
    """A table is a dict by field number, and a scalar is one of numpy's. A list holds tables."""
    builder = flatbuffers.Builder()
    builder.ForceDefaults(True)

    def write(item):
        if isinstance(item, str):
            return builder.CreateString(item)
        if isinstance(item, np.ndarray):
            builder.Prep(16, item.nbytes)
            return builder.CreateNumpyVector(item)
        if isinstance(item, list):
            offsets = [write(table) for table in item]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        scalars = {number: value for number, value in item.items() if isinstance(value, np.generic)}
        offsets = {number: write(value) for number, value in item.items() if number not in scalars}
        builder.StartObject(max(item, default=0) + 1)
        for number, value in scalars.items():
            getattr(builder, f"Prepend{value.dtype.name.capitalize()}Slot")(number, value.item(), 0)
        for number, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(number, offset, 0)
        return builder.EndObject()

    builder.Finish(write(root), identifier)
    return bytes(builder.Output())


@dataclass(eq=False)
class Tensor:
    shape: tuple
    type: str = "FLOAT32"
    scale: object = None  # one, or one a row
    zero_point: object = 0
    data: np.ndarray | None = None
    fields: dict = field(default_factory=dict)  # written over the rest

    def like(self, shape=None):
        return Tensor(self.shape if shape is None else shape, self.type, self.scale, self.zero_point)


def constant(array):
    """Python's numbers become 32-bit ones."""
    if not isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
        array = array.astype({"f": f32, "i": i32, "b": bool}[array.dtype.kind])
    return Tensor(array.shape, array.dtype.name.upper(), data=np.asarray(array))


def quantised(codes, bits, scale, zero_point=0):
    packed = Weight.of_codes(codes.reshape(1, -1), bits, np.ones((1, 1), f32), codes.size).data
    return Tensor(codes.shape, f"INT{bits}", scale, zero_point, packed)


class Subgraph:
    def __init__(self):
        self.inputs, self.outputs, self.operators = {}, {}, []

    def input(self, name, tensor):
        self.inputs[name] = tensor
        return tensor

    def op(self, name, operands, result, options=None):
        """`result` is a Tensor, a list of them, or the shape of one with the first operand's type."""
        operands = [x if x is None or isinstance(x, Tensor) else constant(x) for x in operands]
        result = operands[0].like(result) if isinstance(result, tuple) else result
        self.operators.append((name, operands, result if isinstance(result, list) else [result], options or {}))
        return result

    def binary(self, name, a, b, result_type=None):
        b = b if isinstance(b, Tensor) else constant(b)
        return self.op(name, [a, b], Tensor(np.broadcast_shapes(a.shape, b.shape), result_type or a.type))

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, np.array(shape, i32)], shape)

    def transpose(self, x, *axes):
        return self.op("TRANSPOSE", [x, list(axes)], tuple(x.shape[axis] for axis in axes))

    def narrow(self, x, start, length, axis=-1):
        starts, shape = [0] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, length
        return self.op("SLICE", [x, starts, shape], tuple(shape))

    def concat(self, parts, axis):
        parts = [part if isinstance(part, Tensor) else constant(part) for part in parts]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("CONCATENATION", parts, tuple(shape), {0: i32(axis)})

    def times_transposed(self, a, b):
        return self.op("BATCH_MATMUL", [a, b], Tensor((*a.shape[:-1], b.shape[-2])), {1: u8(1)})

    def composite(self, name, operands, decompose, **attributes):
        """`decompose(body, *inputs)` returns a list of results."""
        body = Subgraph()
        inputs = [body.input(str(at), operand.like()) for at, operand in enumerate(operands)]
        body.outputs = {str(at): result for at, result in enumerate(decompose(body, *inputs))}
        options = {0: name, 1: body, 2: np.frombuffer(flexbuffers.Dumps(attributes), u8)}
        return self.op("STABLEHLO_COMPOSITE", operands, [result.like() for result in body.outputs.values()], options)


def tflite(signatures, external=None):
    """A model from subgraphs by signature name. If `external` is a bytearray, quantised weights are appended to it."""
    subgraphs, names, buffers, external_buffers, places = list(signatures.values()), [], [{}], [], {}

    def index_in(items, item):
        if item not in items:
            items.append(item)
        return items.index(item)

    def place(tensor):
        data = np.frombuffer(tensor.data.tobytes(), u8)
        if external is None or tensor.scale is None:
            buffers.append({0: data})
            return {2: u32(len(buffers) - 1)}
        identifier = u32(2**31 + len(external_buffers) + 1)
        external_buffers.append({0: identifier, 1: u32(1), 2: u64(len(external)), 3: u64(len(data)), 4: "unpacked"})
        external.extend(data.tobytes() + bytes(-len(data) % 64))
        return {10: identifier}

    def tensor_table(tensor, name):
        table = {0: np.array(tensor.shape, i32), 1: u8(_TYPES[tensor.type]), 3: name}
        if tensor.scale is not None:
            scales = np.array(tensor.scale, f32).ravel()
            table[4] = {2: scales, 3: np.zeros(len(scales), np.int64) + tensor.zero_point}
        if tensor.data is not None:
            table |= places[tensor] if tensor in places else places.setdefault(tensor, place(tensor))
        return table | tensor.fields

    tables, definitions = [], []
    for subgraph in subgraphs:  # which grows, as composites name their decompositions
        tensors = {}

        def indices(items, tensors=tensors):
            return np.array([-1 if x is None else tensors.setdefault(x, len(tensors)) for x in items], i32)

        operators = []
        for name, operands, results, options in subgraph.operators:
            table = {0: u32(index_in(names, name)), 1: indices(operands), 2: indices(results)}
            if name == "STABLEHLO_COMPOSITE":
                table |= {11: u8(21), 12: options | {1: i32(index_in(subgraphs, options[1]))}}
            elif name in _OPTIONS_TYPES:
                table |= {3: u8(_OPTIONS_TYPES[name]), 4: options}
            operators.append(table)
        inputs, outputs = indices(subgraph.inputs.values()), indices(subgraph.outputs.values())
        labels = {tensor: name for name, tensor in (subgraph.outputs | subgraph.inputs).items()}
        listed = [tensor_table(tensor, labels.get(tensor, f"t{at}")) for tensor, at in tensors.items()]
        tables.append({0: listed, 1: inputs, 2: outputs, 3: operators})
        if len(definitions) < len(signatures):
            ends = [
                [{0: name, 1: u32(tensors[x])} for name, x in end.items()]
                for end in (subgraph.inputs, subgraph.outputs)
            ]
            definitions.append(
                {0: ends[0], 1: ends[1], 2: list(signatures)[len(definitions)], 4: u32(len(definitions))}
            )

    def code_table(name):
        builtin, _, custom = name.partition(":")
        code, version = _CODES[builtin], 2 if builtin == "BROADCAST_TO" else 1
        return {0: u8(min(code, 127)), 2: i32(version), 3: i32(code)} | ({1: custom} if custom else {})

    root = {0: u32(3), 1: list(map(code_table, names)), 2: tables, 4: buffers, 7: definitions}
    if external_buffers:
        root |= {8: [{0: ""}, {0: "tflite_weights"}], 9: external_buffers}
    return flatbuffer(root, b"TFL3")


def graph_section(data, role=DECODER, **items):
    return Section(Kind.GRAPH, {"model_type": role, **items}, data)


def metadata_section(**fields):
    return Section(Kind.LLM_METADATA, {}, LlmMetadata(**fields).SerializeToString())


def tokenizer_section(text):
    data = text.encode()
    return Section(Kind.TOKENIZER_JSON, {}, struct.pack("<Q", len(data)) + zlib.compress(data))


def sections_of(path):
    return Container(memoryview(path.read_bytes())).sections


def replaced(sections, *new):
    """Each new section takes the place of any with its kind and role."""
    return list({(section.kind, section.role): section for section in [*sections, *new]}.values())


def litertlm(sections, block=_BLOCK):
    """The bytes of a container. Google's runtime wants sections to start on blocks of 16 KiB."""
    body, tables, start = bytearray(), [], max(block, 2048)
    for section in sections:
        body += bytes(-len(body) % block)
        items = [{0: key, 1: u8(9), 2: {0: value}} for key, value in section.items.items()]
        begin = start + len(body)
        body += section.data
        tables.append({0: items, 1: u64(begin), 2: u64(start + len(body)), 3: u8(section.kind)})
    header = flatbuffer({0: {0: []}, 1: {0: tables}})
    return (struct.pack("<8s3I4xQ", b"LITERTLM", 1, 5, 0, 32 + len(header)) + header).ljust(start, b"\0") + body


def log_probabilities(graph, tokens, executor=None):
    """After each token, by default on the CPU. A graph without states takes them all in one step."""
    executor = executor or CpuExecutor(graph, ExecutorOptions(len(tokens), threads=1))
    step, rows = 1 if graph.states else len(tokens), []
    for start in range(0, len(tokens), step):
        executor.forward([Span(0, start, tokens[start : start + step])], logits=True)
        rows.append(executor.read_logits())
    logits = np.concatenate(rows)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def open_decoder(decode, *more_sections):
    """The model whose decode signature is this subgraph."""
    sections = replaced([tokenizer_section("{}"), graph_section(tflite({"decode": decode}))], *more_sections)
    return read_litertlm(memoryview(litertlm(sections, 16)), Path("test.litertlm"))


def write_litertlm(path, sections):
    path.write_bytes(litertlm(sections))
    return path
