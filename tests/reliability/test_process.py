import subprocess
import sys
from pathlib import Path

import pytest

import litert_lm as lm
from tests.reliability import scaling
from tests.reliability.soak import soak
from tests.support.checkpoints import tiny_checkpoint


def run_python(*arguments):
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result


def test_a_process_survives_everyday_mishaps(checkpoints, backend):
    result = run_python("-m", "tests.reliability.mishaps", checkpoints["llama"], backend)
    assert result.stdout == "survived\n" and "Traceback" not in result.stderr


def test_importing_is_silent_and_loads_nothing_heavy():
    heavy = ["numpy", "wgpu", "asyncio", "jinja2", "tokenizers", "sentencepiece", "llguidance", "huggingface_hub"]
    result = run_python("-c", f"import sys, litert_lm; assert not sys.modules.keys() & {heavy}")
    assert result.stdout == result.stderr == ""


def test_a_short_soak(strict_engine):
    *_, (wrong, _, _, slots, _) = soak(strict_engine("gemma3", max_cache_slots=4), 120, threads=6, cases=10, rounds=2)
    assert (wrong, slots) == (0, 1)


@pytest.mark.parametrize("job", scaling.USUAL)
def test_ten_times_the_job_is_about_ten_times_the_work(tmp_path, job):
    with lm.Engine(tiny_checkpoint(tmp_path, "mistral-window"), lm.Backend.CPU(), 4096) as engine:
        assert scaling.growth(engine, job, scaling.calls) < 12.5  # 160 prompts search 32 slots, and 16 only 16
