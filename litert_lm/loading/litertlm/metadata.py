"""The two protobuf sections, and the tokenizer."""

import math
import zlib
from typing import Any

from google.protobuf.message import DecodeError
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from litert_lm.errors import ModelFormatError
from litert_lm.loading.litertlm.container import Container, Kind, Section
from litert_lm.loading.model import SamplerDefaults
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.text import tokenizer
from litert_lm.text.metadata import Channel, TextMetadata, TokenSpec

_MAX_METADATA_BYTES = 2**24
_MAX_TOKENIZER_BYTES = 2**28  # Gemma 3's tokenizer.json has 33 MB
_FAMILIES = {"generic_model": "", "qwen2p5": "qwen2"}


def parse(message_type: Any, section: Section | None) -> Any:
    """A missing section reads as an empty message."""
    data = section.data if section else b""
    require(len(data) <= _MAX_METADATA_BYTES, "its metadata is too large")
    try:
        return message_type.FromString(bytes(data))
    except DecodeError:
        raise ModelFormatError(f"its {message_type.__name__} section does not parse") from None


def llm_metadata(container: Container) -> Any:
    return parse(llm_metadata_pb2.LlmMetadata, container.find(Kind.LLM_METADATA))


def executor_metadata(container: Container) -> Any:
    return parse(executor_metadata_pb2.ExecutorMetadata, container.find(Kind.EXECUTOR_METADATA)).llm_executor_metadata


def token_spec(union: Any) -> TokenSpec | None:
    """None if it is unset. Files that want no start token also say so with the id -1."""
    ids = tuple(union.token_ids.ids)
    return union.token_str or (ids if ids and min(ids) >= 0 else None)


def text_metadata(metadata: Any) -> TextMetadata:
    start, templates = token_spec(metadata.start_token), metadata.prompt_templates
    affixes = {"system": templates.system, "user": templates.user, "assistant": templates.model}
    named = {"bos_token": start, "pad_token": token_spec(metadata.pad_token)}
    model_type = metadata.llm_model_type
    family = next((field.name for field, _ in model_type.ListFields()), "")
    return TextMetadata(
        start_token=start,
        stop_tokens=tuple(filter(None, map(token_spec, metadata.stop_tokens))),
        chat_template=metadata.jinja_prompt_template or None,
        role_affixes={role: (pair.prefix, pair.suffix) for role, pair in affixes.items() if pair.prefix or pair.suffix},
        special_tokens={name: token for name, token in named.items() if isinstance(token, str)},
        family=_FAMILIES.get(family, family),
        channels=tuple(Channel(channel.channel_name, channel.start, channel.end) for channel in metadata.channels),
        suppressed_tokens=tuple(metadata.suppress_tokens.ids),
    )


def sampler_defaults(metadata: Any) -> SamplerDefaults:
    sampler = metadata.sampler_params
    if sampler.type == sampler.GREEDY:
        return SamplerDefaults(top_k=1)
    return SamplerDefaults(
        top_k=sampler.k if sampler.k > 0 else None,
        top_p=sampler.p if 0 < sampler.p <= 1 and sampler.type != sampler.TOP_K else None,
        temperature=sampler.temperature if 0 < sampler.temperature < math.inf else None,
        seed=sampler.seed or None,
    )


def tokenizer_section(container: Container) -> Section:
    section = container.find(Kind.SENTENCEPIECE) or container.find(Kind.TOKENIZER_JSON)
    if not section:
        raise ModelFormatError("it has no tokenizer")
    return section


def tokenizer_json(section: Section) -> str:
    """The section holds a u64 length, then zlib data."""
    length = int.from_bytes(section.data[:8], "little")
    require(0 < length <= _MAX_TOKENIZER_BYTES, "its tokenizer has an impossible length")
    try:
        inflater = zlib.decompressobj()
        data = inflater.decompress(section.data[8:], length + 1)
        require(inflater.eof and len(data) == length, "its tokenizer does not have the length that it states")
        return data.decode("utf-8-sig")
    except (zlib.error, UnicodeDecodeError):
        raise ModelFormatError("its tokenizer does not unpack") from None


def load_tokenizer(section: Section) -> tokenizer.Tokenizer:
    text = tokenizer_json(section) if section.kind == Kind.TOKENIZER_JSON else None
    try:
        return tokenizer.from_sentencepiece(bytes(section.data)) if text is None else tokenizer.from_json(text)
    except ModelFormatError as error:
        raise ModelFormatError("its tokenizer does not parse") from error
