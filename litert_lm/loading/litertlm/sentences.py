"""An embedding file: a token embedder, and an encoder for each of a few lengths that pools as well."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from litert_lm_builder.runtime.proto import embedding_metadata_pb2

from litert_lm.errors import InvalidArgumentError, ModelFormatError
from litert_lm.graph import Graph, build
from litert_lm.loading.files import map_file
from litert_lm.loading.litertlm import metadata
from litert_lm.loading.litertlm.container import Container, Kind, blaming
from litert_lm.loading.litertlm.decoder import EMBEDDERS, embedder
from litert_lm.loading.litertlm.signatures import Function, functions
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.importer import Importer
from litert_lm.media.sentences import SentenceEncoder
from litert_lm.media.stage import STEP_ROWS, Run, Stage
from litert_lm.text.stops import spec_ids

_ENCODER = "tf_lite_text_encoder"


class TextEncoder(SentenceEncoder):
    normalizes, wraps_each_chunk = True, False

    def __init__(self, path: Path, min_length: int, max_length: int | None) -> None:
        with blaming(path):
            container = Container(map_file(path).data)
            section = container.find(Kind.GRAPH, _ENCODER)
        if not section:
            raise ModelFormatError(f"{path} has no text encoder, so it is not an embedding model; use Engine for it.")
        with blaming(path):
            self.backends, self.prompts = section.runnable_backends, {}
            encoders = functions(container, _ENCODER, path)
            for encoder in encoders:
                encoder.expect(*EMBEDDERS, "input_mask")
                require(len(encoder.inputs.get("embeddings", ())) == 3, "its encoder takes no embeddings")
            sizes = {math.prod(encoder.outputs[encoder.main_output]) for encoder in encoders}
            require(len(sizes) == 1, "its encoders give vectors of different sizes")
            wanted = {name for encoder in encoders for name in encoder.inputs}
            self._embedders = {name: _stage(container, role) for name, role in EMBEDDERS.items() if name in wanted}
            self.tokenizer = metadata.load_tokenizer(metadata.tokenizer_section(container))
            settings = metadata.parse(embedding_metadata_pb2.EmbeddingMetadata, container.find(Kind.EMBEDDING_METADATA))
        specs = metadata.token_spec(settings.bos_token), metadata.token_spec(settings.eos_token)
        self.start_ids, self.end_ids = (list(spec_ids(spec, self.tokenizer)) if spec else [] for spec in specs)

        self.size = sizes.pop()
        lengths = sorted(map(_length, encoders))
        if max(min_length, max_length or 0) > lengths[-1]:
            raise InvalidArgumentError(f"{path} takes at most {lengths[-1]} tokens; lower the input lengths.")
        # As in Google's runtime, the limit is the first length that covers the one asked for.
        asked = max(min_length, max_length or min(max(settings.max_input_length, 0), lengths[-1]) or lengths[-1])
        self.max_length = next(length for length in lengths if length >= asked)
        self._encoders = sorted((each for each in encoders if _length(each) >= min_length), key=_length)

    def pooled(self, inputs: Iterable[list[int]], run: Run) -> Iterator[np.ndarray]:
        return (self._embed_one(ids, run) for ids in inputs)

    def _embed_one(self, ids: list[int], run: Run) -> np.ndarray:
        encoder = next(each for each in self._encoders if _length(each) >= len(ids))
        padded = ids + [0] * (_length(encoder) - len(ids))
        steps = [padded[at : at + STEP_ROWS] for at in range(0, len(padded), STEP_ROWS)]
        arrays = {name: np.concatenate(list(run(stage, steps))) for name, stage in self._embedders.items()}
        return encoder(run, arrays | {"input_mask": np.arange(len(padded)) < len(ids)})[encoder.main_output].ravel()


def _length(encoder: Function) -> int:
    return encoder.inputs["embeddings"][1]


def _stage(container: Container, role: str) -> Stage:
    signature = embedder(container, role)
    (rows,) = Importer().call(signature, dict.fromkeys(signature.inputs, build.token())).values()
    return Stage(Graph(build.reshape(rows, (rows.size,))), (256, STEP_ROWS))
