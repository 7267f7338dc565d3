"""A Hugging Face checkpoint: a folder with a config, safetensors weights and a tokenizer."""

import logging
import re
from pathlib import Path
from typing import Any

from litert_lm.graph import Graph
from litert_lm.loading import encoders, families, files, safetensors
from litert_lm.loading.model import GraphOptions, Model, SamplerDefaults
from litert_lm.loading.tokenizer_files import TokenizerFiles
from litert_lm.text.metadata import TextMetadata, TokenSpec

_log = logging.getLogger(__name__)
# What generation_config.json may suggest and a model's defaults cannot hold, with the values that do nothing.
_UNAPPLIED = {
    "repetition_penalty": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "num_beams": 1, "min_new_tokens": 0, "bad_words_ids": [], "sequence_bias": [], "begin_suppress_tokens": [],
}  # fmt: skip
# A multimodal checkpoint nests its decoder in one of these ways, beside its encoders and its speculation head.
_DECODER_PREFIX = re.compile(r"^(language_model\.model\.|model\.language_model\.|model\.text_model\.)")
NOT_DECODER = re.compile(
    r"(model\.)?(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio|mtp)\."
    r"|model\.(vision_model|connector)\."
    r"|.*\.rotary_emb\.inv_freq"
)


def open_checkpoint(folder: Path) -> Model:
    fields = files.read_json(folder / "config.json")
    with files.interpreting(folder / "config.json"):
        architecture = families.Architecture(encoders.decoder_fields(fields), folder / "config.json")
    if (folder / "adapter_config.json").exists():
        _log.warning("%s also holds a LoRA adapter, which applies only where a LoraConfig names it.", folder)
    stored = safetensors.read_folder(folder)
    tensors = {
        _DECODER_PREFIX.sub("model.", name).removeprefix("language_model."): tensor
        for name, tensor in stored.items()
        if not NOT_DECODER.match(name)
    }

    def load_graph(options: GraphOptions) -> Graph:
        return architecture.build(tensors, options.max_num_tokens)

    with files.interpreting(folder):
        vocabulary = TokenizerFiles(folder)
        generation = files.read_optional_json(folder / "generation_config.json")
        if unapplied := [name for name, neutral in _UNAPPLIED.items() if generation.get(name) not in (None, neutral)]:
            _log.warning("%s suggests %s, which is not applied by default.", folder, ", ".join(unapplied))
        text = TextMetadata(
            start_token=vocabulary.start_token(),
            stop_tokens=_stop_tokens(generation, fields, vocabulary),
            chat_template=vocabulary.chat_template,
            special_tokens=vocabulary.named_tokens,
            family=architecture.name,
            suppressed_tokens=tuple(map(int, generation.get("suppress_tokens") or ())),
        )
        towers = encoders.towers(folder, fields, stored, vocabulary.named_tokens)
        sampler = _sampler(generation)
        return Model(folder, load_graph, vocabulary.load, text, architecture.max_context, sampler, towers=towers)


def _stop_tokens(
    generation: dict[str, Any], config: dict[str, Any], vocabulary: TokenizerFiles
) -> tuple[TokenSpec, ...]:
    """The tokenizer's own end token counts too: chat tunings often change it and leave the configs as they were."""
    said = (source.get("eos_token_id") for source in (generation, config, config.get("text_config") or {}))
    ids: Any = next((ids for ids in said if ids is not None), [])
    stops: list[TokenSpec] = [(int(token),) for token in (ids if isinstance(ids, list) else [ids])]
    strings = generation.get("stop_strings") or []
    stops += map(str, [strings] if isinstance(strings, str) else strings)
    return (*stops, *filter(None, [vocabulary.named_tokens.get("eos_token")]))


def _sampler(generation: dict[str, Any]) -> SamplerDefaults:
    if not generation.get("do_sample") or generation.get("top_p") == 0:
        return SamplerDefaults()
    said = {"top_k": 50, "top_p": 1.0, "temperature": 1.0} | {
        name: value for name, value in generation.items() if value is not None
    }
    top_k, min_p = int(said["top_k"]) or None, float(said.get("min_p", 0)) or None
    return SamplerDefaults(top_k, float(said["top_p"]), float(said["temperature"]), min_p=min_p)
