"""qwick's Jinja renders as Jinja2 does, and fails where it fails."""

import json
from collections import Counter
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
    parts = [{"type": "text", "text": text}, {"type": "image"}, {"image_url": {}}, {"type": "video"}, {"a": 1}]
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

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 2 ** 3 ** 2, -n ** 2, 2 ** -1, 7.5 // 2, -7.5 % 2, +n, true + 1
1_000, 1e3, 1.5E-7, 0.1 + 0.2, 1e15, 1e16, 0.0001, 123456789.125, 1e308 * n
1 ~ 2 * 3, 'a' 'b' "c", 'ab' * 2, 2 * [1], l + l, (1,) + (2,), (), (1,), (1), [1, 2,], {'a': 1, 2: 'b',}
'\x41\u00e9\U0001F99C\101\'\"\\\a\0', "it's", 'say "a"', 'both \' "', '\xa0\u200b\u2028\x7f'
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' <= 'b', [1, 2] < [1, 3], [1] < [1, 0], l == [3, 1, 2], (1,) == [1]
d == dict(d), d != {'b': 1}, none == nothing, missing == missing, missing == none, '1' == 1
0 or '' or 'x', 1 and [] and 2, not 0, not n == 7, missing or 1, 1 if 0 else 2 if 0 else 3, (1 if 0) is defined
'll' in s, '' in s, 2 in l, 'b' in d, 5 not in l, 1 in missing, 1 in d, not 3 in l, none in [none]
l[0], l[-1], l[9], l.1, s[3], s[-5], d['b'], d.A[0], d.A.0, d['items'], d.nope, nothing.x, n[0], l['x'], {1: 2}[1]
l[1:], l[:-1], l[::-1], l[5:], l[-9:9], l[2:0:-1], l[::2], l[:], s[2:7], s[::-1], s[-6:-1:2], s[5:2], (1, 2)[1:]
d.get('b'), d.get('x'), d.get('x', 2), d.keys() | list, d.values() | list, d.items() | list, d.items is number
s.strip(), s.lstrip(), s.rstrip(), s.strip(' yH'), 'ééaé'.strip('é'), s.upper(), s.lower(), s.title(), 'aB c'.capitalize()
s.split(), s.split(' '), s.split(None, 1), s.split('l', 1), s.rsplit(), s.rsplit(None, 1), s.rsplit('l', 2), ''.split()
''.split('a'), 'a'.split('a'), 'aaa'.rsplit('aa'), s.split(sep='ö', maxsplit=0), s.splitlines(), s.splitlines(true)
s.startswith('  H'), s.endswith(('x', ' ')), s.removeprefix('  '), s.removesuffix('z'), s.replace('l', 'LL', 2)
s.find('w'), s.find('?'), s.rfind('l'), s.count('l'), '-'.join(['a', 'b']), '-'.join(d), s.strip is defined
'{} {} {{}}'.format(1, 'a'), '{1}{0}{x}'.format(1, 2, x=l), '%s %d%%' % ('a', 2), '%s' % l, '%s-%s' | format(1, 2)
s | length, l | count, d | length, missing | length, s | trim, 'xax' | trim('x'), n | string, nothing | trim, d | string
missing | default(1), nothing | default(1), '' | d('x', true), missing | default, 0 | default(boolean=true, default_value=2)
l | first, l | last, s | first, d | first, [] | first, l | reverse | list, 'abc' | reverse, 'ab' | list, missing | list
l | sort, l | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'C'] | sort(case_sensitive=true), d | dictsort
people | sort(attribute='age', reverse=true), {'a': 2, 'b': 1} | dictsort(by='value'), d | items | list, missing | items | list
l | max, l | min, [] | max, people | max(attribute='age'), l | sum, people | sum(attribute='age'), ['a', 'A', 1, '1'] | unique | list
l | select('odd') | list, [0, 1] | select | list, l | reject('gt', 1) | list, l | select('in', [1]) | list, nothing | select | list
people | selectattr('pet') | list, people | rejectattr('pet', 'defined') | list, people | selectattr('age', '==', 2) | list
people | map(attribute='name') | list, people | map(attribute='pet', default=0) | list, l | map('string') | map('replace', 1, 2) | list
l | join, l | join(', '), people | join('|', attribute='name'), s | indent, s | indent(1, true, true), 'a\n' | indent('>')
'12' | int, ' 1.9 ' | int, 'x' | int, 'x' | int(5), 2.9 | int, true | int, nothing | int, '1e2' | float, n | float, -n | abs
'a b' | title, 'aB' | capitalize, 'é' | upper, 'É' | lower, '<a href="b">&\'' | e | string ~ '', n | safe ~ ''
d | tojson, d | tojson(indent=2), [[], {}] | tojson(indent=1), l | tojson(indent=0), {1: (2,)} | tojson, '\b\f\x01\x7f<é' | tojson
'é🦜\x7f' | tojson(ensure_ascii=true), d | tojson(sort_keys=true, separators=(',', ':')), (1e308 * n) | tojson
n is number, true is number, true is integer, n is float, true is boolean, 1 is true, false is false, n is not none
s is sequence, d is sequence, n is iterable, missing is iterable, nothing is iterable, d is mapping, range is callable
n is odd, n is even, n is divisibleby 7, n is divisibleby(2), n is eq 7, n is in l, true is sameas true, 1 is sameas true
range(3) | list, range(1, 8, 3) | list, range(3, 0, -1) | list, range(0) | list, dict(a=1), namespace(d, x=2).b
""".strip().splitlines()

FAILURES = r"""
missing.x;missing[0];missing + 1;missing();'a' + 1;'a' + nothing;1 / 0;1 % 0;1 < 'a';n | length;nothing | list;1 in s
1 in n;l[::0];n[1:];s.split('');l.append(1);d.pop('b');missing | tojson;s | items | list;1 | nope;1 is nope;1 +;(1;'a
'%s %s' % 1;'{} {}'.format(1);'\u12';range(1, 2, 0);missing | int;'-'.join(l);raise_exception('no ' ~ n);1 2;f(a=1, 2)
""".strip().replace("\n", ";")

STATEMENTS = [
    "{% for x in l %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last,"
    " loop.length] }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}{{ x }}{{ loop }}",
    "{% for x in l if x > 1 %}{{ loop.length }}{% else %}no{% endfor %}{% for x in [] %}{% else %}no{% endfor %}",
    "{% for a in l %}{% for b in 'xé' %}{{ loop.index }}{{ b }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for (a, b) in ['xy'] %}{{ b }}{% endfor %}",
    "{% for x in l %}{% if x == 3 %}{% continue %}{% endif %}{{ x }}{% break %}{% endfor %}",
    "{% set a = 1 %}{% for x in l %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}",
    "{% if n %}{% set a = 1 %}{% endif %}{{ a }}{% set a, b = 2, 3 %}{{ a }}{{ b }}{% set n = n + 1 %}{{ n }}",
    "{% set o = namespace(t='a') %}{% for x in l %}{% set o.t = o.t ~ x %}{% endfor %}{{ o.t }}{{ o['t'] }}",
    "{% set a = s ~ 1 %}{% set b = a ~ 2 %}{% set c = a ~ 3 %}{{ [a, b, c, b ~ b, b[1:] ~ 4, b ~ 5] }}",
    "{% set a | upper | trim %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}{% filter upper %}a{% endfilter %}",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}a{% else %}d{% endif %}",
    "{% macro f(a, b=a ~ 1, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ f(1) }}{{ f(1, c=2) }}{{ f() | upper }}",
    "{% macro f() %}{{ x }}{{ y }}{% set n = 0 %}{% endmacro %}{% set y = 1 %}"
    "{% for x in l %}{{ f() }}{% endfor %}{{ n }}",
    "{% macro f(k) %}{% macro g() %}{{ k }}{% endmacro %}{{ g() }}{{ f(k - 1) if k }}{% endmacro %}{{ f(40) }}",
    "{{ {'a': {'b': 1}} }}{{ '}}' }}{{ '%}' }}{% raw %} {{ x }} {% if %}{% endraw %}",
    "a\r\n  {% if 1 %}\r\nb\rc\r\n{% endif %}\r\nd\r\n\r\n",
]

BAD_STATEMENTS = [
    *("{% if 1 %}", "{% endif %}", "{% for x in l %}{% endif %}", "{% break %}", "{% set d.x = 1 %}", "{{ 1"),
    *("{% set a, b = l %}", "{% for x in n %}{% endfor %}", "{% macro f() %}{% endmacro %}{{ f(1) }}", "{# a"),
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
