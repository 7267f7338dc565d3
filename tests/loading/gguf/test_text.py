"""A GGUF vocabulary gives the ids of the tokenizer that it was made from."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from benchmarks.compare_gguf import MULTILINGUAL
from litert_lm.loading import open_model
from litert_lm.loading.gguf.text import Vocabulary

TEXTS = [MULTILINGUAL, "the river", " the  river ", "\n"]


def load(tokens, architecture="llama", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.tokens": [token.encode() for token in tokens]}
    return Vocabulary(metadata, Path("model.gguf")).load()


def load_pieces(model, **keys):
    # The converter marks <unk> as a control token.
    types = np.array([TokenType.CONTROL if piece.type == piece.UNKNOWN else piece.type for piece in model.pieces])
    scores = np.array([piece.score for piece in model.pieces])
    return load([piece.piece for piece in model.pieces], model="llama", token_type=types, scores=scores, **keys)


@pytest.fixture
def pieces(tiny_models):
    return ModelProto.FromString((tiny_models / "gemma3_f32_sp.hf" / "tokenizer.model").read_bytes())


def test_byte_level_bpe(smollm2):
    source = json.loads((smollm2 / "tokenizer.json").read_bytes())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    types = np.full(len(tokens), TokenType.NORMAL)
    types[[added["id"] for added in source["added_tokens"]]] = TokenType.CONTROL
    merges = [merge.encode() for merge in source["model"]["merges"]]
    ours = load(tokens, model="gpt2", pre="smollm", token_type=types, merges=merges)
    original = open_model(smollm2).load_tokenizer()
    for text in *TEXTS, "<|im_start|>user\nhi<|im_end|>":
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| 12345|/|\n|helloWorld"),
        ("llama-bpe", "I|'M| |123|45|/\n|helloWorld"),
        ("qwen2", "I|'M| |1|2|3|4|5|/\n|helloWorld"),
        ("tekken", "I|'M| |1|2|3|4|5|/\n|hello|World"),
        ("gpt-4o", "I'M| |123|45|/\n|hello|World"),
    ],
)
def test_how_each_kind_splits_text(name, words):
    # Every run of characters is a token that merges can reach, so only the splitting keeps words apart.
    text, words = words.replace("|", ""), words.split("|")
    spelt = text.replace(" ", "Ġ").replace("\n", "Ċ")
    runs = sorted({spelt[start:end] for end in range(len(spelt) + 1) for start in range(end)}, key=len)
    merges = [f"{run[:cut]} {run[cut:]}".encode() for run in runs for cut in range(1, len(run))]
    tokenizer = load(runs, model="gpt2", pre=name, merges=merges)
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == words


@pytest.mark.parametrize("spaced", [False, True])
def test_sentencepiece(spaced, pieces):
    pieces.normalizer_spec.add_dummy_prefix = spaced
    original = SentencePieceProcessor(model_proto=pieces.SerializeToString())
    ours = load_pieces(pieces, add_space_prefix=spaced, unknown_token_id=3)
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
        assert ours.encode(f"<bos>{text}<eos>") == [2, *original.encode(text), 1]
        assert ours.decode(ours.encode(text)) == text


def test_phi3_markers_swallow_the_space_after_them(pieces):
    tokenizer = load_pieces(pieces, architecture="phi3")
    assert tokenizer.encode("<start_of_turn>\nthe") == [4, *tokenizer.encode("the")]
