"""GGUF files: their metadata and tensors, translated to what the model families read."""

from pathlib import Path

from litert_lm.graph import Graph
from litert_lm.loading import families, files
from litert_lm.loading.gguf import blocks, config, container, names, text
from litert_lm.loading.model import GraphOptions, Model, SamplerDefaults
from litert_lm.text.tokenizer import Tokenizer


def open_gguf(path: Path) -> Model:
    """`path` may be any part of a split model."""
    with files.interpreting(path):
        metadata, stored = container.read_model(path)
        fields = config.translate(metadata, stored, path)
        architecture = families.Architecture(fields, path)
        vocabulary = text.Vocabulary(metadata, path)
        conventions = vocabulary.conventions(architecture.name)
        suggested = {name: metadata.get(f"general.sampling.{name}") for name in ("top_k", "top_p", "temp")}
        top_k, top_p, temperature = (None if value is None else round(value, 6) for value in suggested.values())

    def load_graph(options: GraphOptions) -> Graph:
        with files.interpreting(path):
            tensors = names.translate(blocks.repack(stored, path), fields)
        return architecture.build(tensors, options.max_num_tokens)

    def load_tokenizer() -> Tokenizer:
        with files.interpreting(path):
            return vocabulary.load()

    sampler = SamplerDefaults(top_k if top_k and top_k > 0 else None, top_p, temperature)
    return Model(path, load_graph, load_tokenizer, conventions, architecture.max_context, sampler)
