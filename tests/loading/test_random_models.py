"""The shapes that benchmarks use are those of the published models."""

import math

import pytest

from benchmarks.random_shapes import CONFIGS, tensor_shapes


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gemma3-1b", 1.00), ("smollm2-135m", 0.135), ("llama3.2-1b", 1.24), ("llama3.1-8b", 8.03),
        ("qwen2.5-0.5b", 0.494), ("qwen3-0.6b", 0.596), ("qwen3-4b", 4.02), ("mistral-7b", 7.25),
        ("smollm3-3b", 3.08), ("phi4-mini", 3.84), ("lfm2-1.2b", 1.17),
    ],
)  # fmt: skip
def test_the_parameter_count(name, billions):
    assert sum(map(math.prod, tensor_shapes(CONFIGS[name]).values())) == pytest.approx(billions * 1e9, rel=0.005)
