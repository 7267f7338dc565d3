"""Hub ids, against a stand-in for the hub that fills a real cache folder."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from benchmarks.random_gguf import write_gguf
from litert_lm.errors import ModelNotFoundError
from litert_lm.loading import GraphOptions, open_model
from tests.support.checkpoints import TINY_CONFIGS, tiny_checkpoint

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository owner/model has the files of `hub.folder`. Setting `hub.error` makes requests fail."""
    hub = SimpleNamespace(folder=tmp_path / "served", downloads=[], error=None)
    hub.folder.mkdir()
    cache = tmp_path / "cache" / "models--owner--model"

    def model_info(repository, timeout):
        if hub.error:
            raise hub.error
        siblings = [SimpleNamespace(rfilename=path.name) for path in hub.folder.iterdir()]
        return SimpleNamespace(sha=COMMIT, siblings=siblings)

    def download(repository, name):
        hub.downloads.append(name)
        for folder in "refs", f"snapshots/{COMMIT}":
            (cache / folder).mkdir(parents=True, exist_ok=True)
        (cache / "refs" / "main").write_text(COMMIT)
        return str(shutil.copyfile(hub.folder / name, cache / "snapshots" / COMMIT / name))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


def test_only_what_is_needed_is_downloaded_once_and_it_works_offline(hub):
    tiny_checkpoint(hub.folder, "llama")
    for name in "pytorch_model.bin", "consolidated.safetensors", "tokenizer.model", "modeling.py", "q4.gguf":
        (hub.folder / name).touch()
    path = open_model("owner/model").path
    assert open_model("owner/model").path == path
    assert hub.downloads == ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    hub.error = ConnectionError("no route")
    assert open_model("owner/model").load_graph(GraphOptions()).output.shape == (320,)


@pytest.mark.parametrize("shard", ["model.safetensors-00001-of-00001.safetensors", "weights.safetensors"])
def test_the_index_names_the_shards(hub, shard):
    (tiny_checkpoint(hub.folder, "llama") / "model.safetensors").rename(hub.folder / shard)
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": shard}}))
    assert open_model("owner/model").load_graph(GraphOptions()).output.shape == (320,)


def test_one_file_of_a_repository(hub):
    write_gguf(TINY_CONFIGS["qwen3"], hub.folder / "q4.gguf")
    (hub.folder / "Model.mmproj-f16.gguf").touch()
    assert open_model("owner/model").path.name == "q4.gguf"
    write_gguf(TINY_CONFIGS["qwen3"], hub.folder / "q8.gguf", "Q8_0")
    with pytest.raises(ModelNotFoundError, match=r"several models.*q4\.gguf, q8\.gguf"):
        open_model("owner/model")
    with pytest.raises(ModelNotFoundError, match=r"has no q5\.gguf; it has .*q8\.gguf"):
        open_model("owner/model/q5.gguf")
    assert open_model("owner/model/q8.gguf").path.name == "q8.gguf"
    assert hub.downloads == ["q4.gguf", "q8.gguf"]
    hub.error = ConnectionError("no route")
    assert open_model("owner/model/q8.gguf").path.name == "q8.gguf"
    with pytest.raises(ModelNotFoundError, match="not cached"):
        open_model("owner/model/q5.gguf")


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (errors.GatedRepoError("", response=MagicMock(status_code=401)), "is gated; accept its terms"),
        (errors.RepositoryNotFoundError("", response=MagicMock(status_code=404)), "check the spelling"),
        (ConnectionError("no route"), r"could not be downloaded \(no route\)"),
    ],
)
def test_a_failure_names_the_model_and_the_cure(error, cure, hub):
    hub.error = error
    with pytest.raises(ModelNotFoundError, match=f"owner/model .*{cure}"):
        open_model("owner/model")
