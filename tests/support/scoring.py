"""Comparing a model's answers with transformers', through the public API."""

import os

import numpy as np
import pytest

import litert_lm as lm

# The bounds on a log-probability that the library promises.
TOLERANCES = {"float32": 1e-3, "default": 0.05}
THOROUGH = bool(os.environ.get("LITERT_LM_THOROUGH"))


def on_both_backends(names, **on_the_gpu):
    """Parametrises `name`, `backend` and `precision`.

    A software adapter takes seconds to compile each model, so unless LITERT_LM_THOROUGH is set the GPU gets only the
    names listed under each precision.
    """
    runs = [(name, "cpu", precision) for name in names for precision in TOLERANCES]
    runs += [(name, "gpu", each) for name, _, each in runs if THOROUGH or name in on_the_gpu.get(each, ())]
    return pytest.mark.parametrize(("name", "backend", "precision"), runs, indirect=["backend"])


def open_engine(model, backend, precision="float32", **keywords):
    exact = lm.ActivationDataType.FLOAT32 if precision == "float32" else None
    return lm.Engine(model, getattr(lm.Backend, backend.upper())(), activation_data_type=exact, **keywords)


def assert_answers(engine, prompt, target, reference, precision="float32"):
    """The target's scores match. In float32, so do the greedy tokens."""
    greedy = lm.SamplerConfig(temperature=0.0)
    with engine.create_session(sampler_config=greedy, stop_token_ids=[]) as session:
        session.run_prefill([prompt])
        scores = session.run_text_scoring([target]).token_scores[0]
        np.testing.assert_allclose(scores, reference["scores"], rtol=0, atol=TOLERANCES[precision])
        if precision == "float32":
            assert session.run_decode(max_output_tokens=len(reference["greedy"])).token_ids[0] == reference["greedy"]
