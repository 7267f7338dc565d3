"""The expected values for .litertlm files are what litert-lm-api 0.20.1 answers."""

import dataclasses

import pytest

import litert_lm as lm
from litert_lm.loading.litertlm.container import ARTISAN, Kind, Section
from tests.support import tflite as tf
from tests.support.tflite import Subgraph, Tensor

TEXT, VISION, AUDIO = lm.LiteRtLmModality.TEXT, lm.LiteRtLmModality.VISION, lm.LiteRtLmModality.AUDIO


@pytest.fixture
def parts(tiny_models):
    *others, graph = tf.sections_of(tiny_models / "llama_f32.litertlm")
    return others, graph.data


@pytest.mark.parametrize(
    ("name", "context", "is_dynamic", "vision_lengths"),
    [("llama_f32", 256, False, None), ("qwen3_int8_gpu", 257, True, None), ("gemma3_vision_int8", 256, False, [16])],
)
def test_converted_files(tiny_models, name, context, is_dynamic, vision_lengths):
    with lm.ModelInfo(tiny_models / f"{name}.litertlm") as info:
        assert (info.model_type, info.is_llm_model, info.embedding) == (lm.ModelType.LLM, True, None)
        assert (info.max_context_tokens, info.is_dynamic_context) == (context, is_dynamic)
        assert info.input_modalities == lm.SupportedModalities(True, bool(vision_lengths), False, False)
        assert (info.vision_signature_selection, info.max_vision_token_budget) == (vision_lengths, -1)
        assert info.supported_backends_for_modality(VISION) == (["cpu", "gpu"] if vision_lengths else [])
        assert info.llm.default_sampler_params == lm.SamplerConfig(None, 0.0, 0.0)
        assert not (info.llm.supports_thinking() or info.llm.has_speculative_decoding_support())
    with pytest.raises(lm.ClosedError):
        info.llm.supports_thinking()


def test_flags(parts, tmp_path):
    others, graph = parts
    metadata = tf.metadata_section(
        supports_thinking=True,
        supports_function_calling=True,
        min_runtime_version="0.9",
        sampler_params={"type": "TOP_P", "k": 20, "p": 0.5, "temperature": 0.75},
        llm_model_type={"gemma4": {"max_num_patches": 2520}},
    )
    graphs = [
        tf.graph_section(graph, backend_constraint="gpu,cpu"),
        tf.graph_section(graph, "tf_lite_mtp_drafter"),
        tf.graph_section(graph, "tf_lite_audio_encoder_hw", backend_constraint="cpu"),
    ]
    info = lm.ModelInfo(tf.write_litertlm(tmp_path / "m.litertlm", tf.replaced(others, metadata, *graphs)))
    llm = info.llm
    assert llm.supports_thinking() and llm.supports_function_calling() and llm.has_speculative_decoding_support()
    assert (info.min_runtime_version, llm.max_vision_token_budget, info.max_context_tokens) == ("0.9", 280, 256)
    assert llm.default_sampler_params == lm.SamplerConfig(20, 0.5, 0.75)
    assert [info.supported_backends_for_modality(modality) for modality in (TEXT, AUDIO)] == [["gpu", "cpu"], ["cpu"]]


@pytest.mark.parametrize(
    ("items", "backends", "brand", "chip"),
    [
        ({"role": ARTISAN, "backend_constraint": "gpu_artisan"}, ["gpu"], "UNKNOWN", None),
        ({"backend_constraint": "npu", "soc_name": "SM8750"}, ["npu"], "UNKNOWN", "SM8750"),
        ({"backend_constraint": "google_tensor_artisan"}, ["npu"], "GOOGLE_TENSOR", None),
    ],
)
def test_files_that_do_not_run_here(parts, tmp_path, items, backends, brand, chip):
    info = lm.ModelInfo(tf.write_litertlm(tmp_path / "m.litertlm", [*parts[0], tf.graph_section(parts[1], **items)]))
    assert info.supported_backends_for_modality(TEXT) == backends
    assert (info.npu_brand_for_modality(TEXT).name, info.soc_name_for_modality(TEXT)) == (brand, chip)


def test_an_embedding_model(tmp_path):
    def encoder(length):
        g = Subgraph()
        g.outputs["encodings"] = g.op("MEAN", [g.input("embeddings", Tensor((1, length, 48))), [1]], (1, 48))
        return g

    graph = tf.tflite({f"encoder_1x{length}": encoder(length) for length in (128, 32)})
    sections = [Section(Kind.EMBEDDING_METADATA, {}, b""), tf.graph_section(graph, "tf_lite_text_encoder")]
    info = lm.ModelInfo(tf.write_litertlm(tmp_path / "m.litertlm", sections))
    assert (info.is_embedding_model, info.llm, info.max_context_tokens) == (True, None, 128)
    assert (info.embedding.dimension, info.embedding.signature_selection) == (48, [32, 128])


def test_a_checkpoint(tiny_models):
    info = lm.ModelInfo(tiny_models / "llama_f32.hf")
    assert (info.max_context_tokens, dataclasses.astuple(info.input_modalities)) == (512, (True, False, False, False))
    assert not info.llm.supports_function_calling()


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        lm.ModelInfo(tmp_path / "absent.litertlm")
