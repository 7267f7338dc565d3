"""EmbeddingEngine, against sentence-transformers and Google's runtime."""

import json

import numpy as np
import pytest
from litert_lm_builder.runtime.proto.embedding_metadata_pb2 import EmbeddingMetadata

import litert_lm as lm
from litert_lm.loading.litertlm.container import Kind, Section
from tests.support import media
from tests.support import tflite as tf
from tests.support.checkpoints import edit_json

CPU = lm.Backend.CPU()
Overflow = lm.InputOverflowStrategy


def vectors(engine, texts, **options):
    return np.array([each.embedding for each in engine.compute_embedding_batch(texts, lm.EmbeddingOptions(**options))])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return media.sentence_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize("name", media.SENTENCE_MODELS)
def test_tiny_models_match_sentence_transformers(tmp_path, backend, name):
    device, exact = lm.Backend.GPU() if backend == "gpu" else CPU, lm.ActivationDataType.FLOAT32
    with lm.EmbeddingEngine(media.sentence_model(tmp_path, name), device, activation_data_type=exact) as engine:
        np.testing.assert_allclose(vectors(engine, media.SENTENCES), media.references()[name], atol=2e-5)


def test_minilm_matches_sentence_transformers(backend):
    with lm.EmbeddingEngine(media.MINILM, lm.Backend.GPU() if backend == "gpu" else CPU) as engine:
        ours, theirs = vectors(engine, media.SENTENCES), np.array(media.references()[media.MINILM])
    assert engine.max_input_length == 256
    assert np.vecdot(ours, theirs / np.linalg.norm(theirs, axis=1, keepdims=True)).min() >= 0.9999


@pytest.mark.parametrize("name", ["bert", "gemma", "qwen3"])
def test_a_batch_of_several_steps_equals_each_text_alone(tmp_path, name):
    engine = lm.EmbeddingEngine(media.sentence_model(tmp_path, name), CPU)
    texts = [f"text {n} " + "and so on " * (n % 9) for n in range(150)]
    alone = [engine.compute_embedding(text).embedding for text in texts[::13]]
    np.testing.assert_allclose(vectors(engine, texts)[::13], alone, atol=1e-4)
    assert engine.compute_embedding_batch([]) == []


def test_options(bert):
    engine = lm.EmbeddingEngine(bert, CPU, max_input_length=6)
    (raw,) = vectors(engine, ["1234"], normalize=False)
    np.testing.assert_allclose(vectors(engine, ["1234"], output_size=5), [raw[:5] / np.linalg.norm(raw[:5])], atol=1e-6)
    spelt = vectors(engine, [["<bos>12", lm.Content.Text("34<eos>")]], normalize=False, insert_special_tokens=False)
    np.testing.assert_allclose(spelt, [raw], atol=1e-6)
    cut = vectors(engine, ["123456", "1234" * 10**6], normalize=False, input_overflow_strategy=Overflow.TRUNCATE)
    np.testing.assert_allclose(cut, [raw, raw], atol=1e-5)
    chunked = vectors(engine, ["123456", "1234"], normalize=False, input_overflow_strategy=Overflow.CHUNK_AND_AVERAGE)
    np.testing.assert_allclose(chunked, [(raw + vectors(engine, ["56"], normalize=False)[0]) / 2, raw], atol=1e-5)


def test_the_default_prompt_and_lower_case_are_applied(tmp_path, bert):
    folder = media.sentence_model(tmp_path, "bert")
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "q: "}, default_prompt_name="query")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    engine = lm.EmbeddingEngine(folder, CPU)
    assert engine.prompts == {"query": "q: "}
    assert engine.compute_embedding("CAT") == lm.EmbeddingEngine(bert, CPU).compute_embedding("q: cat")


@pytest.mark.parametrize(
    ("texts", "options", "error", "cause"),
    [
        (["a", "1" * 127], {}, lm.ContextLengthError, "Input 1 has 129 tokens"),
        (["1" * 10**7], {}, lm.ContextLengthError, "characters"),
        ([""], {"insert_special_tokens": False}, lm.InvalidArgumentError, "no tokens"),
        (["\ud800"], {}, lm.InvalidArgumentError, "Unicode"),
        (["a"], {"output_size": 49}, lm.InvalidArgumentError, "gives 48"),
        (["a"], {"vision_tokens_per_image": 70}, lm.UnsupportedError, "Only text"),
        ([lm.Content.ImageBytes(b"")], {}, lm.UnsupportedError, "Only text"),
        (["a", None], {}, TypeError, "Only text.*input 1"),
        ({"id": "text"}, {}, TypeError, "not a dict"),
        ("abc", {}, TypeError, "a list"),
    ],
    ids=range(10),
)
def test_bad_input(bert, texts, options, error, cause):
    with pytest.raises(error, match=cause):
        vectors(lm.EmbeddingEngine(bert, CPU), texts, **options)


def test_a_saved_truncation_is_the_default_size(tmp_path, bert):
    edit_json(media.sentence_model(tmp_path, "bert") / "config_sentence_transformers.json", truncate_dim=5)
    expected = vectors(lm.EmbeddingEngine(bert, CPU), ["1234"], output_size=5)
    np.testing.assert_allclose(vectors(lm.EmbeddingEngine(tmp_path, CPU), ["1234"]), expected)


def test_truncation_finds_text_after_any_amount_of_space():
    engine, truncate = lm.EmbeddingEngine(media.MINILM, CPU), Overflow.TRUNCATE
    late, plain = vectors(engine, [" " * 70_000 + "late text", "late text"], input_overflow_strategy=truncate)
    np.testing.assert_allclose(late, plain, atol=1e-5)


def test_a_model_with_its_own_code_is_refused(tmp_path):
    edit_json(media.sentence_model(tmp_path, "qwen3") / "config.json", auto_map={"AutoModel": "modeling.Model"})
    with pytest.raises(lm.UnsupportedModelError, match="auto_map"):
        lm.EmbeddingEngine(tmp_path, CPU)


def test_what_cannot_be_loaded(tmp_path, tiny_models, bert):
    for model in ("llama_f32.litertlm", "llama_f32.hf"):
        with pytest.raises(lm.ModelFormatError, match=r"not an embedding model|not a sentence-transformers"):
            lm.EmbeddingEngine(tiny_models / model, CPU)
    with pytest.raises(lm.InvalidArgumentError, match="can take 130"):
        lm.EmbeddingEngine(bert, CPU, max_input_length=131)
    path = media.sentence_model(tmp_path, "bert") / "modules.json"
    modules = json.loads(path.read_bytes())
    for change, error in [({"path": "../x"}, lm.ModelFormatError), ({"type": "os.system"}, lm.UnsupportedModelError)]:
        path.write_text(json.dumps([modules[0], modules[1] | change]))
        with pytest.raises(error):
            lm.EmbeddingEngine(tmp_path, CPU)


def test_a_closed_engine_says_so(bert):
    with lm.EmbeddingEngine(bert, CPU) as engine:
        engine.compute_embedding("a")
    engine.close()
    with pytest.raises(lm.ClosedError):
        engine.compute_embedding("a")


def counting_file(path, tokenizer):
    """Its vector is: the sum of the ids, their count, the starts, the ends, and the length of the signature."""

    def encoder(length):
        g = tf.Subgraph()
        x, mask = g.input("embeddings", tf.Tensor((1, length, 4))), g.input("input_mask", tf.Tensor((1, length)))
        sums = (g.op("SUM", [rows, [1]], (1, 4)) for rows in (g.binary("MUL", x, g.reshape(mask, 1, length, 1)), x))
        g.outputs["encodings"] = g.concat([next(sums), g.narrow(next(sums), 1, 1)], 1)
        return g

    g, ids = tf.Subgraph(), np.arange(512)
    table = np.stack([ids, ids >= 0, ids == 2, ids == 1], axis=1).astype(np.float32)
    token = g.reshape(g.input("token_ids", tf.Tensor((1, 1), "INT32")), 1)
    g.outputs["embeddings"] = g.reshape(g.op("EMBEDDING_LOOKUP", [token, table], tf.Tensor((1, 4))), 1, 1, 4)
    settings = EmbeddingMetadata(bos_token={"token_ids": {"ids": [2]}}, eos_token={"token_ids": {"ids": [1]}})
    sections = [
        Section(Kind.EMBEDDING_METADATA, {}, settings.SerializeToString()),
        *(section for section in tf.sections_of(tokenizer) if section.kind == Kind.TOKENIZER_JSON),
        tf.graph_section(tf.tflite({"embedder": g}), "tf_lite_embedder"),
        tf.graph_section(tf.tflite({f"encoder_1x{n}": encoder(n) for n in (8, 16)}), "tf_lite_text_encoder"),
    ]
    return tf.write_litertlm(path, sections)


def test_a_litertlm_file_is_fed_as_googles_runtime_feeds_it(tmp_path, tiny_models, backend):
    """The expected values are what litert-lm-api 0.20.1 gives for these graphs."""
    path = counting_file(tmp_path / "model.litertlm", tiny_models / "llama_f32.litertlm")
    engine, long = lm.EmbeddingEngine(path, lm.Backend.GPU() if backend == "gpu" else CPU), "the" + " river" * 19
    for text, options, expected in [
        ("the river", {}, [918, 5, 1, 1, 8]),
        ("the river", {"insert_special_tokens": False}, [915, 3, 0, 0, 8]),
        ("", {}, [3, 2, 1, 1, 8]),
        (long, {"input_overflow_strategy": Overflow.TRUNCATE}, [6506, 16, 1, 1, 16]),
        (long, {"input_overflow_strategy": Overflow.CHUNK_AND_AVERAGE}, [5031, 11.5, 0.5, 0.5, 12]),
    ]:
        assert vectors(engine, [text], normalize=False, **options).tolist() == [expected]
    assert np.linalg.norm(vectors(engine, ["the river"])) == pytest.approx(1)
    assert vectors(lm.EmbeddingEngine(path, CPU, min_input_length=12), ["the river"], normalize=False)[0, 4] == 16
    assert lm.EmbeddingEngine(path, CPU, max_input_length=6).max_input_length == 8


def test_model_info(tmp_path):
    info = lm.ModelInfo(media.sentence_model(tmp_path, "gemma"))
    assert (info.is_embedding_model, info.embedding.dimension, info.max_context_tokens) == (True, 40, 128)


def test_a_refusal_late_in_a_batch_leaves_the_engine_usable(bert):
    engine = lm.EmbeddingEngine(bert, CPU)
    before = engine.compute_embedding("a")
    with pytest.raises(lm.ContextLengthError, match="Input 300 has"):
        engine.compute_embedding_batch(["1" * 100] * 300 + ["1" * 200])
    assert engine.compute_embedding("a") == before
