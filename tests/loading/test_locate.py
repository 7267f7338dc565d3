"""Paths as users give them, and files as failed downloads leave them."""

import re
import shutil

import pytest

from benchmarks.random_gguf import write_gguf
from benchmarks.random_shapes import config
from litert_lm.errors import ModelFormatError, ModelNotFoundError
from litert_lm.loading import GraphOptions, open_model
from tests.support.checkpoints import TINY_CONFIGS, tiny_checkpoint

NOT_THE_FILE = {
    "is empty": b"",
    "is an HTML page": b"\n<!DOCTYPE html>\n<html><body>Please log in</body></html>",
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
}


def test_a_home_path_with_spaces_and_accents_that_is_read_only(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "mes modèles", "llama")
    for path in *folder.iterdir(), folder:
        path.chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    for name in "~/mes modèles", folder, folder / "model.safetensors":
        model = open_model(name)
        assert model.path == folder
        assert model.load_graph(GraphOptions()).output.shape == (320,)
    folder.chmod(0o755)


def test_a_relative_path_that_looks_like_a_hub_id(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "models" / "llama", "llama")
    monkeypatch.chdir(tmp_path)
    assert open_model("models/llama").path == folder


def test_a_folder_that_holds_one_model_file(tmp_path, tiny_models):
    with pytest.raises(ModelNotFoundError, match=r"holds no model\.safetensors, \.litertlm or GGUF"):
        open_model(tmp_path)
    path = write_gguf(TINY_CONFIGS["qwen3"], tmp_path / "qwen.gguf")
    (tmp_path / "mmproj-qwen.gguf").touch()
    assert open_model(tmp_path).path == path
    shutil.copyfile(tiny_models / "llama_f32.litertlm", tmp_path / "llama.litertlm")
    with pytest.raises(ModelNotFoundError, match=r"several models.*llama\.litertlm, qwen\.gguf"):
        open_model(tmp_path)


def test_the_content_decides_the_format(tmp_path, tiny_models):
    assert open_model(write_gguf(TINY_CONFIGS["qwen3"], tmp_path / "qwen.litertlm")).text.family == "qwen3"
    path = shutil.copyfile(tiny_models / "llama_f32.litertlm", tmp_path / "download")
    assert open_model(path).load_graph(GraphOptions()).output.size == 512
    path.write_bytes(b"PK\3\4 an archive")
    with pytest.raises(ModelFormatError, match=r"download is not a \.litertlm or GGUF file"):
        open_model(path)


@pytest.mark.parametrize("name", ["", "absent", "/absent/model", "./a/b", "models/absent.litertlm", "a/b/c", "a\0b"])
def test_a_missing_path(name):
    with pytest.raises(ModelNotFoundError, match=re.escape(f"{name!r} does not exist")):
        open_model(name)


@pytest.mark.parametrize("cause", NOT_THE_FILE)
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "a.gguf", "a.litertlm"])
def test_something_else_saved_as_the_file(name, cause, tmp_path):
    (tiny_checkpoint(tmp_path, "llama") / name).write_bytes(NOT_THE_FILE[cause])
    with pytest.raises(ModelFormatError, match=f"{name} {cause}.*; "):
        open_model(tmp_path / name if name.startswith("a.") else tmp_path)


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "litertlm"])
def test_a_download_that_was_made_full_size_and_half_filled_is_refused(tiny_models, tmp_path, kind):
    if kind == "gguf":
        path = write_gguf(config("llama", 320, 256, 288, 2, 4, 2, 64), tmp_path / "model.gguf", "Q4_K_M")
    elif kind == "safetensors":
        path = tiny_checkpoint(tmp_path, "llama") / "model.safetensors"
    else:
        path = shutil.copyfile(tiny_models / "llama_f32.litertlm", tmp_path / "model.litertlm")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ModelFormatError, match="download"):
        open_model(path).load_graph(GraphOptions())
