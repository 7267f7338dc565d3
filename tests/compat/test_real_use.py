"""google.json holds what real_use.py observed under litert-lm-api 0.20.1."""

import dataclasses
import json
from pathlib import Path

import litert_lm as lm
from tests.compat.real_use import observe
from tests.support.media import sentence_model

GOOGLE = json.loads((Path(__file__).parent / "google.json").read_text(encoding="utf-8"))
PUBLIC_NAMES = GOOGLE.pop("public names")

# Ours from Google's, for each difference that docs/migrating.md lists and the script meets.
DIFFERENCES = {
    "format without a provider": lambda _: "yes",
    "tokens of a turn after a cut reply": lambda count: count + 2,  # <end_of_turn> and a newline close the reply
    "optional parameter": lambda _: {"type": ["array", "null"], "items": {"type": "number"}},
}


def test_a_program_observes_the_same_under_both_packages(tiny_models):
    expected = {key: DIFFERENCES.get(key.partition(": ")[2], lambda same: same)(seen) for key, seen in GOOGLE.items()}
    assert observe(tiny_models) == expected


def test_every_public_name_of_googles_exists(tiny_models, tmp_path):
    path = tiny_models / "llama_f32.litertlm"
    with lm.Engine(path, lm.Backend.CPU()) as engine:
        # Some of Google's class attributes are instance attributes here.
        instances = {
            "Engine": engine,
            "Benchmark": lm.Benchmark(path, lm.Backend.CPU()),
            "EmbeddingEngine": lm.EmbeddingEngine(sentence_model(tmp_path, "bert"), lm.Backend.CPU()),
            "ModelInfo": lm.ModelInfo(path),
        }
        missing = [
            f"{name}.{attribute}"
            for name, attributes in PUBLIC_NAMES.items()
            for owner in [instances.get(name.removeprefix("Abstract")) or getattr(lm, name)]
            for attribute in attributes
            if not hasattr(owner, attribute) and attribute not in getattr(owner, "__dataclass_fields__", ())
        ]
    assert missing == []


def test_what_googles_benchmark_command_does(tiny_models, caplog):
    path = tiny_models / "llama_f32.litertlm"
    info = lm.Benchmark(path, lm.Backend.CPU(), prefill_tokens=8, decode_tokens=4, max_num_tokens=4096).run()
    assert "lowered from 4096 to the model's limit, 256" in caplog.text
    again = lm.interfaces.BenchmarkInfo(*dataclasses.astuple(info)[:6])
    assert (again.last_prefill_token_count, again.last_decode_token_count) == (8, 4)
    assert again.init_time_in_second > 0 and again.last_decode_tokens_per_second > 0
