"""Runs a chat template as transformers does, but bounded in time and memory, because a template is untrusted."""

import functools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from litert_lm.errors import TemplateError

MAX_SOURCE = 1 << 18  # characters of a template
MAX_TEXT = 1 << 23  # characters of the output, and of any value on the way to it
MAX_TOTAL = 1 << 28  # characters of all large values together
MAX_SECONDS = 5.0

# Jinja's sandbox stops access to the process, but not "x".center(10**12). So only these are offered.
_FILTERS = """abs attr capitalize count d default dictsort e escape first float format indent int items join last length
    list lower map max min reject rejectattr replace reverse safe select selectattr sort string title trim unique upper
    wordcount"""
_METHODS = """capitalize copy count endswith find format get index isalnum isalpha isdigit islower isspace isupper items
    join keys lower lstrip partition removeprefix removesuffix replace rfind rindex rpartition rsplit rstrip split
    splitlines startswith strip title upper values"""
_ALLOWED_METHODS = frozenset(_METHODS.split())
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Allowance(threading.local):
    deadline = 0.0
    characters = 0


_allowance = _Allowance()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tick() -> None:
    if time.monotonic() > _allowance.deadline:
        _refuse(f"it ran for more than {MAX_SECONDS:g} seconds")


def _spend(size: int) -> None:
    if size > 1024:
        _tick()
        _allowance.characters -= size
        if size > MAX_TEXT or _allowance.characters < 0:
            _refuse(f"it makes too much text; the limit is {MAX_TEXT} characters")


def _size(value: Any) -> int:
    """About the length of the value's text. It stops counting at the limit."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() ** 2 // 64  # arithmetic is quadratic
    if isinstance(value, range):
        return 8 * len(value)
    size = 0
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            size += 32 + _size(item)
            if size > MAX_TEXT:
                break
    return size


def _sized(value: Any) -> Any:
    _spend(_size(value))
    return value


def _ticking(items: Iterable[Any] | None) -> Iterator[Any]:
    for item in () if items is None else items:  # templates written for Google's runtime loop over absent tools
        _tick()
        yield item


def _growth(name: str, subject: Any, arguments: list[Any]) -> int:
    """A bound on the size of the result, for the operations whose result can dwarf their operands."""
    if name in ("format", "%") and isinstance(subject, str):
        if re.search(r"%[^a-z%]*(\*|\d{4})|%\(|{[^{}]*:[^{}]*({|\d{4})", subject):
            return MAX_TEXT + 1
        return (subject.count("%") + subject.count("{")) * (1000 + _size(arguments))
    widest = max((item if isinstance(item, int) else _size(item) for item in arguments), default=0)
    if name == "replace":
        return str(subject).count(str(arguments[0])) * widest
    if name == "join":
        return len(subject) * widest + _size(subject)
    if name == "indent":
        return len(str(subject).splitlines()) * widest
    if name == "tojson":
        return _size(subject) // 32 * widest
    return 0


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # some filters take the environment before their subject
    grows = name in ("format", "replace", "join", "indent", "tojson")

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _tick()
        if grows:
            subject = list(args[first]) if name == "join" else args[first]
            _spend(_growth(name, subject, [*args[first + 1 :], *kwargs.values()]))
            args = (*args[:first], subject, *args[first + 1 :])
        return _sized(function(*args, **kwargs))

    return bounded


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # namespaces that hold each other could print without end


class _Instrument(NodeTransformer):
    """Puts a check in each loop, and on each expression that builds a value without an operator or a call."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_ticking", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Concat):
            parts = nodes.List(node.nodes, lineno=node.lineno)
            return nodes.Filter(parts, "join", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return nodes.Filter(node, "_sized", [], [], None, None, lineno=node.lineno)
        return node


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
        offered = {name: self.filters[name] for name in _FILTERS.split()} | {"tojson": _to_json}
        self.filters = {name: _bounded_filter(name, function) for name, function in offered.items()}
        self.filters |= {"_ticking": _ticking, "_sized": _sized}
        self.globals = {
            **{name: self.globals[name] for name in ("range", "dict", "cycler", "joiner")},
            "namespace": _OpaqueNamespace,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern[:256]),
        }

    def concat(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > MAX_TEXT:
                break
        _spend(size)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:  # spares an exception
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, Namespace):
            return not attr.startswith("_")
        if isinstance(obj, str | int | float | list | tuple | dict):
            return attr in _ALLOWED_METHODS
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _tick()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str):
            if method.__name__ == "join":
                args = (list(args[0]),)
                _spend(_growth("join", args[0], [subject]))
            else:
                _spend(_growth(method.__name__, subject, [*args, *kwargs.values()]))
        return _sized(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is str:  # nearly every use
            text = left + right
            if len(text) > 1024:
                _spend(len(text))
            return text
        if operator == "*":
            for count, other in ((left, right), (right, left)):
                if isinstance(count, int) and not isinstance(other, int | float):
                    _spend(count * _size(other))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _spend((left.bit_length() * right) ** 2 // 64)
        elif operator == "%":
            _spend(_growth("%", left, [right]))
        return _sized(self.binop_table[operator](left, right))


_environment = functools.cache(_Environment)


def _within_limits(failure: str, work: Callable[[], Any]) -> Any:
    _allowance.deadline, _allowance.characters = time.monotonic() + MAX_SECONDS, MAX_TOTAL
    try:
        return work()
    except Exception as error:  # a template can raise anything that Python's operators can
        raise TemplateError(f"The chat template {failure}: {str(error)[:500] or type(error).__name__}") from None


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise TemplateError(f"The chat template has {len(source)} characters; the limit is {MAX_SOURCE}.")
        # The generation tag marks the assistant's text for training, and adds nothing to the output.
        source = re.sub(r"({%[-+]?\s*)generation(?=\s*[-+]?%})", r"\1if true", source.removeprefix("\ufeff"))
        source = re.sub(r"({%[-+]?\s*)endgeneration", r"\1endif", source)
        environment = _environment()

        def build() -> jinja2.Template:
            tree = _Instrument().visit(environment.parse(source))
            return environment.from_string(tree.set_environment(environment))

        self._template: jinja2.Template = _within_limits("does not compile", build)

    def render(self, variables: Mapping[str, Any]) -> str:
        return _within_limits("refused the messages", lambda: self._template.render(variables))
