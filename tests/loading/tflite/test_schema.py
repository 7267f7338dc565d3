"""Our reader against the generated one in ai-edge-litert, where that is installed."""

import numpy as np
import pytest

from litert_lm.loading.litertlm.container import Kind
from litert_lm.loading.tflite import names
from litert_lm.loading.tflite.schema import BlockQuantization, Quantization, TfliteModel
from tests.support.models import tiny_names
from tests.support.tflite import sections_of

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


def test_names():
    for ours, theirs in [(names.BUILTIN_OPERATORS, schema.BuiltinOperator), (names.TENSOR_TYPES, schema.TensorType)]:
        assert all(getattr(theirs, name) == code for code, name in ours.items())


def listed(array):
    return () if array is None else tuple(array)


def assert_same_tensor(ours, theirs, graph, model, section):
    assert (ours.shape, ours.type) == (listed(theirs.shape), names.TENSOR_TYPES[theirs.type])
    buffer = model.buffers[theirs.buffer]
    data = section.data[buffer.offset : buffer.offset + buffer.size] if buffer.data is None else buffer.data
    assert bytes(ours.data or b"") == bytes(data)
    match ours.quantization:
        case Quantization(scales, zero_points, axis):
            np.testing.assert_array_equal(scales, theirs.quantization.scale)
            np.testing.assert_array_equal(zero_points, theirs.quantization.zeroPoint)
            assert axis == theirs.quantization.quantizedDimension
        case BlockQuantization(scales, _, block_size):
            assert block_size == theirs.quantization.details.blockSize
            assert_same_tensor(scales, graph.tensors[theirs.quantization.details.scales], graph, model, section)
        case None:
            assert not theirs.quantization or not listed(theirs.quantization.scale)


@pytest.mark.parametrize("name", tiny_names(".litertlm"))
def test_every_table(tiny_models, name):
    for section in sections_of(tiny_models / f"{name}.litertlm"):
        if section.kind != Kind.GRAPH:
            continue
        ours, theirs = TfliteModel(section.data), schema.ModelT.InitFromPackedBuf(bytes(section.data))
        for definition in theirs.signatureDefs:
            signature = ours.signature(definition.signatureKey.decode())
            for found, entries in [(signature.inputs, definition.inputs), (signature.outputs, definition.outputs)]:
                assert found == {entry.name.decode(): entry.tensorIndex for entry in entries}
        for index, graph in enumerate(theirs.subgraphs):
            subgraph = ours.subgraph(index)
            assert (subgraph.inputs, subgraph.outputs) == (listed(graph.inputs), listed(graph.outputs))
            assert subgraph.operator_count == len(graph.operators)
            for number, operator in enumerate(graph.operators):
                found, code = subgraph.operator(number), theirs.operatorCodes[operator.opcodeIndex]
                assert getattr(schema.BuiltinOperator, found.name.split(":")[0]) == code.builtinCode
                assert (found.inputs, found.outputs) == (listed(operator.inputs), listed(operator.outputs))
            for number, tensor in enumerate(graph.tensors):
                assert_same_tensor(subgraph.tensor(number), tensor, graph, theirs, section)
