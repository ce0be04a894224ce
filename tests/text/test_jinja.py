"""qwick's Jinja renders as Jinja2 does, and fails where it fails."""

import json
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from text.probe import Probe, Refused, fetch_smollm2, read_json
from text.templates import Raised, compile_reference, list_templates, make_conversation, make_text

TEMPLATES = list_templates()


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


def compare(probe, source, variables):
    """Returns how both ended: "text", "raised" or "failed"."""
    try:
        expected = ("text", compile_reference(source).render(variables))
    except Raised as error:
        expected = ("raised", str(error))
    except Exception:
        expected = ("failed", None)
    try:
        actual = ("text", probe("jinja", source=source, variables=json.dumps(variables)))
    except Refused as error:
        actual = ("raised", str(error)) if error.kind == "Raised" else ("failed", None)
    assert actual == expected, (source[:200], variables)
    return expected[0]


def disturb(variables, random):
    """Makes a conversation one that templates treat specially, or refuse."""
    messages = variables["messages"]
    message = random.choice(messages)
    text = make_text(random)
    parts = [
        {"type": "text", "text": text},
        {"type": "image"},
        {"image_url": {}},
        {"type": "video"},
        {"a": 1},
    ]
    kind = random.randrange(10)
    if kind < 2:
        message["content"] = random.choices(parts, weights=[4, 2, 1, 2, 1], k=random.randrange(4))
    elif kind == 2:
        message["content"] = random.choice([None, 7, {"a": "b"}, f"<tool_response>{text}</tool_response>"])
    elif kind == 3:
        message["content"] = random.choice(["", "<think>", "<think>\n"]) + f"{text}\n</think>\n\n{text}"
    elif kind == 4:
        message["role"] = random.choice(["system", "developer", "tool", "assistant"])
    elif kind == 5:
        del message[random.choice(list(message))]
    elif kind == 6:
        variables["messages"] = [other for other in messages[: random.randrange(3)] if other is not message]
    elif kind == 7:
        variables[random.choice(["enable_thinking", "reasoning_effort"])] = random.choice([None, "high", 0])
    elif kind == 8:
        variables["tools"] = random.choice([[], [{"name": "bare"}]])
    else:
        for call in (call for other in messages for call in other.get("tool_calls", [])):
            call["function"]["arguments"] = random.choice(["", '{"a": 1}', None])


def compare_on_conversations(probe, source):
    random = Random(1)
    endings = Counter()
    for trial in range(500):
        variables = make_conversation(random) | {"bos_token": "<s>", "eos_token": "</s>"}
        if trial % 2:
            disturb(variables, random)
        endings[compare(probe, source, variables)] += 1
    assert endings["text"] >= 150
    assert endings["raised"] > 0 or "raise_exception" not in source


@pytest.mark.parametrize("name", TEMPLATES)
def test_template(probe, name):
    compare_on_conversations(probe, TEMPLATES[name])


def test_smollm2_template(probe):
    compare_on_conversations(probe, read_json(fetch_smollm2() / "tokenizer_config.json")["chat_template"])


VARIABLES = {
    "s": "  Héllo, wörld\n\n中文 x\r\ny ",
    "n": 7,
    "nothing": None,
    "l": [3, 1, 2],
    "d": {"b": 1, "A": [True, None], "items": 1.5},
    "people": [{"name": "b", "age": 2}, {"name": "A", "age": 9}, {"name": "c", "age": 2, "pet": {"k": 1}}],
}

# Each line is the items of a list.
EXPRESSIONS = Path(__file__).with_name("expressions.txt").read_text(encoding="utf-8").splitlines()

FAILURES = r"""
missing.x;missing[0];missing + 1;missing();'a' + 1;'a' + nothing;1 / 0;1 % 0;1 < 'a';n | length;nothing | list
1 in s;1 in n;l[::0];n[1:];s.split('');l.append(1);d.pop('b');missing | tojson;s | items | list;1 | nope
1 is nope;1 +;(1;'a;'%s %s' % 1;'{} {}'.format(1);'\u12';range(1, 2, 0);missing | int;'-'.join(l);1 2
raise_exception('no ' ~ n);f(a=1, 2)
""".strip().replace("\n", ";")

STATEMENTS = [
    "{% for x in l %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last,"
    " loop.length] }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}{{ x }}{{ loop }}",
    "{% for x in l if x > 1 %}{{ loop.length }}{% else %}no{% endfor %}",
    "{% for x in [] %}{% else %}no{% endfor %}",
    "{% for a in l %}{% for b in 'xé' %}{{ loop.index }}{{ b }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for (a, b) in ['xy'] %}{{ b }}{% endfor %}",
    "{% for x in l %}{% if x == 3 %}{% continue %}{% endif %}{{ x }}{% break %}{% endfor %}",
    "{% set a = 1 %}{% for x in l %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}",
    "{% if n %}{% set a = 1 %}{% endif %}{{ a }}{% set a, b = 2, 3 %}{{ a }}{{ b }}"
    "{% set n = n + 1 %}{{ n }}",
    "{% set o = namespace(t='a') %}{% for x in l %}{% set o.t = o.t ~ x %}{% endfor %}{{ o['t'] }}",
    "{% set a = s ~ 1 %}{% set b = a ~ 2 %}{% set c = a ~ 3 %}{{ [a, b, c, b ~ b, b[1:] ~ 4, b ~ 5] }}",
    "{% set a | upper | trim %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}",
    "{% filter upper %}a{% endfilter %}",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}a{% else %}d{% endif %}",
    "{% macro f(a, b=a ~ 1, c=none) %}{{ [a, b, c] }}{% endmacro %}"
    "{{ f(1) }}{{ f(1, c=2) }}{{ f() | upper }}",
    "{% macro f() %}{{ x }}{{ y }}{% set n = 0 %}{% endmacro %}{% set y = 1 %}"
    "{% for x in l %}{{ f() }}{% endfor %}{{ n }}",
    "{% macro f(k) %}{% macro g() %}{{ k }}{% endmacro %}{{ g() }}{{ f(k - 1) if k }}{% endmacro %}"
    "{{ f(40) }}",
    "{{ {'a': {'b': 1}} }}{{ '}}' }}{{ '%}' }}{% raw %} {{ x }} {% if %}{% endraw %}",
    "a\r\n  {% if 1 %}\r\nb\rc\r\n{% endif %}\r\nd\r\n\r\n",
]

BAD_STATEMENTS = [
    *("{% if 1 %}", "{% endif %}", "{% for x in l %}{% endif %}", "{% break %}", "{% set d.x = 1 %}", "{{ 1"),
    *(
        "{% set a, b = l %}",
        "{% for x in n %}{% endfor %}",
        "{% macro f() %}{% endmacro %}{{ f(1) }}",
        "{# a",
    ),
]


@pytest.mark.parametrize("source", ["{{ [" + line + "] }}" for line in EXPRESSIONS] + STATEMENTS)
def test_construct(probe, source):
    assert compare(probe, source, VARIABLES) == "text"


@pytest.mark.parametrize("source", ["{{ " + part + " }}" for part in FAILURES.split(";")] + BAD_STATEMENTS)
def test_mistake(probe, source):
    assert compare(probe, source, VARIABLES) != "text"


def test_whitespace_control(probe):
    random = Random(1)

    def space():
        return "".join(random.choices([" ", "\t", "\n", "\r\n", "a", "\u3000"], k=random.randrange(4)))

    def tag(opener, body, closer):
        signs = ["", "", "-", "+"]
        last = random.choice(signs[:3] if body in ("n", "raw") else signs)
        return f"{space()}{opener}{random.choice(signs)} {body} {last}{closer}{space()}"

    for _ in range(1000):
        parts = [
            tag("{{", "n", "}}"),
            tag("{#", "note", "#}"),
            tag("{%", "if n", "%}") + tag("{%", "endif", "%}"),
            tag("{%", "raw", "%}") + tag("{%", "endraw", "%}"),
        ]
        assert compare(probe, "".join(random.sample(parts, 3)), VARIABLES) == "text"
