"""A session as the runtime sees it: a token list that the host owns."""

import contextlib
import copy
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from litert_lm.errors import ClosedError, ContextLengthError, InvalidArgumentError, LiteRtLmError
from litert_lm.runtime.benchmark_info import BenchmarkInfo, Turn
from litert_lm.runtime.picking import Picker, complete_sampler, mask_without, sampler_pick
from litert_lm.runtime.request import Owner, Request
from litert_lm.runtime.speculation import SpeculationStats
from litert_lm.runtime.stream import TextStream
from litert_lm.settings import (
    BenchmarkParams,
    FinishReason,
    NoRepeatNgramConfig,
    RepetitionPenaltyConfig,
    SessionConfig,
    SuppressTokensConfig,
)
from litert_lm.settings.checks import check_again, check_integer, check_type
from litert_lm.text.constraint import Constraint
from litert_lm.text.prefixes import common_prefix
from litert_lm.text.stops import resolve_stops, stop_strings

if TYPE_CHECKING:
    from litert_lm.runtime.core import Runtime


@dataclass(frozen=True)
class DecodeOptions:
    """What may differ between a session's replies."""

    max_output_tokens: int | None = None  # None is the session's
    repetition_penalty_config: RepetitionPenaltyConfig | None = None
    no_repeat_ngram_config: NoRepeatNgramConfig | None = None
    suppress_tokens_config: SuppressTokensConfig | None = None
    constraint: Constraint | None = None
    stop_strings: Sequence[str] = ()
    stop_tokens: Collection[int] = ()  # beside the session's
    is_formatted: bool = False  # the constraint says where the reply ends, so the model's stop strings do not

    def __post_init__(self) -> None:
        check_integer("max_output_tokens", self.max_output_tokens, 1)
        check_type("stop_strings", self.stop_strings, str, list, tuple, set, frozenset)
        object.__setattr__(self, "stop_strings", stop_strings(self.stop_strings))
        check_type("repetition_penalty_config", self.repetition_penalty_config, RepetitionPenaltyConfig)
        check_type("no_repeat_ngram_config", self.no_repeat_ngram_config, NoRepeatNgramConfig)
        check_type("suppress_tokens_config", self.suppress_tokens_config, SuppressTokensConfig)


class Context:
    """Assign `tokens` to rewind or rewrite: the next call reuses whatever prefix a cache slot still holds."""

    def __init__(self, runtime: "Runtime", config: SessionConfig, kind: str) -> None:
        self._owner = Owner()
        self._requests: list[Request] = []  # of the latest call
        self._kind = kind
        self.runtime = runtime
        self.config = config
        self.tokens: list[int] = []
        self.speculation_stats = SpeculationStats()
        self.benchmark_info = copy.deepcopy(runtime.benchmark_info)
        self.benchmark_params = runtime.settings.benchmark_params or BenchmarkParams()
        self._sampler = complete_sampler(config.sampler_config, runtime.model.sampler, runtime.options.max_top_k)
        self._speculation = runtime.speculation_for(config.speculative_decoding_config)
        self._stops = runtime.stops
        if config.stop_token_ids is not None:
            for ids in config.stop_token_ids:
                runtime.tokenizer.check_ids(ids)
            self._stops = resolve_stops(map(tuple, config.stop_token_ids), runtime.tokenizer, whole=True)
        lora_path = config.lora_config and config.lora_config.lora_path
        self._variant = runtime.adapters.acquire(lora_path, self._owner) if lora_path else None

    @property
    def is_open(self) -> bool:
        return self._owner.live and self.runtime.scheduler.is_open

    def check_open(self) -> None:
        self.runtime.check_open()
        if not self._owner.live:
            raise ClosedError(f"The {self._kind} is closed.")

    def check_fits(self, length: int, what: str = "The prompt") -> None:
        if length > self.runtime.capacity:
            raise ContextLengthError(
                f"{what} needs {length} tokens of context, but max_num_tokens is {self.runtime.capacity}. "
                "Shorten it, or raise max_num_tokens."
            )

    def prefill(self, tokens: list[int]) -> None:
        """Makes `tokens` the context, and queues its work. A cancel leaves the rest of that work to the next call."""
        self._begin(tokens)
        fresh = len(tokens) - common_prefix(self.tokens, tokens) if self.benchmark_info else 0
        self._requests = [request := self._prefill_request(tokens)]
        self._run_prefill(request, fresh)
        self.tokens = list(tokens)

    def generate(self, prompt: list[int], options: DecodeOptions | None = None) -> TextStream:
        """Makes `prompt` the context. Each token joins it as it is read from the stream."""
        return self.generate_candidates(prompt, [options or DecodeOptions()])[0]

    def generate_candidates(self, prompt: list[int], options: Sequence[DecodeOptions]) -> list[TextStream]:
        """One stream for each of the options. The context follows the first."""
        self._begin(prompt)
        requests = [self._decode_request(prompt, each, index) for index, each in enumerate(options)]
        histories = [list(prompt)] + [[] for _ in options[1:]]
        streams = []
        for request, history, each in zip(requests, histories, options, strict=True):
            own = () if each.is_formatted and self.config.stop_token_ids is None else self._stops.strings
            strings = () if self.benchmark_params.num_decode_tokens else [*own, *each.stop_strings]
            streams.append(TextStream(self, request, history, strings))
        self.tokens, self._requests = histories[0], requests
        return streams

    def score(self, prompt: list[int], targets: Sequence[list[int]]) -> list[list[float]]:
        """The log-probability of each token of each target, after `prompt`. The context is unchanged."""
        self._begin(prompt)
        self.check_fits(len(prompt) + max(map(len, targets), default=0), "The prompt with its target")
        for ids in targets:
            self.runtime.check_tokenised(ids, are_outputs=True)
        # A state cannot be rewound, so the targets run on copies of the prompt's.
        scratch = bool(self.runtime.graph.states)
        scoring = [
            Request(
                list(prompt), len(prompt) + len(ids), self._owner, variant=self._variant, forced=ids, scratch=scratch
            )
            for ids in targets
        ]
        self._requests = [self._prefill_request(prompt), *scoring]
        for request in self._requests:
            self.runtime.scheduler.run(request)
            if request.finish_reason is None:
                self.check_open()
                raise LiteRtLmError("Scoring was cancelled.")
        return [request.log_probabilities for request in scoring]

    def clone(self) -> Self:
        """Copies the list alone. The filled part of a slot is copied when the clone first runs."""
        self.check_open()
        clone = object.__new__(type(self))  # never holds this one's owner, which its finaliser would close
        clone.__dict__ = vars(self) | {"_owner": Owner(), "_requests": [], "tokens": list(self.tokens)}
        clone.benchmark_info, clone.speculation_stats = copy.deepcopy(self.benchmark_info), SpeculationStats()
        if self._variant:
            self.runtime.adapters.share(self._variant, clone._owner)
        return clone

    def cancel(self) -> None:
        """Ends the call in progress, if there is one. Safe from any thread."""
        for request in self._requests:
            request.cancelled = True

    def wait_until_done(self, timeout: float | None) -> None:
        self.check_open()
        self.runtime.wait_until_done(timeout, self._owner)

    def close(self) -> None:
        if self._owner.live:
            self.abandon()
            self.runtime.tidy()

    def abandon(self) -> None:
        """Closes without touching the device."""
        self._owner.live = False
        self.cancel()

    def __del__(self) -> None:
        if self._owner.live:
            self.abandon()
            self.runtime.scheduler.untidy = True

    @contextlib.contextmanager
    def tokenizing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.benchmark_info:
            self.benchmark_info.tokenize_seconds += time.perf_counter() - began

    def get_benchmark_info(self) -> BenchmarkInfo:
        self.check_open()
        if not self.benchmark_info:
            raise InvalidArgumentError("Benchmarking is off. Create the engine with enable_benchmark=True.")
        return copy.deepcopy(self.benchmark_info)

    def get_debug_artifacts(self) -> None:
        warnings.warn("This library has no debugger, so there are no artifacts.", RuntimeWarning, 3)

    def decode_timer(self, request: Request) -> "_DecodeTimer | None":
        if not self.benchmark_info or request.scratch:
            return None
        return _DecodeTimer(self, self.benchmark_info, request)

    def _begin(self, tokens: list[int]) -> None:
        self.check_open()
        if not tokens:
            raise InvalidArgumentError("The prompt is empty, and this model has no start token.")
        self.check_fits(len(tokens))
        self.runtime.check_tokenised(tokens)
        self.cancel()

    def _prefill_request(self, tokens: list[int]) -> Request:
        return Request(list(tokens), len(tokens), self._owner, variant=self._variant)

    def _run_prefill(self, request: Request, fresh: int) -> None:
        scheduler = self.runtime.scheduler
        if self.runtime.options.is_benchmark:
            scheduler.call(scheduler.executor.wait)  # steps that ran past the last reply are not this turn's
        began = time.perf_counter()
        scheduler.run(request)
        if self.runtime.options.is_benchmark:
            scheduler.call(scheduler.executor.wait)
        if self.benchmark_info and fresh:
            # Only work that was done counts. The last token is pending, so there is one row fewer than tokens.
            turn = Turn(min(fresh, request.prefilled_rows + 1), time.perf_counter() - began)
            self.benchmark_info.add_prefill(turn)

    def _decode_request(self, prompt: list[int], options: DecodeOptions, candidate: int) -> Request:
        check_again(options)
        runtime = self.runtime
        fixed = self.benchmark_params.num_decode_tokens
        self.check_fits(len(prompt) + fixed, "The benchmark")
        wanted = len(prompt) + (fixed or options.max_output_tokens or self.config.max_output_tokens or runtime.capacity)
        picker = self._picker(options, len(prompt), candidate)
        request = Request(
            list(prompt),
            min(wanted, runtime.capacity),
            self._owner,
            FinishReason.LENGTH if wanted <= runtime.capacity else FinishReason.CONTEXT,
            self._variant,
            picker,
            frozenset() if fixed else self._stops.tokens.union(options.stop_tokens),
            options.constraint,
            runtime.speculator(self._speculation, self._owner, picker.pick, prompt, self.speculation_stats),
            scratch=candidate > 0,
            logits=[] if runtime.options.keep_logits else None,
        )
        if request.end == request.start:
            request.finish_reason = FinishReason.CONTEXT
        return request

    def _picker(self, options: DecodeOptions, reply_start: int, candidate: int) -> Picker:
        penalties = options.repetition_penalty_config or RepetitionPenaltyConfig()
        ngrams = options.no_repeat_ngram_config or NoRepeatNgramConfig()
        given = (options.suppress_tokens_config or SuppressTokensConfig()).suppress_tokens
        suppressed = [*self.runtime.model.text.suppressed_tokens, *(() if given is None else given)]
        pick = sampler_pick(self._sampler, candidate)._replace(
            repetition_penalty=penalties.repetition_penalty or 1.0,
            presence_penalty=penalties.presence_penalty or 0.0,
            frequency_penalty=penalties.frequency_penalty or 0.0,
            penalty_start=reply_start,
            ngram_size=ngrams.no_repeat_ngram_size or 0,
            ngram_start=reply_start,
            mask=mask_without(suppressed, self.runtime.graph.output.size) if suppressed else None,
        )
        return Picker(pick, penalties.window_size or 0, ngrams.window_size or 0)


class _DecodeTimer:
    """Times one reply. Its prompt is prefilled apart, so that each phase has its own time."""

    def __init__(self, context: Context, info: BenchmarkInfo, request: Request) -> None:
        self._context = context
        self._info = info
        self._request = request
        self._fresh = request.start - common_prefix(context.tokens, request.tokens)
        self._began = self._latest = 0.0
        self._count = 0

    def begin(self) -> None:
        if self._fresh and not self._request.over:
            prefill = self._context._prefill_request(self._request.tokens)
            self._context._requests.append(prefill)
            self._context._run_prefill(prefill, self._fresh)
        self._began = time.perf_counter()

    def count_token(self) -> None:
        self._latest = time.perf_counter()
        self._count += 1
        if self._count == 1 and not self._info.decode_turns:
            before = self._info.tokenize_seconds + sum(turn.seconds for turn in self._info.prefill_turns)
            self._info.time_to_first_token_in_second = before + self._latest - self._began

    def end(self) -> None:
        if self._count:
            self._info.add_decode(Turn(self._count, self._latest - self._began))
