"""Whole GGUF files."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_gguf import RECIPES, write_gguf
from benchmarks.random_shapes import config
from litert_lm.errors import (
    InvalidArgumentError,
    LiteRtLmError,
    ModelFormatError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from litert_lm.graph import ops
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.model import SamplerDefaults
from tests.fixtures.make_gguf import NAMES
from tests.support import cases
from tests.support.scoring import TOLERANCES, assert_answers, on_both_backends, open_engine

REFERENCES = cases.references()


def rewrite(source, target, metadata=None, change=lambda tensor: (tensor.data, tensor.tensor_type), **options):
    """A copy made by the gguf package, with keys set and tensors changed."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, kind = change(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def assert_is_the_checkpoint(path, name):
    with open_engine(path, "cpu", max_num_tokens=64) as engine:
        assert_answers(engine, *cases.tiny_case(far=False), REFERENCES[name])


def scores(path, backend, precision="float32"):
    prompt, target = cases.tiny_case(far=False)
    with open_engine(path, backend, precision, max_num_tokens=64) as engine, engine.create_session() as session:
        session.run_prefill([prompt])
        return session.run_text_scoring([target]).token_scores[0]


def as_floats(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32


@pytest.mark.parametrize("name", NAMES)
def test_a_conversion_gives_transformers_answers(name, converted):
    assert_is_the_checkpoint(converted / f"{name}.gguf", name.removesuffix(".older"))


@on_both_backends(RECIPES, float32=["Q4_K_M"])
def test_a_quantised_file_equals_its_expansion(name, backend, precision, tmp_path):
    path = write_gguf(config("llama", 320, 256, 288, 2, 4, 2, 64), tmp_path / "blocks.gguf", name)
    expected = scores(rewrite(path, tmp_path / "floats.gguf", change=as_floats), "cpu")
    assert scores(path, backend, precision) == pytest.approx(expected, abs=TOLERANCES[precision])
    assert 0.3 < np.std(expected) < 5  # random blocks make a model whose activations are of a usual size
    with pytest.raises(InvalidArgumentError, match="quantised already"):
        open_model(path).load_graph(GraphOptions("int4"))


@pytest.mark.parametrize("name", ["gemma3n", "gemma4", "qwen3_5"])
def test_every_matrix_may_be_quantised(name, converted, tmp_path):
    def to_q8_0(tensor):
        floats, kind = as_floats(tensor)
        if floats.ndim == 1 or floats.shape[-1] % 32:
            return floats, kind
        return gguf.quantize(floats, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0

    path = rewrite(converted / f"{name}.gguf", tmp_path / "blocks.gguf", change=to_q8_0)
    expected = scores(rewrite(path, tmp_path / "floats.gguf", change=as_floats), "cpu")
    assert scores(path, "cpu") == pytest.approx(expected, abs=1e-3)


def test_split_files(converted, tmp_path):
    rewrite(converted / "qwen3.gguf", tmp_path / "model.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    for path in first, second, tmp_path:
        assert_is_the_checkpoint(path, "qwen3")
    third.unlink()
    with pytest.raises(ModelNotFoundError, match=third.name):
        open_model(first)
    with pytest.raises(ModelFormatError, match="one of 3 parts"):
        open_model(first.rename(tmp_path / "renamed.gguf"))


def test_text_conventions(converted, tmp_path):
    extra = {"tokenizer.ggml.add_bos_token": True, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    model = open_model(rewrite(converted / "qwen3.gguf", tmp_path / "model.gguf", extra))
    assert model.text.start_token == (2,)
    assert model.text.stop_tokens == ((1,), (4,))  # <eos>, which the file names, and <|im_end|>, which it does not
    assert model.text.special_tokens["bos_token"] == "<bos>"
    assert "<|im_start|>assistant" in model.text.chat_template
    assert (model.sampler, model.max_context) == (SamplerDefaults(top_k=20, temperature=0.6), 4096)


def test_only_layers_in_the_checkpoints_order_are_named_for_lora(converted):
    graph = open_model(converted / "qwen3_5.gguf").load_graph(GraphOptions())
    names = {value.op.name for value in graph.values if isinstance(value.op, ops.Linear)}
    assert "model.layers.3.self_attn.q_proj" in names
    assert not any("linear_attn" in name for name in names)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("general.architecture", "mamba", "mamba"),
        ("qwen3.expert_count", 8, "expert_count"),
        ("qwen3.attention.max_alibi_bias", 8.0, "max_alibi_bias"),
        ("qwen3.attention.causal", False, "is_causal"),
        ("qwen3.rope.scaling.type", "spiral", "spiral"),
        ("qwen3.rope.dimension_count", 16, "partial_rotary_factor"),
        ("tokenizer.ggml.model", "rwkv", "rwkv"),
        ("tokenizer.ggml.pre", "novel", "novel"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(key, value, named, converted, tmp_path):
    with pytest.raises(UnsupportedModelError, match=named):
        open_model(rewrite(converted / "qwen3.gguf", tmp_path / "model.gguf", {key: value})).load_graph(GraphOptions())


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5, 0.99])
def test_a_cut_download(share, converted, tmp_path):
    data = (converted / "qwen3.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(data[: int(share * len(data))])
    with pytest.raises(ModelFormatError, match=r"cut\.gguf is cut short.*download it again"):
        open_model(tmp_path / "cut.gguf")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_header_raises_only_our_errors(data, converted, tmp_path_factory):
    name = data.draw(st.sampled_from(["llama", "gemma3n", "gemma4", "qwen3_5", "phi3"]))
    content = bytearray((converted / f"{name}.gguf").read_bytes())
    places = st.integers(0, 1500) | st.integers(0, 12_000)
    for at, byte in data.draw(st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=2)).items():
        content[at] = byte
    path = tmp_path_factory.mktemp("damaged") / "model.gguf"
    path.write_bytes(content)
    try:
        model = open_model(path)
        assert model.load_graph(GraphOptions()).output.size and model.load_tokenizer().vocabulary_size
    except LiteRtLmError as error:
        assert str(error).endswith(".")
