"""Writes GGUF files of random blocks, for the dense families."""

import functools
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.random_models import CHAT_TEMPLATE, SPECIAL_TOKENS, random_run, vocabulary
from benchmarks.random_shapes import CONFIGS, family_of, tensor_shapes
from litert_lm.graph.ggml import LAYOUTS

# The types that llama-quantize picks under these names, and "Q4_0_PURE" for its --pure.
RECIPES = ("Q4_0", "Q4_0_PURE", "Q8_0", "Q4_K_M")
_ARCHITECTURES = {
    name: gguf.MODEL_ARCH[name.upper()] for name in ("llama", "qwen2", "qwen3", "gemma3", "phi3", "smollm3")
}
# Roughly the root mean square of a block of random bytes whose scale is 1.
_SPREADS = {Type.Q4_0: 4.6, Type.Q5_0: 9.2, Type.Q8_0: 74, Type.Q4_K: 260, Type.Q6_K: 1370}
_PERIOD = 10_007


def write_gguf(model, path, recipe="Q4_0"):
    """`model` is a name from CONFIGS, or a config. Returns the path."""
    config = CONFIGS[model] if isinstance(model, str) else model
    family = family_of(config).replace("mistral", "llama")
    if family not in _ARCHITECTURES or recipe not in RECIPES:
        raise ValueError(f"Random GGUF files come in the families {list(_ARCHITECTURES)} and the recipes {RECIPES}.")
    writer = gguf.GGUFWriter(path, family)
    _describe(writer, config, recipe)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], config["num_hidden_layers"])
    makers = []
    for source, shape in tensor_shapes(config).items():
        name = names.get_name(source, (".weight", ".bias"))
        if len(shape) == 1:
            values = random_run(config, source, shape, shape[0]) + (family == "gemma3")  # GGUF has 1 + weight
            writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * shape[0])
            makers.append(functools.partial(values.astype, np.float32))
        else:
            kind = _type_of(name, shape, config, recipe)
            stored = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kind)
            makers.append(functools.partial(_random_blocks, kind, shape[1], stored, len(makers)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for make in makers:
        writer.write_tensor_data(make())
    writer.close()
    return Path(path)


def _describe(writer, c, recipe):
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_" + recipe.removesuffix("_PURE")])
    writer.add_context_length(c["max_position_embeddings"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_key_length(c["head_dim"])
    writer.add_value_length(c["head_dim"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_rope_freq_base(c.get("rope_theta", 1e4))
    writer.add_rope_dimension_count(int(c["head_dim"] * c.get("partial_rotary_factor", 1)))
    if family_of(c) in ("gemma3", "phi3"):
        writer.add_sliding_window(c.get("sliding_window") or 0)
    tokens, merges = vocabulary(c["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    special, normal = [gguf.TokenType.CONTROL.value], [gguf.TokenType.NORMAL.value]
    writer.add_token_types(special * len(SPECIAL_TOKENS) + normal * (len(tokens) - len(SPECIAL_TOKENS)))
    writer.add_bos_token_id(c["bos_token_id"])
    writer.add_eos_token_id(c["eos_token_id"])
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)


def _type_of(name, shape, config, recipe):
    kind = Type[recipe[:4]]
    if (
        recipe in ("Q4_0", "Q4_K_M")
        and name == ("token_embd" if config["tie_word_embeddings"] else "output") + ".weight"
    ):
        kind = Type.Q6_K
    if recipe == "Q4_K_M" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, count = int(name.split(".")[1]), config["num_hidden_layers"]
        if not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2:
            kind = Type.Q6_K
    return {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}.get(kind, kind) if shape[1] % 256 else kind


def _random_blocks(kind, columns, stored_shape, seed):
    layout = LAYOUTS[kind.name].fields
    blocks = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(_PERIOD * layout.itemsize)), layout)
    blocks["scale"] = columns**-0.5 / _SPREADS[kind]
    if "min" in layout.names:
        blocks["min"] = 7.5 * blocks["scale"]  # centres the values on zero
    return np.resize(blocks.view(np.uint8), stored_shape)
