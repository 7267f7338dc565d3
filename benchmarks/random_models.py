"""Writes models with random weights and the shapes of published ones, for timing.

    python -m benchmarks.random_models gemma3-1b FOLDER               a bfloat16 safetensors checkpoint
    python -m benchmarks.random_models llama3.2-1b FILE.gguf Q4_K_M   a GGUF file that llama.cpp loads too

Each tensor repeats a run of random values, so writing goes at the speed of the disk.
"""

import argparse
import functools
import itertools
import json
import math
import string
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.random_shapes import CONFIGS, family_of, tensor_shapes

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PERIOD = 1_000_003  # a prime, so that the repeats fall on different columns


def vocabulary(size):
    """A byte-level BPE's tokens and merges: every byte, then all short words in order."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = SPECIAL_TOKENS + [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    letters = string.ascii_lowercase
    spellings = (itertools.product("Ġ" + letters, *[letters] * length) for length in itertools.count(1))
    words = list(map("".join, itertools.islice(itertools.chain.from_iterable(spellings), size - len(tokens))))
    return tokens + words, [f"{word[:-1]} {word[-1]}" for word in words]


@functools.cache
def _noise(period):
    return np.random.RandomState(0).standard_normal(period)  # numpy promises that this generator never changes


def random_run(config, name, shape, period):
    """The values that a tensor repeats, sized so that activations stay near 1."""
    noise = np.roll(_noise(period), zlib.crc32(name.encode()) % period)[: math.prod(shape)]
    if len(shape) > 1:
        return noise * (2 if "embed_tokens." in name or "lm_head" in name else 1) * shape[-1] ** -0.5
    if name.endswith(("bias", "A_log")):
        return 0.2 * noise
    gains = 1 + 0.2 * noise
    if name in ("model.norm.weight", "model.embedding_norm.weight"):
        gains[::2] *= -1  # or a tied head would repeat its input
    if "q_norm" in name and family_of(config) in ("gemma4", "gemma3n"):
        gains *= shape[0] ** -0.5  # these do not scale their attention scores
    adds_one = family_of(config) in ("gemma3", "qwen3_5") and "linear_attn" not in name
    return gains - adds_one


def write_checkpoint(model, folder, period=PERIOD):
    """`model` is a name from CONFIGS, or a config. Returns the folder."""
    config = CONFIGS[model] if isinstance(model, str) else model
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shapes, header, end = tensor_shapes(config), {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, shape in shapes.items():
            run = random_run(config, name, shape, period).astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16)
            for left in range(math.prod(shape), 0, -len(run)):
                file.write(run[:left])
    names = dict(zip(("pad_token", "eos_token", "bos_token"), SPECIAL_TOKENS, strict=False))
    for name, content in {
        "config.json": config,
        "tokenizer.json": _tokenizer(config["vocab_size"]),
        "tokenizer_config.json": names | {"chat_template": CHAT_TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"},
    }.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def _tokenizer(size):
    tokens, merges = vocabulary(size)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text} | flags for token, text in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {text: token for token, text in enumerate(tokens)}, "merges": merges},
    }


if __name__ == "__main__":
    from benchmarks.random_gguf import RECIPES, write_gguf

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("path", type=Path)
    parser.add_argument("recipe", nargs="?", choices=RECIPES, default="Q4_0")
    arguments = parser.parse_args()
    if arguments.path.suffix == ".gguf":
        write_gguf(arguments.model, arguments.path, arguments.recipe)
    else:
        write_checkpoint(arguments.model, arguments.path)
