import ml_dtypes
import numpy as np
import pytest

from litert_lm.errors import InvalidArgumentError, ModelFormatError
from litert_lm.graph import Graph, Weight
from litert_lm.graph import build as b
from litert_lm.graph.quantize import quantize


def tied_graph(matrix):
    weight = Weight.of_floats(matrix)
    embeddings = b.embed(weight, b.token())
    return Graph(b.linear(embeddings, weight, np.ones(len(matrix)), "lm_head"), embeddings)


def quantized(matrix, scheme):
    (weight,) = quantize(tied_graph(matrix), scheme).weights
    return weight


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(32, 32), (33, 75), (1100, 576)])
@pytest.mark.parametrize(("scheme", "bits", "bound"), [("int8", 8, 0.009), ("int4", 4, 0.09)])
def test_values_stay_close(scheme, bits, bound, shape, dtype):
    matrix = normal(*shape).astype(dtype)
    weight, exact = quantized(matrix, scheme), matrix.astype(np.float32)
    assert weight.bits == bits and weight.data.shape == (shape[0], -(-shape[1] * bits // 8))
    assert np.linalg.norm(weight.to_float32() - exact) < bound * np.linalg.norm(exact)


def test_int4_scales_beat_those_from_the_maximum():
    matrix = normal(256, 256)
    groups = matrix.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / -8
    plain_error = np.square(np.rint(groups / scales).clip(-8, 7) * scales - groups).sum()
    weight = quantized(matrix, "int4")
    assert (weight.group_size, weight.scales.dtype) == (32, np.float16)
    assert np.square(weight.to_float32() - matrix).sum() < 0.95 * plain_error


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_zeros_and_tiny_values(scheme):
    matrix = np.zeros((32, 64), np.float32)
    matrix[1], matrix[2], matrix[3, 5] = 1e-42, 1e-12, -3
    np.testing.assert_allclose(quantized(matrix, scheme).to_float32(), matrix, rtol=1e-3, atol=1e-9)


def test_ties_names_biases_and_the_embeddings_survive():
    graph = quantize(tied_graph(normal(32, 32)), "int4")
    assert graph.output.op.weight is graph.embeddings.op.table
    assert graph.output.inputs == (graph.embeddings,)
    assert (graph.output.op.name, graph.output.op.bias.sum()) == ("lm_head", 32)


def test_a_matrix_narrower_than_a_group_stays_float():
    assert quantized(normal(4, 64), "int4").scales is None


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite(scheme, bad):
    matrix = normal(64, 64)
    matrix[40, 3] = bad
    with pytest.raises(ModelFormatError, match="not finite"):
        quantized(matrix, scheme)


def test_a_request_is_never_ignored():
    with pytest.raises(InvalidArgumentError, match="int3"):
        quantized(normal(32, 32), "int3")
    with pytest.raises(InvalidArgumentError, match="quantised already"):
        quantize(quantize(tied_graph(normal(32, 32)), "int8"), "int4")
