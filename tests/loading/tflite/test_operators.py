"""Each op against numpy, and against the TFLite interpreter where ai-edge-litert is installed."""

import numpy as np
import pytest

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.graph import DType, Graph, build
from litert_lm.loading.tflite.importer import Importer
from litert_lm.loading.tflite.schema import TfliteModel
from tests.support import tflite as tf
from tests.support.tflite import Subgraph, Tensor, f32, i32
from tests.support.tflite_cases import CASES, CODES, ROW, SCALES, Given, X


def model_of(name, operands, options, expected):
    g = Subgraph()
    given = {f"in{at}": np.asarray(operand.array) for at, operand in enumerate(operands) if isinstance(operand, Given)}
    inputs = {key: g.input(key, tf.constant(array).like()) for key, array in given.items()}
    results = [tf.constant(array).like() for array in expected]
    g.op(name, [inputs.get(f"in{at}", operand) for at, operand in enumerate(operands)], results, options)
    g.outputs = {f"out{at}": result for at, result in enumerate(results)}
    return tf.tflite({"main": g}), given


def run_ours(data, given):
    inputs = {key: build.constant(array, DType(array.dtype.name)) for key, array in given.items()}
    results = []
    for value in Importer().call(TfliteModel(memoryview(data)).signature("main"), inputs).values():
        executor = CpuExecutor(Graph(value), ExecutorOptions(1))
        executor.forward([Span(0, 0, [0])], logits=True)
        results.append(executor.read_logits().reshape(value.shape))
    return results


def run_interpreter(data, given):
    module = pytest.importorskip("ai_edge_litert.interpreter")
    if b"gated_delta_update" in data:
        pytest.skip("The interpreter lacks this custom op.")
    kernels = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = module.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    return list(interpreter.get_signature_runner("main")(**given).values())


both = pytest.mark.parametrize("run", [run_ours, run_interpreter])


@both
@pytest.mark.parametrize(("name", "operands", "options", "expected"), CASES, ids=[case[0] for case in CASES])
def test_operator(run, name, operands, options, expected):
    expected = expected if isinstance(expected, list) else [expected]
    for found, wanted in zip(run(*model_of(name, operands, options, expected)), expected, strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@both
@pytest.mark.parametrize("zero_point", [0, -20])
def test_static_quantisation_rounds_and_saturates(run, zero_point):
    g = Subgraph()
    codes = g.op("QUANTIZE", [g.input("x", Tensor((6, 4)))], Tensor((6, 4), "INT8", 0.01, zero_point))
    weight, bias = (
        tf.quantised(CODES, 8, SCALES),
        Tensor((6,), "INT32", SCALES * 0.01, data=np.arange(6, dtype=i32) * 9),
    )
    product = g.op("FULLY_CONNECTED", [codes, weight, bias], Tensor((6, 6), "INT8", 0.013, zero_point))
    g.outputs["y"] = g.op("DEQUANTIZE", [g.transpose(product, 1, 0)], Tensor((6, 6)))

    def rounded(x, scale):
        return np.rint(x / scale).clip(-128 - zero_point, 127 - zero_point) * scale

    expected = rounded((rounded(X.reshape(6, 4), 0.01) @ CODES.T + bias.data * 0.01) * SCALES, 0.013).T
    np.testing.assert_allclose(run(tf.tflite({"main": g}), {"x": X.reshape(6, 4)})[0], expected, atol=1e-5)


@pytest.mark.parametrize(("bits", "columns", "zero_point"), [(4, 3, 0), (2, 3, 0), (8, 4, 1), (4, 4, np.arange(6))])
def test_weights_with_odd_rows_or_zero_points(bits, columns, zero_point):
    codes, x = CODES[:, :columns], ROW[None, :columns]
    expected = x @ ((codes - np.reshape(zero_point, (-1, 1))) * SCALES[:, None]).T.astype(f32)
    case = model_of("FULLY_CONNECTED", [Given(x), tf.quantised(codes, bits, SCALES, zero_point)], {}, [expected])
    np.testing.assert_allclose(run_ours(*case)[0], expected, atol=1e-5)
