"""The features of Google's published Gemma 4 files, in a tiny file that Google's runtime has scored."""

import json

import numpy as np
import pytest

from litert_lm.graph import ops
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.tflite import node
from litert_lm.loading.tflite.lifting import unlifted_ops
from tests.support import mobile_gemma
from tests.support.scoring import open_engine
from tests.support.tflite import log_probabilities

# Google rounds the head's input to 8 bits, and any difference in arithmetic tips some activations to the next code.
TOLERANCE = 0.06


@pytest.fixture(scope="module")
def path(tmp_path_factory, tiny_models):
    return mobile_gemma.write(tmp_path_factory.mktemp("mobile"), tiny_models)


def worst_error(engine):
    errors = []
    for row in json.loads(mobile_gemma.REFERENCE.read_text(encoding="utf-8"))["prompts"]:
        with engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill([row["prompt"]])
            errors += list(np.subtract(session.run_text_scoring([row["target"]]).token_scores[0], row["scores"]))
    return np.abs(errors).max()


@pytest.mark.parametrize("precision", ["float32", "default"])
def test_scores_are_those_of_googles_runtime(path, backend, precision):
    with open_engine(path, backend, precision) as engine:
        assert worst_error(engine) < TOLERANCE


def test_the_reference_would_show_missing_saturation(path, monkeypatch):
    monkeypatch.setitem(node._CODE_LIMITS, "INT8", 32768)
    with open_engine(path, "cpu") as engine:
        assert worst_error(engine) > 2 * TOLERANCE


def test_it_lifts_at_the_published_context(tmp_path, tiny_models):
    model = open_model(mobile_gemma.write(tmp_path, tiny_models, context=32003))
    graph = model.load_graph(GraphOptions())
    assert model.max_context == 32000
    assert unlifted_ops(graph) == {"Concat": 1}  # of the per-layer embeddings
    assert [(cache.head_size, cache.window) for cache in graph.caches] == [(32, 12), (64, None)]
    kinds = [type(value.op) for value in graph.values]
    assert (kinds.count(ops.Attention), kinds.count(ops.Rope)) == (4, 6)
    assert {weight.bits for weight in graph.weights} == {2, 4, 8}


@pytest.mark.parametrize(("configure", "length"), [(True, 40), (False, 263)])
def test_a_magic_length_shrinks_where_a_cache_stays_a_state(path, configure, length):
    model, tokens = open_model(path), list(range(20, 60))
    graph = model.load_graph(GraphOptions(lift=False, max_num_tokens=40, configure_magic_numbers=configure))
    assert graph.states[0].shape == (1, 2, length, 32)
    expected = log_probabilities(model.load_graph(GraphOptions()), tokens)
    np.testing.assert_allclose(log_probabilities(graph, tokens), expected, atol=TOLERANCE)
