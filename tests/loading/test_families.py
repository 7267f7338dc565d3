"""What families refuse, and the form of the graphs that they build. test_transformers.py checks their maths."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from litert_lm.errors import LiteRtLmError, ModelFormatError, UnsupportedModelError
from litert_lm.graph import ops
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.families import FAMILIES
from litert_lm.loading.safetensors import read_folder
from tests.support import cases
from tests.support.checkpoints import TINY_CONFIGS, edit_json, tiny_checkpoint
from tests.support.scoring import assert_answers, open_engine


def load(folder):
    return open_model(folder).load_graph(GraphOptions())


def edit_tensors(folder, edit):
    tensors = {name: tensor.astype(np.float32) for name, tensor in read_folder(folder).items()}
    save_file(edit(tensors), folder / "model.safetensors")


def test_every_family_is_compared_with_transformers():
    assert {config["model_type"].removesuffix("_text") for config in TINY_CONFIGS.values()} == set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "field", "value", "named"),
    [
        ("llama", "model_type", "mamba", "mamba.*supported types are llama"),
        ("llama", "quantization_config", {"quant_method": "awq"}, "awq"),
        ("llama", "hidden_act", "mish", "mish"),
        ("llama", "rope_scaling", {"rope_type": "spiral"}, "spiral"),
        ("llama", "rope_parameters", {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("llama", "rope_interleaved", True, "rope_interleaved"),
        ("llama", "layer_types", ["sliding_attention"] * 2, "sliding_attention"),
        ("qwen3", "layer_types", ["chunked_attention"] * 2, "chunked_attention"),
        ("gemma3", "attn_logit_softcapping", 50.0, "attn_logit_softcapping"),
        ("gemma3", "use_bidirectional_attention", True, "use_bidirectional_attention"),
        ("gemma4", "enable_moe_block", True, "enable_moe_block"),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 4}}, "per_layer_config"),
        ("gemma3n", "altup_active_idx", 1, "altup_active_idx"),
        ("llama", "num_hidden_layers", 1, "does not use, such as model.layers.1."),
        ("llama", "mlp_bias", False, "does not use, such as model.layers.0.mlp.down_proj.bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, field, value, named, tmp_path):
    edit_json(tiny_checkpoint(tmp_path, name) / "config.json", **{field: value})
    with pytest.raises(UnsupportedModelError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("num_hidden_layers", 3, "model.layers.2.input_layernorm.weight"),
        ("num_hidden_layers", 10**12, "num_hidden_layers"),
        ("num_attention_heads", "4", "num_attention_heads"),
        ("num_key_value_heads", 4, "shapes do not fit"),
        ("rms_norm_eps", -1, "rms_norm_eps"),
        ("rms_norm_eps", 1e300, "rms_norm_eps"),
        ("rope_scaling", {"rope_type": "linear", "factor": float("nan")}, "not finite"),
    ],
)
def test_a_config_that_does_not_fit(field, value, named, tmp_path):
    edit_json(tiny_checkpoint(tmp_path, "llama") / "config.json", **{field: value})
    with pytest.raises(ModelFormatError, match=named):
        load(tmp_path)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_bad_field_raises_only_our_errors(data, tmp_path_factory):
    name = data.draw(st.sampled_from(list(TINY_CONFIGS)))
    field = data.draw(st.sampled_from([*TINY_CONFIGS[name], "text_config", "rope_parameters", "per_layer_config"]))
    value = data.draw(st.sampled_from([None, 0, 1, -1, 0.5, 10**18, 1e400, "x", [], [1], [[]] * 9, {}, {"1": 1}, True]))
    folder = tiny_checkpoint(tmp_path_factory.mktemp("fields"), name)
    edit_json(folder / "config.json", **{field: value})
    try:
        assert load(folder).output.size
    except LiteRtLmError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_checkpoint(prefix, tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma3")
    (folder / "config.json").unlink()
    edit_json(folder / "config.json", model_type="gemma3", text_config=TINY_CONFIGS["gemma3"])
    tower = {"vision_tower.embeddings.weight": np.zeros((2, 2), np.float32)}
    edit_tensors(folder, lambda tensors: tower | {prefix + name[6:]: tensor for name, tensor in tensors.items()})
    with open_engine(folder, "cpu") as engine:
        assert_answers(engine, *cases.tiny_case(far=False), cases.references()["gemma3"])


@pytest.mark.parametrize(("stored_times", "tied"), [(None, True), (1, True), (2, False)])
def test_a_tied_head_is_one_weight(stored_times, tied, tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3")
    if stored_times:
        edit_tensors(folder, lambda all: all | {"lm_head.weight": all["model.embed_tokens.weight"] * stored_times})
    graph = load(folder)
    assert (graph.output.op.weight is graph.embeddings.op.table) == tied


def test_linears_carry_their_module_paths(tmp_path):
    graph = load(tiny_checkpoint(tmp_path, "llama"))
    names = {value.op.name + ".weight" for value in graph.values if isinstance(value.op, ops.Linear)}
    matrices = {name for name, tensor in read_folder(tmp_path).items() if tensor.ndim == 2}
    assert names == matrices - {"model.embed_tokens.weight"}


def test_yarns_attn_factor_multiplies_its_magnitude(tmp_path):
    """DeepSeek-R1-0528-Qwen3 has this one, which cancels the gain."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = tiny_checkpoint(tmp_path, "qwen3", rope_scaling=yarn | {"attn_factor": 0.8782488562869419})
    values = open_model(folder).load_graph(GraphOptions()).values
    (magnitude,) = {value.op.magnitude for value in values if isinstance(value.op, ops.Rope)}
    assert magnitude == pytest.approx(1)


def test_yarn_lengthens_the_context(tmp_path):
    assert open_model(tiny_checkpoint(tmp_path, "qwen3-yarn", max_position_embeddings=256)).max_context == 4096
