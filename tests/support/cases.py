"""The inputs for which tests/fixtures/references.json has transformers' answers."""

import json
import shutil

from tests.support.checkpoints import edit_json
from tests.support.models import FIXTURES

REFERENCES = FIXTURES / "references.json"
GREEDY_STEPS = 8
# These are also run past position 2,048.
FAR_CHECKPOINTS = ("llama", "qwen3-yarn", "phi3-long", "gemma3")


def references():
    return json.loads(REFERENCES.read_text(encoding="utf-8"))


def tiny_case(far):
    """A prompt's ids, longer than any tiny window, and the ids to score after it."""
    length = 2100 if far else 29
    ids = [2] + [5 + (7 * at**3 + 31 * at) % 293 for at in range(length + 16)]
    return ids[:length], ids[length:]


_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_LEDGER = "".join(f"Crate {crate} holds {crate * 7919 % 100_000} bolts.\n" for crate in range(100, 240))
# A prompt and a target. The second prompt has 2,200 tokens, and its answer is copied from it.
SMOLLM2_CASES = {
    "near": (_CHAT.format("Why is the sky blue?"), "Air scatters blue light more than red."),
    "far": (f"{_LEDGER}The key code is 4817305.\nOnce more: the key code is", " 4817305."),
}

TOKENIZER_TEXTS = [
    "the river", " the river", "the  river\n\nand   stone ", "naïve 河 🌊", "<bos>the<eos> stone<eos>stone",
    "<|user|>\nthe river<|end|>\n<|assistant|>\n", "a <think>quiet</think> teacher", "<start_of_turn>user\nthe",
]  # fmt: skip
TOKENIZER_CONFIGS = {
    "gemma": {"tokenizer_class": "GemmaTokenizer"},
    "llama": {"tokenizer_class": "LlamaTokenizer", "legacy": False},
    "llama-legacy": {"tokenizer_class": "LlamaTokenizer", "legacy": True},
    "llama-no-space": {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
}


def sentencepiece_checkpoint(tiny_models, folder, name):
    """A checkpoint that has only a tokenizer.model, to which its tokenizer_config.json adds tokens."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    shutil.copytree(tiny_models / "gemma3_f32_sp.hf", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    model = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    model.normalizer_spec.add_dummy_prefix = name != "gemma"
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    added = {
        512 + index: {
            "content": text, "special": "|" in text, "rstrip": "|" in text and name != "gemma",
            "lstrip": False, "normalized": False, "single_word": False,
        }
        for index, text in enumerate(["<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>"])
    }  # fmt: skip
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, **TOKENIZER_CONFIGS[name])
    return folder
