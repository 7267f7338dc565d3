"""Runs code that was written for readers, with a tiny model in place of each one that it names."""

import json
from pathlib import Path

import pytest

from litert_lm.loading import hub
from tests.support import media
from tests.support.adapters import write_adapter
from tests.support.chat import TOKENIZER, chat_model
from tests.support.models import SMOLLM2

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def readers_folder(tiny_models, tmp_path, monkeypatch):
    """The working folder, which holds model.litertlm. Only SmolLM2-135M stays real, for code whose text matters."""
    stand_in = chat_model(tiny_models, tmp_path / "stand-in")
    # Every id that the tokenizer lacks is a stop, which keeps random replies short.
    stops = [1, *range(TOKENIZER.vocabulary_size, 512)]
    (stand_in / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    download = hub.download
    encoders = {
        media.SMOLVLM: lambda: media.multimodal_model(tmp_path / "vision", "smolvlm"),
        "google/gemma-4-E2B-it": lambda: media.multimodal_model(tmp_path / "audio", "gemma4"),
        media.MINILM: lambda: media.sentence_model(tmp_path / "sentences", "bert"),
    }

    def download_tiny(name, file):
        return download(name, file) if name == SMOLLM2 else encoders.get(name, lambda: stand_in)()

    monkeypatch.setattr(hub, "download", download_tiny)
    media.picture().save(tmp_path / "photo.jpg")
    (tmp_path / "speech.wav").write_bytes(media.file_of("sound"))
    (tmp_path / "model.litertlm").symlink_to(tiny_models / "llama_f32.litertlm")
    write_adapter(tmp_path / "my-adapter", "attention")
    monkeypatch.chdir(tmp_path)
    return tmp_path
