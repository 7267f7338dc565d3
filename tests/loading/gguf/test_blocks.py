"""Repacked blocks hold the values that the gguf package decodes from them."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph.ggml import LAYOUTS
from litert_lm.loading.gguf.blocks import repack
from litert_lm.loading.gguf.container import Stored


def repacked(kind, data):
    shape = gguf.quant_shape_from_byte_shape(data.shape, kind)
    return repack({"w": Stored(kind, shape, data)}, Path("model.gguf"))["w"]


@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize("kind", [Type[name] for name in LAYOUTS], ids=lambda kind: kind.name)
def test_nothing_is_lost(kind, rows):
    rng, fields = np.random.default_rng(0), LAYOUTS[kind.name].fields
    count = 768 // gguf.GGML_QUANT_SIZES[kind][0]
    data = rng.integers(0, 256, (rows, count * fields.itemsize), np.uint8)
    for name in {"scale", "min"} & set(fields.names):
        data.view(fields)[name] = rng.uniform(1e-3, 1e-2, (rows, count)) * rng.choice([-1, 1], (rows, count))
    weight = repacked(kind, data)
    if kind.name.endswith("_K"):
        assert np.shares_memory(weight.data, data) and weight.nbytes == data.nbytes
    else:
        assert weight.bits == (4 if kind.name.startswith("Q4") else 8)
    np.testing.assert_array_equal(weight.to_float32(), gguf.dequantize(data, kind))


def test_another_type_is_expanded_and_the_cost_is_logged(caplog):
    data = gguf.quantize(np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32), Type.TQ2_0)
    np.testing.assert_array_equal(repacked(Type.TQ2_0, data).to_float32(), gguf.dequantize(data, Type.TQ2_0))
    assert "TQ2_0" in caplog.text and "MB of float16" in caplog.text


def test_a_type_that_cannot_be_expanded_is_refused_by_name():
    with pytest.raises(UnsupportedModelError, match="Q8_K"):
        repacked(Type.Q8_K, np.zeros((2, 292), np.uint8))
