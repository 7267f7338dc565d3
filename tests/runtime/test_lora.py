import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import litert_lm as lm
from tests.support.adapters import ADAPTERS, PROMPT, TARGET, adapter_tensors, write_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import BACKENDS, decode, prefilled
from tests.support.executors import executor_of
from tests.support.models import FIXTURES

PEFT = json.loads((FIXTURES / "lora-scores.json").read_text())
LITERT_FILE = FIXTURES / "lora-attention.tflite"
LAYER = "base_model.model.model.layers.0.self_attn"


def scores(engine, adapter, target=TARGET, prompt=PROMPT):
    with prefilled(engine, prompt, lora_config=lm.LoraConfig(adapter)) as session:
        return session.run_text_scoring([target]).token_scores[0]


@pytest.fixture
def base(tiny_models):
    return tiny_models / "llama_f32.hf"


@pytest.mark.parametrize("model", ["llama_f32.hf", "llama_f32.litertlm"])
def test_scores_equal_pefts(tiny_models, tmp_path, backend, model):
    exact = lm.ActivationDataType.FLOAT32
    with lm.Engine(tiny_models / model, BACKENDS[backend], 32, activation_data_type=exact) as engine:
        before = scores(engine, None)
        for name in ADAPTERS if model.endswith(".hf") else ["all"]:
            assert scores(engine, write_adapter(tmp_path / name, name)) == pytest.approx(PEFT[name], abs=1e-3)
        assert scores(engine, LITERT_FILE) == pytest.approx(PEFT["attention"], abs=1e-3)
        assert scores(engine, None) == pytest.approx(before, abs=1e-5)


def test_a_quantised_base(base, tmp_path):
    engine = lm.Engine(base, lm.Backend.CPU(), quantization="int8")
    distances = [
        np.abs(np.subtract(scores(engine, path), PEFT["all"])).max() for path in (write_adapter(tmp_path, "all"), None)
    ]
    assert distances[0] < 0.2 and distances[1] > 2


@pytest.mark.parametrize("parts", ["q", "k", "v", "qv", "qkv"])
def test_separate_updates_land_on_their_rows_of_a_fused_product(tmp_path, parts):
    engine = lm.Engine(tiny_checkpoint(tmp_path / "model", "phi3"), lm.Backend.CPU())
    generator = np.random.default_rng(0)
    down, up = (generator.normal(0, 0.2, shape).astype(np.float32) for shape in ((2, 64), (128, 2)))
    separate = {}
    for part, rows in zip("qkv", (up[:64], up[64:96], up[96:]), strict=True):
        rows *= part in parts
        if part in parts:
            separate |= {f"{LAYER}.{part}_proj.lora_A.weight": down, f"{LAYER}.{part}_proj.lora_B.weight": rows}
    fused = {f"{LAYER}.qkv_proj.lora_A.weight": down, f"{LAYER}.qkv_proj.lora_B.weight": up}
    results = []
    for name, tensors in (("separate", separate), ("fused", fused)):
        save_file(tensors, write_adapter(tmp_path / name, "attention") / "adapter_model.safetensors")
        results.append(scores(engine, tmp_path / name, [30, 31], [2, 40, 41]))
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert results[0] != pytest.approx(scores(engine, None, [30, 31], [2, 40, 41]), abs=1e-2)


def test_adapters_share_an_engine_but_no_prefix(strict_engine, base, tmp_path):
    configs = [lm.LoraConfig(path) for path in (None, write_adapter(tmp_path, "all"), LITERT_FILE)]
    prompt = PROMPT * 5
    alone = [decode(prefilled(strict_engine(base), prompt, lora_config=config), 12) for config in configs]
    assert len(set(map(tuple, alone))) == 3
    engine = strict_engine(base)
    sessions = [prefilled(engine, prompt, lora_config=config) for config in configs]
    sessions.append(sessions[1].clone())
    streams = [session.run_decode_async(max_output_tokens=12) for session in sessions]
    while [stream for stream in streams if next(stream, None)]:
        pass
    assert [session.token_ids[len(prompt) :] for session in sessions] == [*alone, alone[1]]


def test_an_adapter_is_reloaded_when_saved_again_and_freed_when_unused(strict_engine, base, tmp_path):
    engine = strict_engine(base)
    first = scores(engine, write_adapter(tmp_path, "some"))
    assert scores(engine, tmp_path / "adapter_config.json") == first and not executor_of(engine).details("forget")
    os.utime(write_adapter(tmp_path, "some", seed=1) / "adapter_model.safetensors", (1, 1))
    assert scores(engine, tmp_path) != first and len(executor_of(engine).details("forget")) == 1


@pytest.mark.parametrize(
    "fields", [{"lora_rank": 4}, {"backend_config": lm.GpuArtisanConfig(supported_lora_ranks=[4, 8])}]
)
def test_rank_limits(strict_engine, base, tmp_path, fields):
    engine = strict_engine(base, **fields)
    assert scores(engine, write_adapter(tmp_path, "some")) == pytest.approx(PEFT["some"], abs=1e-3)
    with pytest.raises(lm.InvalidArgumentError, match="has rank 2"):
        scores(engine, LITERT_FILE)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alpha_pattern": {"(a+)+b": 1}}, "alpha_pattern"),
        ({"lora_alpha": None}, "malformed"),
        ({"tensors": {"base_model.model.lm_head.weight": zeros(512, 64)}}, "lm_head.weight"),
        ({"tensors": {f"{LAYER}.q_proj.lora_A.weight": zeros(2, 48)}}, "q_proj is 64 x 48"),
        ({"tensors": {f"{LAYER}.q_proj.lora_A.weight": zeros(3, 64)}}, "two matrices"),
        ({"tensors": {f"{LAYER}.z_proj.lora_A.weight": zeros(2, 64)}}, "missing"),
        ({"tensors": {name.replace(".1.", ".7."): t for name, t in adapter_tensors("attention").items()}}, "layers.7"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(strict_engine, base, tmp_path, changes, message):
    with pytest.raises(lm.LiteRtLmError, match=message):
        scores(strict_engine(base), write_adapter(tmp_path, "attention", **changes))


def test_an_adapter_from_a_multimodal_wrapper_and_a_cache_of_links(strict_engine, base, tmp_path):
    engine, link = strict_engine(base), write_adapter(tmp_path, "attention") / "adapter_model.safetensors"
    link.unlink()
    link.symlink_to(tmp_path / "blob")
    vision = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    tensors = {name.replace("layers", "text_model.layers"): each for name, each in adapter_tensors("attention").items()}
    tensors |= {f"{vision}.lora_A.weight": zeros(2, 8) + 1, f"{vision}.lora_B.weight": zeros(8, 2)}
    save_file(tensors, tmp_path / "blob")
    assert scores(engine, link) == pytest.approx(PEFT["attention"], abs=1e-3)
    save_file(tensors | {f"{vision}.lora_B.weight": zeros(8, 2) + 1}, tmp_path / "blob")
    with pytest.raises(lm.UnsupportedModelError, match="only the text decoder"):
        scores(strict_engine(base), link)


def test_missing_and_damaged_files(strict_engine, base, tmp_path):
    engine, path, whole = strict_engine(base), tmp_path / "adapter.tflite", LITERT_FILE.read_bytes()
    for missing in (path, tmp_path):
        with pytest.raises(lm.ModelNotFoundError):
            scores(engine, missing)
    for length in (0, 6, 100, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(lm.ModelFormatError, match=r"adapter\.tflite"):
            scores(engine, path)
