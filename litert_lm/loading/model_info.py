"""What a model's files say of it, under Google's names. No weight is read."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from litert_lm.errors import ClosedError
from litert_lm.loading import files
from litert_lm.loading.description import Description
from litert_lm.loading.locate import locate, open_model, open_sentence_encoder
from litert_lm.loading.model import Model, SamplerDefaults
from litert_lm.settings import LiteRtLmModality, LiteRtLmModelType, LiteRtLmNpuBrand, SamplerConfig


@dataclass(frozen=True)
class SupportedModalities:
    text: bool
    vision: bool
    audio: bool
    video: bool


class ModelInfo:
    """Takes whatever `Engine` takes. It describes the file, which may hold more than this library runs."""

    def __init__(self, model_path: str | os.PathLike[str]) -> None:
        path = locate(model_path)
        self._description: Description | None
        if path.is_file() and files.read_head(path).startswith(b"LITERTLM"):
            from litert_lm.loading.litertlm import describe_litertlm

            self._description = describe_litertlm(path)
        elif (path / "modules.json").is_file():
            self._description = _describe_sentence_encoder(path)
        else:
            self._description = _describe(open_model(path))
        self.llm = None if self.is_embedding_model else LlmCapability(self)
        self.embedding = EmbeddingCapability(self) if self.is_embedding_model else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._description = None

    @property
    def _facts(self) -> Description:
        if self._description is None:
            raise ClosedError("This ModelInfo is closed; make a new one.")
        return self._description

    @property
    def model_type(self) -> LiteRtLmModelType:
        return LiteRtLmModelType.EMBEDDING if self._facts.is_embedding else LiteRtLmModelType.LLM

    @property
    def is_llm_model(self) -> bool:
        return not self._facts.is_embedding

    @property
    def is_embedding_model(self) -> bool:
        return self._facts.is_embedding

    @property
    def input_modalities(self) -> SupportedModalities:
        return SupportedModalities(*(modality.name.lower() in self._facts.backends for modality in LiteRtLmModality))

    @property
    def max_context_tokens(self) -> int:
        """0 if the file does not say."""
        return self._facts.max_context

    @property
    def is_dynamic_context(self) -> bool:
        """Whether the model was exported for any context up to the largest. Here, each model runs with any."""
        return self._facts.is_dynamic_context

    @property
    def min_runtime_version(self) -> str | None:
        """Of Google's runtime."""
        return self._facts.min_runtime_version

    @property
    def max_vision_token_budget(self) -> int:
        """-1 if the file does not say."""
        return self._facts.vision_budget

    @property
    def vision_signature_selection(self) -> list[int] | None:
        return self._facts.vision_lengths

    def supported_backends_for_modality(self, modality: LiteRtLmModality) -> list[str]:
        return list(self._facts.backends.get(LiteRtLmModality(modality).name.lower(), ()))

    def npu_brand_for_modality(self, modality: LiteRtLmModality) -> LiteRtLmNpuBrand:
        has_npu = "npu" in self.supported_backends_for_modality(modality)
        return LiteRtLmNpuBrand[self._facts.npu_brand] if has_npu else LiteRtLmNpuBrand.UNKNOWN

    def soc_name_for_modality(self, modality: LiteRtLmModality) -> str | None:
        return self._facts.npu_chip if "npu" in self.supported_backends_for_modality(modality) else None


class _Capability:
    def __init__(self, info: ModelInfo) -> None:
        self._info = info

    @property
    def max_vision_token_budget(self) -> int:
        return self._info.max_vision_token_budget

    @property
    def vision_signature_selection(self) -> list[int] | None:
        return self._info.vision_signature_selection


class LlmCapability(_Capability):
    def has_speculative_decoding_support(self) -> bool:
        """Whether the file holds a drafter. Speculation here needs none."""
        return self._info._facts.has_drafter

    def supports_thinking(self) -> bool:
        return self._info._facts.thinks

    def supports_function_calling(self) -> bool:
        return self._info._facts.calls_tools

    @property
    def default_sampler_params(self) -> SamplerConfig:
        """As in Google's package, an unset top_p or temperature reads as 0."""
        sampler = self._info._facts.sampler
        return SamplerConfig(sampler.top_k or None, sampler.top_p or 0.0, sampler.temperature or 0.0)

    @property
    def is_dynamic_context(self) -> bool:
        return self._info.is_dynamic_context


class EmbeddingCapability(_Capability):
    @property
    def dimension(self) -> int | None:
        return self._info._facts.embedding_size

    @property
    def signature_selection(self) -> list[int] | None:
        return self._info._facts.embedding_lengths


def _describe_sentence_encoder(path: Path) -> Description:
    model = open_sentence_encoder(path, 1, None)
    backends = {"text": ("cpu", "gpu")}
    return Description(
        backends, model.max_length, SamplerDefaults(), False, False, is_embedding=True, embedding_size=model.size
    )


def _describe(model: Model) -> Description:
    """Other formats have no flags for thinking and tools, so the chat template answers."""
    template = model.text.chat_template or ""
    modalities = ["text", *("vision" if kind == "image" else kind for kind in model.towers)]
    return Description(
        backends=dict.fromkeys(modalities, model.backends or ("cpu", "gpu")),
        max_context=model.max_context or 0,
        sampler=model.sampler,
        thinks=bool(model.text.channels) or "enable_thinking" in template or "<think>" in template,
        calls_tools="tools" in template,
    )
