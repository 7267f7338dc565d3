"""One generated message: its constraint, and its text sorted into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from litert_lm.conversation.history import History
from litert_lm.conversation.toolbox import Choice
from litert_lm.errors import UnsupportedError
from litert_lm.messages import Message
from litert_lm.runtime import Context, DecodeOptions
from litert_lm.settings import FinishReason, ResponseFormat, SuppressTokensConfig, ThinkingConfig
from litert_lm.text.constraint import Constraint
from litert_lm.text.gates import AfterMarker, Thinking
from litert_lm.text.metadata import Channel
from litert_lm.text.reply import Delta, ReplyReader, open_channel


@dataclass(frozen=True)
class Rules:
    """What a call to send a message asks of the reply."""

    options: DecodeOptions
    thinking: ThinkingConfig | None
    response_format: ResponseFormat | None
    choice: Choice
    constrains_calls: bool  # a call that the model begins of its own accord must be valid


class Round:
    def __init__(self, context: Context, history: History, rules: Rules) -> None:
        """`history` ends with the prompt for this message."""
        self._runtime, self._history, self._rules, self._format = context.runtime, history, rules, history.format
        inside = open_channel(history.transcript.text, self._format.channels)
        self._reader = ReplyReader(
            self._format.channels,
            self._format.syntax,
            rules.choice.functions,
            inside=inside,
            answer_is_data=rules.response_format is not None,
            stop_strings=() if context.benchmark_params.num_decode_tokens else rules.options.stop_strings,
        )
        options = replace(
            rules.options,
            constraint=self._with_thinking(self._answer_constraint(), inside),
            is_formatted=rules.response_format is not None,
            stop_strings=(),
            stop_tokens=self._format.stop_tokens,
            suppress_tokens_config=self._suppressed(),
        )
        self.source = context.generate(history.transcript.ids, options)

    def chunks(self) -> Iterator[Message]:
        for _, text in self.source.pieces():
            yield from self._as_chunks(self._reader.push(text))
        yield from self._as_chunks(self._reader.finish(complete=self.source.finish_reason is FinishReason.STOP))

    def _as_chunks(self, deltas: list[Delta]) -> Iterator[Message]:
        if self._reader.stopped:
            self.source.stop()
        return map(_chunk, deltas)

    def messages_so_far(self) -> list[Message]:
        return [*self._history.messages, self._reader.message()]

    def end(self) -> tuple[Message, History]:
        """The message as far as it was read, and the history with it. It may be called again."""
        self.source.close()
        self._reader.finish(complete=False, unread=True)
        message = self._reader.message()
        history = self._history.replied(message, self.source.tokens)
        calls_tools = self._reader.calls and self.source.finish_reason is FinishReason.STOP
        message.finish_reason = FinishReason.TOOL_CALL if calls_tools else self.source.finish_reason
        return message, history

    def _answer_constraint(self) -> Constraint | None:
        rules, syntax = self._rules, self._format.syntax
        functions = list(rules.choice.functions.values())
        if rules.response_format or rules.choice.required:
            return self._runtime.grammars.reply(
                rules.response_format, syntax, functions, must_call=rules.choice.required
            )
        if functions and syntax.opening and (rules.constrains_calls or rules.choice.is_narrowed):
            return AfterMarker(
                self._format.tokenizer, syntax.opening, self._runtime.grammars.call_body(syntax, functions)
            )
        return None

    def _with_thinking(self, answer: Constraint | None, inside: Channel | None) -> Constraint | None:
        config = self._rules.thinking or ThinkingConfig()
        budget = config.thinking_token_budget if config.enable_thinking else 0
        if not self._format.channels:
            if budget > 0:
                raise UnsupportedError("This model has no thinking channel, so leave thinking_token_budget at -1.")
            return answer
        if budget < 0 and answer is None:
            return None
        return Thinking(
            self._format.tokenizer,
            self._runtime.graph.output.size,
            {*self._runtime.stops.tokens, *self._format.stop_tokens},
            inside or min(self._format.channels, key=lambda channel: channel.name != "thought"),
            is_open=inside is not None,
            budget=None if budget < 0 else budget,
            answer=answer,
        )

    def _suppressed(self) -> SuppressTokensConfig | None:
        """With tool_choice "none", the token that opens a call is banned too."""
        given, choice = self._rules.options.suppress_tokens_config, self._rules.choice
        opening = self._format.tokenizer.control_tokens.get(self._format.syntax.opening)
        if choice.functions or not choice.is_narrowed or opening is None:
            return given
        return SuppressTokensConfig(
            [opening, *(() if not given or given.suppress_tokens is None else given.suppress_tokens)]
        )


def _chunk(delta: Delta) -> Message:
    channel, text = delta
    chunk = Message.__new__(Message)  # the constructor is too slow to run for every token
    chunk["role"] = "assistant"
    if channel is None:
        chunk["content"] = [{"type": "text", "text": text}]
    else:
        chunk["channels"] = {channel: text}
    return chunk
