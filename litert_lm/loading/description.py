"""The facts behind `ModelInfo`."""

from collections.abc import Mapping
from dataclasses import dataclass

from litert_lm.loading.model import SamplerDefaults


@dataclass(frozen=True)
class Description:
    backends: Mapping[str, tuple[str, ...]]  # by modality that the file has, such as "text"; the default is first
    max_context: int  # 0 if unknown
    sampler: SamplerDefaults
    thinks: bool
    calls_tools: bool
    is_dynamic_context: bool = True
    has_drafter: bool = False
    min_runtime_version: str | None = None
    vision_budget: int = -1
    vision_lengths: list[int] | None = None
    is_embedding: bool = False
    embedding_size: int | None = None
    embedding_lengths: list[int] | None = None
    npu_brand: str = "UNKNOWN"
    npu_chip: str | None = None
