"""Google's .litertlm files."""

from pathlib import Path

from litert_lm.graph import Graph
from litert_lm.loading.description import Description
from litert_lm.loading.files import map_file
from litert_lm.loading.litertlm import metadata
from litert_lm.loading.litertlm.container import DECODER, DRAFTER, Container, Kind, blaming
from litert_lm.loading.litertlm.decoder import Decoder
from litert_lm.loading.litertlm.description import describe
from litert_lm.loading.litertlm.towers import towers
from litert_lm.loading.model import GraphOptions, Model
from litert_lm.text.tokenizer import Tokenizer


def open_litertlm(path: Path) -> Model:
    return read_litertlm(map_file(path).data, path)


def describe_litertlm(path: Path) -> Description:
    data = map_file(path).data
    with blaming(path):
        return describe(Container(data))


def read_litertlm(data: memoryview, path: Path) -> Model:
    """`path` only names the bytes."""
    with blaming(path):
        container = Container(data)
        decoder = Decoder(container)
        llm = metadata.llm_metadata(container)
        tokenizer_section = metadata.tokenizer_section(container)
        section = container.find(Kind.GRAPH, DECODER)
        backends, max_context = section.runnable_backends if section else (), decoder.max_context

    def load_graph(options: GraphOptions) -> Graph:
        with blaming(path):
            return decoder.load_graph(options)

    def load_drafter(graph: Graph) -> Graph:
        from litert_lm.loading.litertlm.drafter import drafter_graph

        return drafter_graph(container, decoder, graph)

    def load_tokenizer() -> Tokenizer:
        with blaming(path):
            return metadata.load_tokenizer(tokenizer_section)

    text, sampler = metadata.text_metadata(llm), metadata.sampler_defaults(llm)
    drafter = load_drafter if container.find(Kind.GRAPH, DRAFTER) else None
    return Model(
        path,
        load_graph,
        load_tokenizer,
        text,
        max_context,
        sampler,
        backends,
        towers(container, path),
        load_drafter=drafter,
    )
