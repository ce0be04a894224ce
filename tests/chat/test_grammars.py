"""Whatever a grammar lets the model write, the parser reads as something that the request asked for."""

import json
import re

import pytest
from jsonschema import Draft202012Validator
from text.probe import Probe, Refused
from text.templates import list_templates

TEMPLATES = list_templates()
FORMATS = {"xml": TEMPLATES["Qwen3.6-27B"], "hermes": TEMPLATES["Qwen3-0.6B"]}
JSON_PIECES = [*'"""{}}[]],:\t\\', "\\n", '\\"', "null", "1", "12", "a", "é", '"a": ', '"kind": ', '"}']
PIECES = [
    *JSON_PIECES,
    *("\n", "<", "<tool_call>\n", "\n</tool_call>", "<function=f>", '{"name": "f", "arguments": '),
    *("\n<parameter=a>\n", "\n<parameter=b>\n", "<parameter=", "</parameter>", "</function>"),
    *["\n</parameter>", "\n</function>", "\n</parameter>\n</function>"] * 2,
]

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties), **more}


# Each schema, and values that its grammar must allow. References start from a record with these definitions.
DEFINITIONS = {"Tree": record({"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1}})}
SCHEMAS = [
    (STRING, ["", "\n a \n", "a</parameter>b", "</parameter>", "</function>\n</tool_call>", "<parameter=b>"]),
    ({"type": ["string", "null"]}, [None, "x"]),
    ({"type": "string", "maxLength": 6}, ["", 'é\n"<b>']),
    ({"type": "string", "minLength": 1}, ["<p>a << b</p>"]),
    ({"type": "string", "minLength": 2, "maxLength": 5}, ["abcde", "<a>"]),
    ({"type": "string", "minLength": 40, "maxLength": 45}, ["a" * 40, "b" * 45]),
    ({"type": "string", "maxLength": 65536}, ["a\tb\n" * 100]),
    ({"type": "string", "pattern": "^a.*é[^-x]$"}, ["a1é2"]),
    ({"type": "string", "pattern": r"^\S+ [\s\S]*$"}, ["a b c"]),
    ({"type": "string", "pattern": "^[^a1]+$"}, ["b2 é"]),
    ({"type": "string", "pattern": "^é[^a1]+$"}, ["éb2"]),
    ({"type": "string", "pattern": r"^(a|1\\)$"}, ["a", "1\\"]),
    ({"type": "string", "pattern": "^a:"}, ["a:", "a://b"]),
    ({"type": "string", "pattern": "a$"}, ["a", "1 a"]),
    ({"type": "string", "pattern": "a[12]"}, ["a1", "é a2 b"]),
    ({"type": "string", "pattern": "^a|1$|é"}, ["ab", "b1", "béb"]),
    ({"type": "string", "pattern": "^.{0,130}$"}, ["", "é" * 130]),
    ({"type": "string", "pattern": r"^a\d[^#]{2,129}$"}, ["a1bc", "a1" + "b" * 129]),
    ({"type": "string", "pattern": "a[12]{2,500}"}, ["a12", "ba1212b"]),
    ({"type": "string", "pattern": ""}, ["", "b"]),
    ({"type": "string", "pattern": r'^"a"\n\\[\t]1$'}, ['"a"\n\\\t1']),
    ({"type": "string", "pattern": r'^é[ -;=-~]{1,2}\s[\s"1-]["^][\d\S]$'}, ["é#] -^1", "é~ 1^é"]),
    ({"type": "integer", "minimum": 0.5, "maximum": 2**64 - 1}, [1, 2**62]),
    ({"type": "integer", "exclusiveMinimum": -1.5, "exclusiveMaximum": 1.5}, [-1, 1]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"enum": ["1", "a b", 2, None, ""]}, ["1", "a b", 2, None, ""]),
    ({"type": "string", "enum": ["a", 1]}, ["a"]),
    ({"enum": ["a", "aé", "aaa", "1é", 1, 12, 13], "maxLength": 2, "pattern": "a", "minimum": 2}, ["aé", 12]),
    ({"enum": [1, 1.5, 12, 13], "exclusiveMaximum": 13, "multipleOf": 1.5}, [1.5, 12]),
    ({"enum": [[1], [1, 1], ["a"], {"a": 1}, {}], "items": INTEGER, "maxItems": 1, "required": ["a"]}, []),
    ({"minimum": 5, "anyOf": [{"const": 1}, {"enum": [2, 12]}]}, [12]),
    ({"anyOf": [STRING, {"type": "integer", "minimum": 2, "maximum": 20}]}, [12, "1", "112", "a"]),
    ({"anyOf": [STRING, {"enum": [12, True]}]}, [12, True, "1", "false"]),
    ({"type": ["string", "array"], "items": INTEGER}, [[1], '["a"]']),
    ({"type": "integer", "minimum": -3, "exclusiveMaximum": 20, "multipleOf": 3}, [-3, 18]),
    ({"anyOf": [{"type": "number", "maximum": 1}, {"type": "boolean"}]}, [0.5, True]),
    ({"type": "array", "minItems": 1, "maxItems": 2}, [[{"a": [1]}, "b"]]),
    ({"type": "array", "prefixItems": [INTEGER, STRING]}, [[1, "\\</parameter></function>"]]),
    ({"type": "object", "description": "free"}, [{"x": {"y": 1}}]),
    ({"type": "object", "required": ["a"], "additionalProperties": INTEGER}, [{"a": 1, "x": 2}]),
    ({"$ref": "#/$defs/Tree"}, [{"kids": [{"kids": []}]}]),
    ({"$ref": "#/$defs/Tree", "properties": {"a": INTEGER}, "required": ["a"]}, [{"a": 1, "kids": []}]),
    ({"allOf": [record({"a": INTEGER}), record({"a": {"minimum": 5}, "b": STRING})]}, [{"a": 5, "b": ""}]),
    ({"type": "integer", "anyOf": [{"minimum": 100}, {"maximum": -100}]}, [100, -100]),
    ({"oneOf": [record({"kind": {"const": name}}) for name in "xy"] + [INTEGER]}, [{"kind": "y"}, 1]),
    ({}, [[1], "a"]),
]


@pytest.fixture(scope="module")
def run():
    with Probe(name="grammar_probe") as probe:
        yield lambda form="xml", **request: probe(
            "run", source=FORMATS[form], **{"pieces": PIECES, **request}
        )


def tool(parameters=None, name="f", strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def write_call(form, arguments, name="f"):
    if form == "hermes":
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>"
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def read_calls(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply["calls"]]


def validate(value, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)


def walk(run, *form, **request):
    replies = run(*form, **request, walks=30)
    assert len(replies) >= 5
    return replies


@pytest.mark.parametrize(("part", "values"), SCHEMAS)
def test_content_follows_its_schema(run, part, values):
    schema = record({"a": part}, **{"$defs": DEFINITIONS})
    texts = [json.dumps({"a": value}, ensure_ascii=False, indent=2) for value in values]
    assert [reply and reply["content"] for reply in run(schema=schema, texts=texts)] == texts
    for reply in walk(run, schema=schema, pieces=JSON_PIECES):
        validate(json.loads(reply["content"]), schema)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("part", "values"), SCHEMAS)
def test_strict_arguments_follow_their_schema(run, form, part, values):
    schema = record({"a": part, "b": INTEGER}, **{"$defs": DEFINITIONS})
    request = {"tools": [tool(schema, strict=True)], "tool_choice": "f"}
    for value in values:
        (reply,) = run(form, **request, texts=[write_call(form, {"a": value, "b": 1})])
        assert reply and read_calls(reply) == [("f", {"a": value, "b": 1})], value
    for reply in walk(run, form, **request):
        assert len(reply["calls"]) == 1 and not reply["content"], reply["text"]
        validate(read_calls(reply)[0][1], schema)


def test_optional_parameters_come_anywhere(run):
    schema = record({"a": STRING, "b": INTEGER, "c": STRING}, required=["b"])
    given = [{"b": 1}, {"c": "", "b": 1, "a": ""}, {"a": ""}, {"b": "x"}, {"b": 1, "d": ""}]
    texts = [write_call("xml", arguments) for arguments in given]
    replies = run(tools=[tool(schema, strict=True)], tool_choice="required", texts=texts)
    assert [reply is not None for reply in replies] == [True, True, False, False, False]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_call_comes_whatever_the_schema(run, form, thinks, parallel):
    tools = [tool({"not": {"$ref": "nowhere"}, "type": 5}), tool(name='g "h"', strict=True)]
    replies = walk(run, form, tools=tools, tool_choice="required", thinks=thinks, parallel=parallel)
    assert [reply["text"] for reply in replies if reply["content"] or not reply["calls"]] == []
    assert {name for reply in replies for name, _ in read_calls(reply)} == {"f", 'g "h"'}
    assert (max(len(reply["calls"]) for reply in replies) > 1) == parallel


@pytest.mark.parametrize("form", FORMATS)
def test_only_strict_tools_constrain_a_free_reply(run, form):
    schema = record({"a": INTEGER})
    assert run(form, tools=[tool(schema)]) is None
    request = {"tools": [tool(schema, strict=True), tool(name="g")]}
    loose = write_call(form, {"x": "<tool_call>\n<function=f>"}, "g")
    texts = ["Hello.", f"So:\n{write_call(form, {'a': 1})}\n{loose}", write_call(form, {"a": "x"})]
    assert [reply and len(reply["calls"]) for reply in run(form, **request, texts=texts)] == [0, 2, None]
    calls = [call for reply in run(form, **request, walks=200) for call in read_calls(reply)]
    assert len([validate(arguments, schema) for name, arguments in calls if name == "f"]) >= 5


@pytest.mark.parametrize("form", FORMATS)
def test_no_call_can_be_written_when_none_is_wanted(run, form):
    replies = run(form, tools=[tool()], tool_choice="none", texts=["a <b>", write_call(form, {})])
    assert [reply is not None for reply in replies] == [True, False]


@pytest.mark.parametrize("form", FORMATS)
def test_tools_and_a_schema_give_calls_or_json(run, form):
    schema = record({"a": STRING})
    replies = walk(run, form, tools=[tool()], schema=schema, thinks=True)
    assert {bool(reply["calls"]) for reply in replies} == {True, False}
    for reply in replies:
        assert bool(reply["calls"]) != bool(reply["content"])
        if reply["content"]:
            validate(json.loads(reply["content"]), schema)


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    ("request_", "pattern"),
    [
        ({"regex": r"\n?(<think>)?a\d+ "}, r"\n?(<think>)?a\d+ "),
        ({"choices": ["", ' "é"\n', "a.*"]}, r'| "é"\n|a\.\*'),
        ({"grammar": 'root ::= "a" | "[" root "]"'}, r"\[*a\]*"),
        ({"grammar": 'start: "a" NUMBER\nNUMBER: /[0-9]+/'}, r"a\d+"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_the_other_formats(run, request_, pattern, thinks):
    for reply in walk(run, "hermes", **request_, thinks=thinks):
        assert re.fullmatch(pattern, reply["content"])


@pytest.mark.parametrize(
    "pattern",
    ["^.{0,200}$", "^é[a-zé]{150,200}$", "^[é1]?é{2,200}$", "^é|é{1,200}$", "^(éé){1,129}$", "^é{3,200}"],
)
def test_a_long_repeat_allows_exactly_its_lengths(run, pattern):
    values = ["é" * length for length in (0, 1, 2, 3, 150, 151, 199, 200, 201, 202, 258, 260)]
    schema = record({"a": STRING | {"pattern": pattern}})
    contents = [json.dumps({"a": value}, ensure_ascii=False) for value in values]
    calls = [write_call("xml", {"a": value}) for value in values]
    for replies, match in (
        (run(schema=schema, texts=contents), re.search),
        (run(tools=[tool(schema, strict=True)], tool_choice="f", texts=calls), re.search),
        (run(regex=pattern, texts=values), re.fullmatch),
    ):
        assert [reply is not None for reply in replies] == [bool(match(pattern, value)) for value in values]


def test_whitespace_is_bounded(run):
    texts = [f'{{"a":{blanks}1}}' for blanks in (" " * 8, " " * 100, "\n" * 100)]
    for request in ({"json_object": True}, {"schema": record({"a": INTEGER})}):
        assert [reply is not None for reply in run(**request, texts=texts)] == [True, False, False]


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"not": STRING}, "not"),
        ({"if": STRING, "then": INTEGER}, "if"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "items": {"contains": STRING}}, "contains"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "integer", "multipleOf": 2, "minimum": 0}, "multipleOf"),
        ({"type": "string", "pattern": "a+", "maxLength": 3}, "maxLength"),
        ({"type": "string", "pattern": "^(?!a).*$"}, "pattern"),
        ({"type": "string", "pattern": r"^[\p{L} ]+$"}, "pattern"),
        ({"type": "string", "pattern": r"(a)\1\b"}, "pattern"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "allOf"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"enum": [[1], [2]], "items": {"not": {"const": 1}}}, "not"),
    ],
)
def test_a_strict_schema_names_what_cannot_be_enforced(run, part, keyword):
    schema = record({"a": part})
    for request in (
        {"schema": schema},
        *({"form": form, "tools": [tool(schema, strict=True)]} for form in FORMATS),
    ):
        with pytest.raises(Refused, match=f"keyword '{keyword}'") as refusal:
            run(**request)
        assert refusal.value.kind == "InvalidRequest"
    assert run(schema=schema, strict=False) == []


def test_exclusive_bounds_as_draft_4_writes_them(run):
    bounds = {"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}
    replies = run(schema=INTEGER | bounds, texts=["0", "1", "2", "3"])
    assert [reply is not None for reply in replies] == [False, True, True, False]


def test_a_property_may_have_a_keywords_name(run):
    assert run(schema=record({"not": {"default": {"if": 1}}}), texts=['{"not": 1}'])[0]


def double(depth):
    """A few lines whose combinations number 2 to the power of `depth`."""
    steps = {f"{i}": {"anyOf": [{"$ref": f"#/$defs/{i + 1}", "type": "object"}] * 2} for i in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": steps | {f"{depth}": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([], "a list in place of a schema"),
        ({"type": "text"}, "is unknown"),
        ({"$ref": "other.json"}, "names nothing"),
        ({"anyOf": []}, "not empty"),
        ({"const": 1, "enum": [True, "1"]}, "no value that the keywords beside it allow"),
        ({"enum": ["a" * 40], "pattern": "^(a|aa|a?)+[^a]"}, "takes too long"),
        ({"type": "string", "maxLength": "5"}, "must be a count"),
        ({"$ref": "#", "type": "object"}, "nested over"),
        (double(22), "over 50000 parts|too large"),
    ],
)
def test_malformed_schemas(run, schema, message):
    with pytest.raises(Refused, match=message):
        run(schema=schema, strict=False)
