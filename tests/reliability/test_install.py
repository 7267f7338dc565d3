"""Each way to install the package gives one that runs outside the checkout. Dependencies are the tests' own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import litert_lm as lm

MAIN_JOB = """
import os, sys, litert_lm as lm
assert lm.__file__.startswith(os.getcwd())
exact = lm.ActivationDataType.FLOAT32
engine = lm.Engine(sys.argv[1], lm.Backend.GPU(), activation_data_type=exact, cache_dir=":nocache")
print(engine.generate("Hello", lm.SamplerConfig(top_k=1), max_output_tokens=3).token_ids)
"""


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def built(kind, folder):
    run(Path(__file__).parents[2], sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder)
    (archive,) = folder.iterdir()
    return archive


def git_url(folder):
    shutil.unpack_archive(built("sdist", folder / "dist"), folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message", "All"]:
        run(source, "git", *identity, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.usefixtures("gpu_adapter")
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_generates(tiny_models, tmp_path, kind):
    source = git_url(tmp_path) if kind == "git" else built(kind, tmp_path / "dist")
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(tmp_path, sys.executable, "-m", "pip", "install", *offline, "--target", "site", source)
    model = tiny_models / "llama_f32.litertlm"
    with lm.Engine(model, lm.Backend.CPU()) as engine:
        expected = engine.generate("Hello", lm.SamplerConfig(top_k=1), max_output_tokens=3).token_ids
    # Python finds the copy in its working folder first.
    assert run(tmp_path / "site", sys.executable, "-c", MAIN_JOB, model) == f"{expected}\n"
