"""The .litertlm container: a header that lists sections of one mapped file."""

import contextlib
import enum
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.loading.tflite.flatbuffer import U8, U64, Table, require
from litert_lm.loading.tflite.schema import TfliteModel

MAGIC = b"LITERTLM"
DECODER = "tf_lite_prefill_decode"
DRAFTER = "tf_lite_mtp_drafter"
ARTISAN = "tf_lite_artisan_text_decoder"
_PREAMBLE = struct.Struct("<8s3I4xQ")  # magic, version, the end of the header
_MAX_ITEMS = 256
_STRING_VALUE = 9


class Kind(enum.IntEnum):
    GRAPH = 3
    SENTENCEPIECE = 4
    LLM_METADATA = 5
    TOKENIZER_JSON = 6
    WEIGHTS = 7
    EMBEDDING_METADATA = 8
    EXECUTOR_METADATA = 9


class Section(NamedTuple):
    kind: int
    items: Mapping[str, str]
    data: memoryview

    @property
    def role(self) -> str:
        return self.items.get("model_type", DECODER).lower()

    @property
    def backends(self) -> list[str]:
        """The only back ends that may run this graph, if it names any."""
        return self.items.get("backend_constraint", "").lower().replace(",", " ").split()

    @property
    def runnable_backends(self) -> tuple[str, ...]:
        """Those of them that this library has. Empty allows any."""
        ours = tuple(name for name in self.backends if name in ("cpu", "gpu"))
        if self.backends and not ours:
            raise UnsupportedModelError(f"it was compiled for the back end {' or '.join(self.backends)} only")
        return ours


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    """The readers raise a bare cause. This makes it a sentence with the file's name and the cure."""
    try:
        yield
    except UnsupportedModelError as error:
        cure = "use a CPU export of the model, its Hugging Face checkpoint or a GGUF file instead"
        raise UnsupportedModelError(f"{name} cannot be run: {_clause(error)}; {cure}.") from error
    except ModelFormatError as error:
        raise ModelFormatError(f"{name} is damaged: {_clause(error)}; download or convert it again.") from error


def _clause(error: Exception) -> str:
    text = " ".join(str(error)[:300].split()).rstrip(".")  # it may quote a name from the file
    return text[:1].lower() + text[1:]


class Container:
    def __init__(self, data: memoryview) -> None:
        require(data[: len(MAGIC)] == MAGIC[: len(data)], "it does not begin as a .litertlm file does")
        require(len(data) >= _PREAMBLE.size, f"it is cut short after {len(data)} bytes")
        _, major, minor, patch, header_end = _PREAMBLE.unpack_from(data)
        if major != 1:
            raise UnsupportedModelError(f"its format is version {major}.{minor}.{patch}, and only version 1 is known")
        require(header_end <= len(data), f"it is cut short after {len(data)} bytes")
        header = Table(data[_PREAMBLE.size :])  # not cut at header_end, which some published headers run past
        listing = header.table(1)
        tables = list(listing.tables(0)) if listing else []
        require(len(tables) <= _MAX_ITEMS, "its header lists too many sections")
        spans = [(table.scalar(1, U64), table.scalar(2, U64)) for table in tables]
        require(all(_PREAMBLE.size <= begin <= end for begin, end in spans), "a section has an impossible place")
        size = max((end for _, end in spans), default=0)
        require(size <= len(data), f"it is cut short after {len(data):,} of {size:,} bytes")
        self.sections = [
            Section(table.scalar(3, U8), _text_items(table), data[begin:end])
            for table, (begin, end) in zip(tables, spans, strict=True)
        ]

    def find(self, kind: Kind, role: str | None = None) -> Section | None:
        """The last such section, as in Google's runtime."""
        found = [section for section in self.sections if section.kind == kind and role in (None, section.role)]
        return found[-1] if found else None

    def graph(self, role: str) -> TfliteModel | None:
        weights = [section for section in self.sections if section.kind == Kind.WEIGHTS]
        groups = {f"tflite_weights:{section.role}": section.data for section in weights}
        if own := self.find(Kind.WEIGHTS, role):
            groups["tflite_weights"] = own.data
        graph = self.find(Kind.GRAPH, role)
        return TfliteModel(graph.data, groups) if graph else None


def _text_items(section: Table) -> dict[str, str]:
    items = section.tables(0)
    require(len(items) <= _MAX_ITEMS, "a section has too many properties")
    pairs = ((item.text(0), item.table(2)) for item in items if item.scalar(1, U8) == _STRING_VALUE)
    return {key.lower(): value.text(0) for key, value in pairs if value}
