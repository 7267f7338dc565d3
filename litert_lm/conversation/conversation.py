"""A chat with a model."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack

from litert_lm.conversation.history import History, as_message
from litert_lm.conversation.json_values import to_json
from litert_lm.conversation.rounds import Round, Rules
from litert_lm.conversation.stream import Progress, ReplyStream, Turns
from litert_lm.conversation.toolbox import Caller, Toolbox
from litert_lm.conversation.tools import Tool, ToolEventHandler
from litert_lm.errors import InvalidArgumentError, LiteRtLmError
from litert_lm.messages import Message, MessageLike, Usage
from litert_lm.runtime import BenchmarkInfo, DecodeOptions, Runtime
from litert_lm.settings import (
    ConstrainedDecodingConfig,
    FinishReason,
    LoraConfig,
    NoRepeatNgramConfig,
    RepetitionPenaltyConfig,
    ResponseFormat,
    SamplerConfig,
    SessionConfig,
    SpeculativeDecodingConfig,
    SuppressTokensConfig,
    ThinkingConfig,
)
from litert_lm.settings.checks import as_flag, check_again, check_type
from litert_lm.text.chat import ChatFormat

MAX_TOOL_ROUNDS = 25
# The other public attributes are read for each message.
_FIXED = {
    "messages", "tools", "sampler_config", "lora_config", "max_output_tokens", "chat_template", "visual_token_budget"
}  # fmt: skip


class SendOptions(TypedDict, total=False):
    repetition_penalty_config: RepetitionPenaltyConfig | None
    no_repeat_ngram_config: NoRepeatNgramConfig | None
    suppress_tokens_config: SuppressTokensConfig | None
    max_output_tokens: int | None
    stop_strings: Sequence[str] | str | None
    thinking_config: ThinkingConfig | None
    response_format: ResponseFormat | None
    tool_choice: str | Mapping[str, Any] | None


class Conversation:
    """Made by `Engine.create_conversation`. Replies never overlap: a new message ends an older stream."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        messages: Sequence[MessageLike] | None = None,
        system_message: str | None = None,
        tools: Sequence[Callable[..., Any] | Tool] | None = None,
        tool_event_handler: ToolEventHandler | None = None,
        automatic_tool_calling: bool = True,
        extra_context: Mapping[str, Any] | None = None,
        filter_channel_content_from_kv_cache: bool | None = None,
        thinking_config: ThinkingConfig | None = None,
        sampler_config: SamplerConfig | None = None,
        constrained_decoding_config: ConstrainedDecodingConfig | None = None,
        lora_config: LoraConfig | None = None,
        max_output_tokens: int | None = None,
        chat_template: str | None = None,
        visual_token_budget: int | None = None,
        speculative_decoding_config: SpeculativeDecodingConfig | None = None,
    ) -> None:
        runtime.check_open()
        runtime.attachments.check_budget(visual_token_budget)
        messages = list(messages) if isinstance(messages, Iterator) else messages
        check_type("messages", messages, list, tuple)
        check_type("tools", tools, list, tuple)
        check_type("chat_template", chat_template, str)
        check_type("extra_context", extra_context, Mapping)
        check_type("thinking_config", thinking_config, ThinkingConfig)
        check_type("constrained_decoding_config", constrained_decoding_config, ConstrainedDecodingConfig)
        check_again(thinking_config)
        check_again(constrained_decoding_config)
        if tool_event_handler is not None and not hasattr(tool_event_handler, "approve_tool_call"):
            raise InvalidArgumentError(f"tool_event_handler must be a ToolEventHandler, not {tool_event_handler!r}.")
        filters_channels = as_flag("filter_channel_content_from_kv_cache", filter_channel_content_from_kv_cache)
        self.messages = messages or []  # the preface, as given; `history` has the turns too
        self.tools = tools or []
        self.tool_event_handler = tool_event_handler
        self.automatic_tool_calling = bool(as_flag("automatic_tool_calling", automatic_tool_calling))
        self.extra_context = dict(extra_context or {})
        self.thinking_config = thinking_config
        self.sampler_config = sampler_config
        self.constrained_decoding_config = constrained_decoding_config
        self.lora_config = lora_config
        self.max_output_tokens = max_output_tokens
        self.chat_template = chat_template
        self.visual_token_budget = visual_token_budget

        preface = [Message.system(system_message), *self.messages] if system_message else self.messages
        self._toolbox = Toolbox(self.tools)
        self._history = History.begin(
            ChatFormat(replace(runtime.model.text, chat_template=chat_template), runtime.tokenizer)
            if chat_template
            else runtime.chat_format,
            [as_message(message, runtime.capacity) for message in preface],
            list(self._toolbox.functions.values()),
            None if filters_channels is None else not filters_channels,
            functools.partial(runtime.attachments.attach_all, budget=visual_token_budget),
        )
        config = SessionConfig(sampler_config, max_output_tokens, True, lora_config, speculative_decoding_config)
        self._context = runtime.open(config, phase="conversation")
        self._turns = Turns()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and name in vars(self):
            raise AttributeError(f"A conversation's {name} cannot change. Create another, with messages=chat.history.")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgumentError("A Conversation cannot be copied or pickled. Use its clone(), or save its history.")

    @property
    def history(self) -> list[Message]:
        """A copy of every message so far. Pass it as `messages` to go on from here in another conversation."""
        self._turns.settle()
        current = self._turns.current_round()
        return copy.deepcopy(current.messages_so_far() if current else list(self._history.messages))

    @property
    def token_count(self) -> int:
        """The tokens of context in use."""
        self._context.check_open()
        return len(self._context.tokens)

    def send_message(self, message: MessageLike, **options: Unpack[SendOptions]) -> Message:
        """Returns the reply, after any tools that the model calls have run."""
        stream = self.send_message_async(message, **options)
        with self._turns.held():
            for _ in stream:
                pass
        assert stream.message is not None
        return stream.message

    def send_message_async(self, message: MessageLike, **options: Unpack[SendOptions]) -> ReplyStream:
        """The same reply, in chunks as they are read."""
        self._context.check_open()
        progress = Progress()
        chunks = self._chunks(as_message(message, self._context.runtime.capacity), self._rules(**options), progress)
        return self._turns.stream(chunks, progress)

    def render_message_to_string(self, message: MessageLike) -> str:
        """The text that sending the message would add to the prompt."""
        self._turns.settle()
        return self._history.new_text(as_message(message), self._variables(self.thinking_config))

    def clone(self) -> Self:
        """An independent conversation with the same settings, and the turns that have ended."""
        self._turns.settle()
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), messages=[*self.messages], tools=[*self.tools])
        clone._context, clone._turns = self._context.clone(), Turns()
        clone._context.tokens = list(clone._history.transcript.ids)
        clone.extra_context = {**self.extra_context}
        return clone

    def cancel_process(self) -> None:
        """Ends the reply in progress, from any thread. The conversation keeps the text so far."""
        self._turns.cancel()
        self._context.cancel()

    def get_benchmark_info(self) -> BenchmarkInfo:
        return self._context.get_benchmark_info()

    def get_debug_artifacts(self) -> None:
        self._context.get_debug_artifacts()

    def close(self) -> None:
        self._context.close()

    def _rules(
        self,
        thinking_config: ThinkingConfig | None = None,
        response_format: ResponseFormat | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Rules:
        if unknown := options.keys() - SendOptions.__annotations__.keys():
            raise TypeError(f"Unknown keyword {min(unknown)!r}; the keywords are {list(SendOptions.__annotations__)}.")
        check_type("thinking_config", thinking_config, ThinkingConfig)
        check_type("response_format", response_format, ResponseFormat)
        check_again(thinking_config := thinking_config or self.thinking_config)
        return Rules(
            DecodeOptions(**{name: value for name, value in options.items() if value is not None}),
            thinking_config,
            response_format if response_format and response_format.type != ResponseFormat.Type.NONE else None,
            self._toolbox.choose(tool_choice),
            bool(self.constrained_decoding_config and self.constrained_decoding_config.enable),
        )

    def _variables(self, thinking: ThinkingConfig | None) -> dict[str, Any]:
        return to_json(self.extra_context) | ({"enable_thinking": thinking.enable_thinking} if thinking else {})

    def _chunks(self, message: Message, rules: Rules, progress: Progress) -> Generator[Message, None, None]:
        self._turns.begin(progress)
        before = self._history
        try:
            yield from self._tool_loop(message, rules, progress)
        except Exception:
            if self._context.is_open:  # else the reply ended at the close, and stays as far as it was read
                self._history, self._context.tokens, progress.reply = before, list(before.transcript.ids), None
            raise
        finally:
            progress.is_live, progress.round = False, None

    def _tool_loop(self, message: Message, rules: Rules, progress: Progress) -> Generator[Message, None, None]:
        usage, unsent = Usage(), [message]
        for rounds_done in range(MAX_TOOL_ROUNDS + 1):
            with self._context.tokenizing():
                history = self._history.adding(unsent).prompted(self._variables(rules.thinking))
            progress.round = current = Round(self._context, history, rules)
            if progress.cancelled:
                progress.cancel()
            try:
                yield from current.chunks()
            finally:  # an interrupt or a dropped stream keeps the reply so far
                try:
                    reply, self._history = current.end()
                except KeyboardInterrupt:
                    _, self._history = current.end()
                    raise
                usage = reply.usage = Usage(
                    usage.prompt_tokens + len(history.transcript.ids),
                    usage.completion_tokens + len(current.source.tokens),
                )
                progress.reply, progress.round = reply, None
            if not reply.tool_calls:
                return
            results = None
            if self.automatic_tool_calling and reply.finish_reason is FinishReason.TOOL_CALL and not progress.cancelled:
                if rounds_done == MAX_TOOL_ROUNDS:
                    raise LiteRtLmError(f"Exceeded recurring tool call limit of {MAX_TOOL_ROUNDS}.")
                caller = Caller(progress.loop, lambda: progress.cancelled or not self._context.is_open)
                with self._turns.running_tools():
                    results = self._toolbox.run(reply.tool_calls, rules.choice, self.tool_event_handler, caller)
            if results is None:
                yield Message.model(None, reply.tool_calls)
                return
            self._history, unsent = self._history.adding([as_message(results)]), []
            # A tool choice is for the caller's message; a forced call would otherwise repeat for ever.
            rules = replace(rules, choice=self._toolbox.choose(None))
