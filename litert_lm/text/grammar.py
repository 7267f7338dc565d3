"""Constraints from JSON schemas, regular expressions and tool descriptions, through llguidance."""

import functools
import json
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from litert_lm.errors import InvalidArgumentError, UnsupportedError
from litert_lm.settings import ResponseFormat
from litert_lm.text.constraint import Constraint
from litert_lm.text.lark import ANY_TEXT, Lark
from litert_lm.text.literal import Guard, encode_marked
from litert_lm.text.tokenizer import Tokenizer
from litert_lm.text.tools.syntax import Function, ToolSyntax

if TYPE_CHECKING:
    import llguidance

# JSON Schema ignores keys that it does not know, so without one of these any value would match.
_SCHEMA_KEYWORDS = {
    "type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "properties", "patternProperties",
    "additionalProperties", "required", "items", "prefixItems", "pattern",
}  # fmt: skip


class _GrammarConstraint:
    def __init__(self, matcher: "llguidance.LLMatcher", words: int) -> None:
        self._matcher, self._words = matcher, words

    def mask(self) -> np.ndarray:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _grammar_error(self._matcher)
        return np.frombuffer(bits, np.uint32, self._words)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)


def _grammar_error(matcher: "llguidance.LLMatcher") -> InvalidArgumentError:
    return InvalidArgumentError(f"The schema or pattern cannot be enforced: {matcher.get_error()[:500]}")


class Grammars:
    """One for each engine. The first constraint builds a trie of the vocabulary, and the rest share it."""

    def __init__(self, tokenizer: Tokenizer, logits_width: int, stop_tokens: Collection[int]) -> None:
        self.tokenizer, self.logits_width, self.stop_tokens = tokenizer, logits_width, frozenset(stop_tokens)
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    def constraint(self, response_format: ResponseFormat) -> Constraint:
        return self.reply(response_format)

    def reply(
        self,
        response_format: ResponseFormat | None,
        syntax: ToolSyntax | None = None,
        functions: Sequence[Function] = (),
        *,
        must_call: bool = False,
    ) -> Constraint:
        """A reply in the format, or in free text if there is none; or valid calls of the functions.

        `must_call` gives exactly one call: a model that is made to call against its will tends not to stop.
        """
        lark = Lark(self.tokenizer.control_tokens)
        options = [] if must_call else [_answer(lark, response_format)]
        if syntax and functions:
            body = lark.any_of(syntax.body_grammar(lark, function) for function in functions)
            call = lark.rule(f"{lark.text(syntax.opening)} {body} {lark.text(syntax.closing)}")
            options.append(f'{call} ("\\n"? {call})*' if syntax.opening and not must_call else call)
        return self._compiled(lark.grammar(" | ".join(options)))

    def call_body(self, syntax: ToolSyntax, functions: Sequence[Function]) -> Constraint:
        """What follows the opening marker of a call: its body, the closing marker, and any further calls."""
        lark = Lark(self.tokenizer.control_tokens)
        body = lark.any_of(syntax.body_grammar(lark, function) for function in functions)
        rest = lark.rule(f"{body} {lark.text(syntax.closing)}")
        return self._compiled(lark.grammar(f'{rest} ("\\n"? {lark.text(syntax.opening)} {rest})*'))

    def _compiled(self, grammar: str) -> Constraint:
        import llguidance

        if (matcher := self._matchers.get(grammar)) is None:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
            if matcher.is_error():
                raise _grammar_error(matcher)
            if len(self._matchers) >= 32:
                self._matchers.clear()
            self._matchers[grammar] = matcher
        return _GrammarConstraint(matcher.deep_copy(), -(-self.logits_width // 32))

    @functools.cached_property
    def _vocabulary(self) -> "llguidance.LLTokenizer":
        import llguidance

        tokenizer, stops = self.tokenizer, sorted(self.stop_tokens)
        if not stops:
            raise UnsupportedError("Constrained output needs a stop token, and this model names none.")
        guard = Guard(tokenizer, tokenizer.control_tokens)
        size = max(self.logits_width, tokenizer.vocabulary_size)

        class Source(SimpleNamespace):
            def __call__(self, text: str) -> list[int]:  # fails on bytes, which tells llguidance to pass text
                return encode_marked(tokenizer, guard(text + ""), continuation=True)

        source = Source(
            eos_token_id=stops[0],
            bos_token_id=None,
            tokens=list(map(tokenizer.token_bytes, range(size))),
            special_token_ids=sorted({*tokenizer.control_tokens.values(), *stops}),
        )
        slices = llguidance.LLTokenizer.json_slices()
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=stops, slices=slices)


def _answer(lark: Lark, response_format: ResponseFormat | None) -> str:
    match response_format:
        case None | ResponseFormat(type=ResponseFormat.Type.NONE):
            return ANY_TEXT
        case ResponseFormat(type=ResponseFormat.Type.REGEX, schema_or_pattern=str(pattern)):
            return lark.regex(pattern)
        case ResponseFormat(type=ResponseFormat.Type.JSON_OBJECT, schema_or_pattern=str(schema)):
            parsed = json.loads(ResponseFormat.json(schema).schema_or_pattern)
            if isinstance(parsed, dict) and parsed and _SCHEMA_KEYWORDS.isdisjoint(parsed):
                raise InvalidArgumentError(f"A JSON schema needs a 'type', and this has only the keys {list(parsed)}.")
            return lark.json({"type": "object"} if parsed == {} else parsed)  # servers send {} for OpenAI's json_object
    raise InvalidArgumentError(f"Make a response_format with ResponseFormat.json or .regex, not {response_format!r}.")
