"""Metadata, and one clear sentence for each bad file."""

import struct
import zlib

import numpy as np
import pytest
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata

import litert_lm as lm
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.litertlm.container import ARTISAN, DECODER, Kind, Section
from litert_lm.loading.model import SamplerDefaults
from litert_lm.text.metadata import Channel
from tests.support import mobile_gemma
from tests.support import tflite as tf
from tests.support.tflite import Subgraph, Tensor


@pytest.fixture
def edited(tiny_models, tmp_path):
    def write(*new, without=None, source="llama_f32"):
        sections = tf.replaced(tf.sections_of(tiny_models / f"{source}.litertlm"), *new)
        kept = [section for section in sections if without not in (section.kind, section.role)]
        return tf.write_litertlm(tmp_path / "édité model.litertlm", kept)

    return write


def assert_refused(path, error, cause):
    with pytest.raises(error, match=cause) as raised:
        lm.Engine(path, lm.Backend.CPU())
    message = str(raised.value)
    assert str(path) in message and message.endswith(".") and ". " not in message and "\n" not in message


def test_metadata(edited):
    metadata = tf.metadata_section(
        start_token={"token_str": "<bos>"},
        stop_tokens=[{"token_ids": {"ids": [1]}}, {"token_str": ".<end_of_turn>\n"}, {}],
        prompt_templates={"user": {"prefix": "U:", "suffix": "\n"}, "model": {"prefix": "A:"}},
        sampler_params={"type": "TOP_P", "k": 20, "p": 0.5, "temperature": 0.75},
        llm_model_type={"qwen3": {}},
        channels=[{"channel_name": "thought", "start": "<think>", "end": "</think>"}],
        suppress_tokens={"ids": [7, 8]},
    )
    model = open_model(edited(metadata))
    text = model.text
    assert (text.start_token, text.stop_tokens) == ("<bos>", ((1,), ".<end_of_turn>\n"))
    assert (text.chat_template, text.role_affixes) == (None, {"user": ("U:", "\n"), "assistant": ("A:", "")})
    assert (text.family, text.suppressed_tokens) == ("qwen3", (7, 8))
    assert text.channels == (Channel("thought", "<think>", "</think>"),)
    assert model.sampler == SamplerDefaults(20, 0.5, 0.75)


def test_a_file_may_want_no_start_token_and_may_lack_metadata(edited):
    assert open_model(edited(tf.metadata_section(start_token={"token_ids": {"ids": [-1]}}))).text.start_token is None
    assert open_model(edited(without=Kind.LLM_METADATA)).sampler == SamplerDefaults()


def test_caches_are_found_without_executor_metadata(edited):
    assert len(open_model(edited(without=Kind.EXECUTOR_METADATA)).load_graph(GraphOptions()).caches) == 2


def test_the_last_duplicate_wins_in_any_case_and_the_header_may_overrun(tiny_models, tmp_path):
    *others, graph = tf.sections_of(tiny_models / "llama_f32.litertlm")
    data = bytearray(
        tf.litertlm([*others, tf.graph_section(b"junk"), tf.graph_section(graph.data, graph.role.upper())])
    )
    struct.pack_into("<Q", data, 24, 64)
    (tmp_path / "m.litertlm").write_bytes(data)
    assert open_model(tmp_path / "m.litertlm").max_context == 256


def test_back_end_constraints(edited, tiny_models):
    graph = tf.sections_of(tiny_models / "llama_f32.litertlm")[-1].data
    assert open_model(edited(tf.graph_section(graph, backend_constraint="GPU, npu"))).backends == ("gpu",)
    assert_refused(edited(tf.graph_section(graph, backend_constraint="npu")), lm.UnsupportedModelError, "npu only")


@pytest.mark.parametrize("fraction", [0.00002, 0.0001, 0.01, 0.5, 0.99])
def test_a_cut_download(edited, fraction):
    path = edited()
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    assert_refused(path, lm.ModelFormatError, "cut short .* download")


def test_a_download_that_was_allocated_but_not_finished(edited):
    path = edited()
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert_refused(path, lm.ModelFormatError, "damaged")


def test_a_later_major_version(edited):
    path = edited()
    path.write_bytes(b"LITERTLM\2" + path.read_bytes()[9:])
    assert_refused(path, lm.UnsupportedModelError, r"version 2\.5\.0")


def test_an_artisan_file(edited):
    path = edited()
    sections = tf.sections_of(path)[:-1]
    tf.write_litertlm(path, [*sections, tf.graph_section(b"weights", ARTISAN, backend_constraint="gpu_artisan")])
    assert_refused(path, lm.UnsupportedModelError, r"artisan \(-gpu or -web\).* instead")


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (Section(Kind.LLM_METADATA, {}, b"\xff\xff"), "LlmMetadata section does not parse"),
        (Section(Kind.EXECUTOR_METADATA, {}, b"\xff\xff"), "ExecutorMetadata section does not parse"),
        (Section(Kind.TOKENIZER_JSON, {}, struct.pack("<Q", 9) + b"not zlib"), "does not unpack"),
        (Section(Kind.TOKENIZER_JSON, {}, struct.pack("<Q", 9) + zlib.compress(bytes(2**22))), "length that it states"),
        (Section(Kind.TOKENIZER_JSON, {}, struct.pack("<Q", 2**40) + zlib.compress(b"{}")), "impossible length"),
        (tf.tokenizer_section("{}"), "tokenizer does not parse"),
        (Section(Kind.SENTENCEPIECE, {}, b"junk"), "tokenizer does not parse"),
        (tf.graph_section(b"junk"), "no TFLite model"),
        (tf.graph_section(b"\xff\xff\0\0TFL3"), "outside its section"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_damaged_section(edited, section, cause):
    assert_refused(edited(section), lm.ModelFormatError, cause)


@pytest.mark.parametrize(
    ("source", "without", "cause"),
    [
        ("llama_f32", Kind.TOKENIZER_JSON, "no tokenizer"),
        ("gemma3_int8_extemb", "tf_lite_embedder", "lacks the tf_lite_embedder"),
        ("gemma3_int4b32_gpu_ring", Kind.EXECUTOR_METADATA, "window"),
    ],
)
def test_a_missing_section(edited, source, without, cause):
    assert_refused(edited(source=source, without=without), lm.ModelFormatError, cause)


def test_missing_weights(tiny_models, tmp_path):
    path = mobile_gemma.write(tmp_path, tiny_models)
    kept = [section for section in tf.sections_of(path) if (section.kind, section.role) != (Kind.WEIGHTS, DECODER)]
    assert_refused(tf.write_litertlm(path, kept), lm.ModelFormatError, "lacks the weights")


def test_bidirectional_attention(edited):
    settings = {"attention_mask_settings": {"attention_mask_type": "ATTENTION_MASK_TYPE_BIDIRECTIONAL"}}
    section = Section(Kind.EXECUTOR_METADATA, {}, ExecutorMetadata(llm_executor_metadata=settings).SerializeToString())
    assert_refused(edited(section), lm.UnsupportedModelError, "not causal")


def nested(g, x, depth, calls=1):
    """Composites within composites. Each level calls the next this many times."""

    def decompose(body, y):
        result = nested(body, y, depth - 1, calls) if depth else body.reshape(y, *y.shape)
        body.operators *= calls
        return [result]

    return g.composite("unknown", [x], decompose)[0]


BAD_GRAPHS = {
    "the op TOPK_V2, which": lambda g, x: g.op("TOPK_V2", [x, 1], x.shape),
    "the op CUSTOM:moe, which": lambda g, x: g.op("CUSTOM:moe", [x], x.shape),
    "input named 'pos_emb_cos'": lambda g, x: g.binary("ADD", x, g.input("pos_emb_cos", x.like())),
    "dynamic shapes": lambda g, x: g.op("ADD", [x, x], Tensor(x.shape, fields={7: np.array([1, -1], np.int32)})),
    "type COMPLEX64": lambda g, x: g.op("CAST", [x], Tensor(x.shape, "COMPLEX64")),
    "nest more than 8 deep": lambda g, x: nested(g, x, 9),
    "operands in all": lambda g, x: nested(g, x, 7, calls=30),
    "shapes do not fit": lambda g, x: g.op("ADD", [x, np.ones(3, np.float32)], x.shape),
    "does not fill its shape": lambda g, x: g.binary("ADD", x, Tensor(x.shape, data=np.ones(2, np.float32))),
    "impossible shape": lambda g, x: g.op("BROADCAST_TO", [x, [1]], (2**31 - 1, 2**31 - 1, 8)),
    "lacks an operand": lambda g, x: g.op("ADD", [x], x.shape),
    "outside its list": lambda g, x: g.binary("ADD", x, Tensor(x.shape, fields={2: np.uint32(999)})),
}


@pytest.mark.parametrize("cause", BAD_GRAPHS)
def test_a_bad_graph(edited, cause):
    g = Subgraph()
    tokens, table = g.input("tokens", Tensor((1,), "INT32")), np.ones((4, 8), np.float32)
    g.outputs["logits"] = BAD_GRAPHS[cause](g, g.op("EMBEDDING_LOOKUP", [tokens, table], Tensor((1, 8))))
    path = edited(tf.graph_section(tf.tflite({"decode": g})))
    assert_refused(path, (lm.ModelFormatError, lm.UnsupportedModelError), cause)
