"""What a model's files say, in one form whatever their format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from litert_lm.graph import Graph
from litert_lm.media.tower import Tower
from litert_lm.text.metadata import TextMetadata
from litert_lm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class GraphOptions:
    quantization: str | None = None  # "int8" or "int4": applies to float weights
    max_num_tokens: int | None = None  # the context asked for, which resolves magic sizes
    lift: bool = True
    configure_magic_numbers: bool = True
    verify_magic_numbers: bool = False


@dataclass(frozen=True)
class SamplerDefaults:
    """What the model's author suggests. None is unsaid."""

    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    seed: int | None = None
    min_p: float | None = None


@dataclass(frozen=True)
class Model:
    """An opened model. Opening reads only metadata; the two slow parts load on request, and may do so in parallel."""

    path: Path
    load_graph: Callable[[GraphOptions], Graph]
    load_tokenizer: Callable[[], Tokenizer]
    text: TextMetadata
    max_context: int | None  # the most positions that the model allows
    sampler: SamplerDefaults = SamplerDefaults()
    backends: tuple[str, ...] = ()  # of "cpu" and "gpu"; empty allows both
    towers: Mapping[str, Callable[[], Tower]] = field(default_factory=dict)  # for "image" and "audio"
    load_drafter: Callable[[Graph], Graph] | None = None  # from the model's graph, the variant that runtime/mtp.py runs
