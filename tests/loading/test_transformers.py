"""Checkpoints give transformers' log-probabilities and greedy tokens, on both back ends."""

import json
import shutil

import pytest

from tests.support import cases
from tests.support.checkpoints import TINY_CONFIGS, tiny_checkpoint
from tests.support.models import golden, tiny_names
from tests.support.scoring import THOROUGH, TOLERANCES, assert_answers, on_both_backends, open_engine

REFERENCES = cases.references()


@on_both_backends(
    TINY_CONFIGS,
    float32=["llama", "smollm3", "qwen2", "qwen3-yarn", "phi3", "gemma4", "gemma3n", "lfm2", "qwen3_5"],
    default=["llama", "mistral-window", "gemma3"],
)
def test_each_family(name, precision, backend, tmp_path):
    with open_engine(tiny_checkpoint(tmp_path, name), backend, precision, max_num_tokens=64) as engine:
        assert_answers(engine, *cases.tiny_case(far=False), REFERENCES[name], precision)


@on_both_backends(cases.FAR_CHECKPOINTS, float32=["qwen3-yarn"])
def test_positions_past_2048(name, precision, backend, tmp_path):
    with open_engine(tiny_checkpoint(tmp_path, name), backend, precision, max_num_tokens=2176) as engine:
        assert_answers(engine, *cases.tiny_case(far=True), REFERENCES[f"{name} far"], precision)


@on_both_backends(tiny_names(".hf"))
def test_checkpoints_that_transformers_saved(name, precision, backend, tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models / f"{name}.hf", tmp_path / name, copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    # The goldens describe Google's conversions, which leave out the final soft cap.
    config.get("text_config", {})["final_logit_softcapping"] = None
    (folder / "config.json").write_text(json.dumps(config))
    with open_engine(folder, backend, precision, max_num_tokens=256) as engine:
        for case in golden(tiny_models, name)["prompts"]:
            with engine.create_session() as session:
                session.run_prefill([case["prompt"]])
                assert session.token_ids == [2, *case["prompt_ids"]]
                scores = session.run_text_scoring([case["scoring"]["target"]]).token_scores[0]
            assert scores == pytest.approx(case["transformers_f32"]["token_scores"], abs=TOLERANCES[precision])


def test_smollm2_on_the_cpu(smollm2):
    with open_engine(smollm2, "cpu") as engine:
        for name, (prompt, target) in cases.SMOLLM2_CASES.items():
            reference = REFERENCES[f"smollm2 {name}"]
            assert len(engine.tokenize(prompt)) == reference["prompt_length"]
            assert_answers(engine, prompt, target, reference)


@pytest.mark.parametrize("precision", TOLERANCES if THOROUGH else ["default"])
def test_smollm2_on_the_gpu(smollm2, precision, gpu_adapter):
    with open_engine(smollm2, "gpu", precision, max_num_tokens=2304) as engine:
        # A software adapter would take minutes over the long prompt.
        for name in ["near"] if engine.device_info.is_software else cases.SMOLLM2_CASES:
            assert_answers(engine, *cases.SMOLLM2_CASES[name], REFERENCES[f"smollm2 {name}"], precision)
