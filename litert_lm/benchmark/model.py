"""Prefill and decode speed, with the interface of Google's `Benchmark`."""

import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

from litert_lm.engine import Engine
from litert_lm.runtime import BenchmarkInfo
from litert_lm.settings import (
    ActivationDataType,
    Backend,
    BenchmarkParams,
    EngineSettings,
    LlmExecutorSettings,
    ModelAssets,
    SpeculativeDecodingConfig,
)
from litert_lm.settings.decoding import with_speculation_flag


@dataclass
class Benchmark:
    """Pads or cuts `prompt` to `prefill_tokens`, and decodes `decode_tokens` whatever they are. 0 leaves either free.

    Inside a `with` block, runs share one engine, so those after the first show the steady state.
    """

    model_path: str | os.PathLike[str]
    backend: Backend | None = None
    prefill_tokens: int = 256
    decode_tokens: int = 256
    max_num_tokens: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    enable_speculative_decoding: bool | None = None
    speculative_decoding_config: SpeculativeDecodingConfig | None = None
    prompt: str = "How are you"
    activation_data_type: ActivationDataType | None = None
    use_ringbuffers_local_attention: bool | None = None
    enable_ynnpack: bool | None = None
    _: KW_ONLY
    quantization: str | None = None
    _engine: Engine | None = field(default=None, init=False, repr=False, compare=False)
    _keeps_engine: bool = field(default=False, init=False, repr=False, compare=False)

    def __enter__(self) -> Self:
        self._keeps_engine = True
        return self

    def __exit__(self, *_: object) -> None:
        self._keeps_engine = False
        self.close()

    @property
    def settings(self) -> EngineSettings:
        main = LlmExecutorSettings(
            ModelAssets(self.model_path),
            self.backend,
            max_num_tokens=self.max_num_tokens,
            activation_data_type=self.activation_data_type,
            cache_dir=self.cache_dir,
            quantization=self.quantization,
            use_ringbuffers_local_attention=self.use_ringbuffers_local_attention is not False,
            speculative_decoding_config=with_speculation_flag(
                self.speculative_decoding_config, self.enable_speculative_decoding
            ),
        )
        return EngineSettings(main, BenchmarkParams(self.prefill_tokens, self.decode_tokens))

    def run(self) -> BenchmarkInfo:
        self._engine = self._engine or Engine(self.settings, enable_ynnpack=self.enable_ynnpack)
        try:
            with self._engine.create_session() as session:
                session.run_prefill([self.prompt])
                session.run_decode()
                return session.get_benchmark_info()
        finally:
            if not self._keeps_engine:
                self.close()

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
