"""A loaded model, and all that its sessions share."""

import contextlib
import copy
import functools
import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from litert_lm.backends.executor import Pick
from litert_lm.errors import ClosedError, InvalidArgumentError, UnsupportedError
from litert_lm.graph import Graph, ops
from litert_lm.loading.model import Model
from litert_lm.runtime import mtp, options, startup
from litert_lm.runtime.adapters import Adapters
from litert_lm.runtime.attachments import Attachments
from litert_lm.runtime.benchmark_info import BenchmarkInfo
from litert_lm.runtime.closing import UntilClosed, release
from litert_lm.runtime.context import Context
from litert_lm.runtime.request import Owner
from litert_lm.runtime.scheduler import Scheduler
from litert_lm.runtime.speculation import Drafter, ModelDrafter, NgramDrafter, SpeculationStats, Speculator
from litert_lm.settings import EngineSettings, SessionConfig, SpeculativeDecodingConfig, SpeculativeDecodingMode
from litert_lm.settings.checks import check_again, check_number
from litert_lm.text.stops import resolve_stops, start_ids

if TYPE_CHECKING:
    from litert_lm.text.chat import ChatFormat
    from litert_lm.text.grammar import Grammars


class Runtime:
    model = UntilClosed[Model]()
    graph = UntilClosed[Graph]()
    adapters = UntilClosed[Adapters]()

    def __init__(self, settings: EngineSettings, prompt_hint: str = "") -> None:
        self.settings = settings = copy.deepcopy(settings)
        check_again(settings)
        main = settings.main_executor_settings
        self.options = options.runtime_options(settings)
        times = BenchmarkInfo()
        with times.init_phase("total"), contextlib.ExitStack() as on_failure:
            self.model, self.tokenizer, executor = loaded = startup.load(settings, times)
            on_failure.callback(executor.close)
            self.graph, self.capacity = executor.graph, executor.options.capacity
            self.device_info = executor.device_info
            main.max_cache_slots = main.max_cache_slots or options.default_max_slots(self.graph, executor.options)
            self.options = replace(self.options, max_slots=main.max_cache_slots)
            self.start_ids = start_ids(self.model.text, self.tokenizer)
            self.stops = resolve_stops(self.model.text.stop_tokens, self.tokenizer)
            self.adapters = Adapters(self.graph, self.options.lora_ranks)
            self.attachments = Attachments(self.model, settings, executor)
            self.scheduler = Scheduler(executor, self.options)
            self._drafts: Scheduler | None = None
            if draft := startup.load_draft(settings, loaded):
                on_failure.callback(draft.close)
                self._drafts = Scheduler(draft, options.RuntimeOptions(max_slots=self.options.max_slots))
            began = time.perf_counter()
            self._prepare(prompt_hint)
            times.init_phases["executor"] += time.perf_counter() - began
            on_failure.pop_all()
        self.benchmark_info = times if self.options.is_benchmark else None

    def _prepare(self, prompt_hint: str) -> None:
        """Compiles the steps that are known to be coming."""
        executor, benchmark = self.scheduler.executor, self.settings.benchmark_params
        executor.prepare(1, logits=True)
        speculation = self.speculation_for(None)
        if speculation.mode:
            rows = min(1 + self._draft_count(speculation), executor.max_logit_rows)
            executor.prepare(rows, logits=True, activations=self._uses_own_drafter)
        hinted = len(self.start_ids + self.tokenizer.encode(prompt_hint)) if prompt_hint else 0
        rows = max((benchmark and benchmark.num_prefill_tokens) or hinted, 1) - 1
        for count in {min(rows, executor.max_rows), rows % executor.max_rows} - {0}:
            executor.prepare(1 if self.graph.goes_row_by_row else count, logits=False)

    @functools.cached_property
    def _uses_own_drafter(self) -> bool:
        """Loads the file's drafter when speculation is first asked for, so that it costs nothing until then."""
        pipeline = self.scheduler.pipeline

        def load() -> None:
            pipeline.drafter = pipeline.drafter or mtp.load(self.model, self.scheduler.executor)

        if self.model.load_drafter and not self._drafts:
            self.scheduler.call(load)
        return pipeline.drafter is not None

    @functools.cached_property
    def chat_format(self) -> "ChatFormat":
        from litert_lm.text.chat import ChatFormat

        return ChatFormat(self.model.text, self.tokenizer)

    @functools.cached_property
    def grammars(self) -> "Grammars":
        from litert_lm.text.grammar import Grammars

        return Grammars(self.tokenizer, self.graph.output.size, self.stops.tokens)

    def check_open(self) -> None:
        self.scheduler.check_open()

    def open(self, config: SessionConfig, phase: str = "session") -> Context:
        """`phase` is what the context is called in errors and benchmarks."""
        began = time.perf_counter()
        self.check_open()
        check_again(config)
        context = Context(self, copy.deepcopy(config), phase)
        if context.benchmark_info:
            context.benchmark_info.init_phases[phase] = time.perf_counter() - began
        return context

    def speculation_for(self, session: SpeculativeDecodingConfig | None) -> SpeculativeDecodingConfig:
        """A session's config, completed from the engine's."""
        main = self.settings.main_executor_settings
        engine = main.speculative_decoding_config or SpeculativeDecodingConfig()
        session = session or engine
        if session.draft_model not in (None, engine.draft_model):
            raise InvalidArgumentError("A draft model loads with the engine, so name it in the engine's config.")
        implied = main.advanced_settings.enable_speculative_decoding or bool(engine.draft_model)
        mode = next(mode for mode in (session.mode, engine.mode, SpeculativeDecodingMode(implied)) if mode is not None)
        if mode and self.graph.states:
            if mode is SpeculativeDecodingMode.ON:
                raise UnsupportedError("This model's recurrent layers cannot check drafts; use ADAPTIVE or OFF.")
            mode = SpeculativeDecodingMode.OFF
        return SpeculativeDecodingConfig(mode, num_draft_tokens=session.num_draft_tokens or engine.num_draft_tokens)

    def speculator(
        self, config: SpeculativeDecodingConfig, owner: Owner, pick: Pick, prompt: list[int], stats: SpeculationStats
    ) -> Speculator | None:
        if not config.mode:
            return None
        by_model = self._drafts and min(prompt) >= 0  # a draft model cannot read another model's embeddings
        drafter: Drafter = ModelDrafter(self._drafts, owner, pick) if self._drafts and by_model else NgramDrafter()
        if self._uses_own_drafter:
            drafter = mtp.MtpDrafter(self._draft_count(config), pick)
        adaptive = config.mode is SpeculativeDecodingMode.ADAPTIVE
        return Speculator(drafter, self._draft_count(config), stats, adaptive=adaptive)

    def _draft_count(self, config: SpeculativeDecodingConfig) -> int:
        by_model = self._drafts or self._uses_own_drafter
        return config.num_draft_tokens or (ModelDrafter if by_model else NgramDrafter).default_count

    def check_ids(self, ids: list[int]) -> None:
        """Against the model's vocabulary, which may be padded beyond the tokenizer's."""
        size = self.graph.output.size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidArgumentError(
                f"Token ids must be from 0 to {size - 1}; these run from {min(ids)} to {max(ids)}."
            )

    def check_tokenised(self, ids: list[int], *, are_outputs: bool = False) -> None:
        """A tokenizer may have more tokens than its model. A model may also read some that it never writes."""
        if (highest := max(ids, default=0)) < (size := self.graph.output.size):
            return
        tables = (value.op.table for value in self.graph.values if isinstance(value.op, ops.Embed))
        if are_outputs or all(highest >= table.rows for table in tables):
            raise InvalidArgumentError(
                f"The tokenizer made token {highest}, {self.tokenizer.decode([highest])!r}, but the model has only "
                f"{size} tokens. Leave that text out, or use the tokenizer that the model was trained with."
            )

    def wait_until_done(self, timeout: float | None, owner: Owner | None = None) -> None:
        check_number("timeout", timeout, 0)
        self.scheduler.finish(owner, math.inf if timeout is None else time.monotonic() + timeout)

    def tidy(self) -> None:
        """Frees what closed sessions leave unused."""
        with contextlib.suppress(ClosedError):
            self.scheduler.tidy(self.adapters.take_unused())
        if self._drafts:
            self._drafts.tidy()

    def close(self) -> None:
        self.scheduler.close()
        self.attachments.close()
        if self._drafts:
            self._drafts.close()
        release(self)
