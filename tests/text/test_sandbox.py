import pytest

from litert_lm import TemplateError
from litert_lm.text import sandbox
from litert_lm.text.sandbox import Template


# The expected text is what transformers 5.18 renders.
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% if true %}\r\na\r\n{% endif %}\r\n", "a\n"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        (
            "{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{{ loop.last }}{% endfor %}",
            "0False1False",
        ),
        ("{% for k, v in {'a': 1}.items() %}{{ k ~ v ~ missing }}{{ loop.length }}{% endfor %}", "a11"),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{{ '{}-{:>3}'.format('a', 1) + '%s' % 2 + ','.join(['x', 'y'] | map('upper')) }}", "a-  12X,Y"),
        ("{% set n = namespace(a=[]) %}{% set n.a = n.a + [1] %}{{ n.a }}{{ strftime_now('%%') }}", "[1]%"),
    ],
)
def test_renders_as_transformers_does(source, expected):
    assert Template(source).render({}) == expected


def doubling(start, step):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(64) %}}{{% set n.v = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{% include 'other' %}",
        "{{ [].append(1) }}",
        "{% if %}",
        "{{ " + "(" * 5000,
        " " * (sandbox.MAX_SOURCE + 1),
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
        "{% for a in range(99999) %}" + "x" * 999 + "{% endfor %}",
        "{% set b %}{% for a in range(99999) %}" + "x" * 999 + "{% endfor %}{% endset %}",
        "{{ 'a' * 10**8 }}",
        "{{ 9 ** (9 ** 8) }}",
        "{{ 'a'.center(10**8) }}",
        "{{ '%100000000s' % 'a' }}",
        "{{ '{:{}}'.format('a', 10**8) }}",
        "{{ 'a\nb' | indent(10**8) }}",
        "{{ [[1]] | tojson(indent=10**8) }}",
        "{{ ('a' * 10**4).replace('a', 'b' * 10**4) }}",
        "{{ range(9999) | join('b' * 10**4) }}",
        doubling("'a'", "n.v + n.v"),
        doubling("'a'", "n.v ~ n.v"),
        doubling("[]", "[n.v, n.v]"),
        doubling("3", "n.v * n.v"),
    ],
    ids=lambda source: source[:60],
)
def test_a_template_that_breaks_the_rules_gets_an_error(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3)
    with pytest.raises(TemplateError):
        Template(source).render({})


def test_a_templates_own_complaint_is_passed_on():
    with pytest.raises(TemplateError, match="Roles must alternate"):
        Template("{{ raise_exception('Roles must alternate') }}").render({})
