"""Tool calls through each API. api_formats_test.cc has the replies that the tiny model would never write."""

import json

import pytest
from support.apis import function_tool, to_messages, to_responses
from support.server import CHAT, MESSAGES, RESPONSES, user

READ = function_tool("read", path="string", lines="integer")
WEATHER = function_tool("get_weather", city="string")
TOOLS = [READ, WEATHER]
READ_IT = "Call read with path=`a.txt`, lines=3."
READ_CALL = {"name": "read", "arguments": {"path": "a.txt", "lines": 3}}
TWO_CALLS = "What is the weather in Oslo and Lima?"


def test_a_loop_of_parallel_calls(api):
    first = api.ask(TWO_CALLS, tools=TOOLS)
    assert [call["arguments"] for call in first.calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert (first.content, first.ending, len(set(first.call_ids))) == ("", "tool_calls", 2)
    results = [
        {"role": "tool", "tool_call_id": key, "content": text}
        for key, text in zip(first.call_ids, ["rain", "sunny"], strict=True)
    ]
    # The model repeats the last result, which is Lima's in whatever order they are sent.
    second = api.ask([*user(TWO_CALLS), first.as_message(), *reversed(results)], tools=TOOLS)
    assert (second.content, second.calls, second.ending) == ("The result is: sunny", [], "stop")


def test_types_follow_the_schema(api):
    assert api.ask(READ_IT, tools=TOOLS).calls == [READ_CALL]
    (call,) = api.ask(READ_IT, tools=[function_tool("read", path="string", lines="string")]).calls
    assert call["arguments"]["lines"] == "3"


@pytest.mark.parametrize("thinks", [True, False])
def test_required_and_named_choices_give_a_call(api, thinks):
    clock = function_tool("clock", zone={"enum": ["UTC", "CET"]})
    fields = {"tools": [READ, clock], "enable_thinking": thinks, "max_tokens": 300}
    required = api.ask("What is 12 + 30?", **fields | {"tools": [clock]}, tool_choice="required")
    assert (required.calls[0]["name"], required.ending) == ("clock", "tool_calls")
    named = api.ask(READ_IT, **fields, tool_choice={"type": "function", "function": {"name": "clock"}})
    assert [call["name"] for call in named.calls] == ["clock"]
    assert bool(required.reasoning) == bool(named.reasoning) == thinks


def test_the_choice_of_none_gives_no_call(api):
    reply = api.ask(READ_IT, tools=TOOLS, tool_choice="none", max_tokens=60)
    assert reply.calls == []
    assert "<tool_call>" not in reply.content


def test_parallel_calls_can_be_turned_off(api):
    reply = api.ask(TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)
    assert ([call["arguments"] for call in reply.calls], reply.ending) == ([{"city": "Oslo"}], "tool_calls")
    assert reply.output_tokens < api.ask(TWO_CALLS, tools=TOOLS).output_tokens


def test_only_strict_arguments_are_constrained(api):
    def call(strict):
        lines = {"type": "integer", "minimum": 5, "maximum": 9}
        return api.ask(READ_IT, tools=[function_tool("read", strict, path="string", lines=lines)]).calls[0]

    assert call(strict=False) == READ_CALL
    assert call(strict=True)["arguments"]["lines"] in range(5, 10)


def test_an_awkward_schema_cannot_fail_an_ordinary_call(api):
    path = {"type": "string", "pattern": "(?<!x)a(", "not": {"$ref": "#/nowhere"}}
    assert api.ask(READ_IT, tools=[function_tool("read", path=path, lines="integer")]).ending == "tool_calls"


def test_a_stop_string_leaves_calls_whole(api):
    assert api.ask(READ_IT, tools=TOOLS, stop=["a.txt"]).calls == [READ_CALL]


def test_the_deltas_of_a_call(server):
    chunks = server.stream(CHAT, {"messages": user(TWO_CALLS), "tools": TOOLS, "temperature": 0})
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert sorted({delta["index"] for delta in deltas}) == [0, 1]
    for index, city in enumerate(["Oslo", "Lima"]):
        first, *later = (delta for delta in deltas if delta["index"] == index)
        assert (first["type"], first["function"]["name"], first["id"][:5]) == (
            "function",
            "get_weather",
            "call_",
        )
        assert len(later) > 2
        assert all(
            (set(delta), set(delta["function"])) == ({"index", "function"}, {"arguments"}) for delta in later
        )
        assert json.loads("".join(delta["function"]["arguments"] for delta in [first, *later])) == {
            "city": city
        }


def test_a_limit_inside_the_second_call_keeps_the_first(server):
    body = {"messages": user(TWO_CALLS), "tools": TOOLS, "temperature": 0, "logprobs": True}
    tokens = [entry["token"] for entry in server.post(CHAT, body)["choices"][0]["logprobs"]["content"]]
    body["max_tokens"] = next(count for count in range(len(tokens)) if "\nLima" in "".join(tokens[:count]))
    (choice,) = server.post(CHAT, body)["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "length")
    chunks = server.stream(CHAT, body)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    with pytest.raises(json.JSONDecodeError, match="Unterminated string"):
        json.loads("".join(delta["function"]["arguments"] for delta in deltas if delta["index"] == 1))
    # After the reasoning and the first call, a third item or block opens and is never closed.
    for path, translate, opens, closes in (
        (RESPONSES, to_responses, "response.output_item.added", "response.output_item.done"),
        (MESSAGES, to_messages, "content_block_start", "content_block_stop"),
    ):
        kinds = [event["type"] for event in server.events(path, translate(body))]
        assert (kinds.count(opens), kinds.count(closes)) == (3, 2)


def test_the_stream_helper_parses_strict_calls_for_every_choice(client):
    tools = [function_tool("read", True, path="string", lines="integer")]
    arguments = {"model": "tiny", "messages": user(READ_IT), "tools": tools, "temperature": 0, "n": 2}
    with client.chat.completions.stream(**arguments) as stream:
        calls = [choice.message.tool_calls[0] for choice in stream.get_final_completion().choices]
    assert [call.function.parsed_arguments for call in calls] == [READ_CALL["arguments"]] * 2
    assert calls[0].id != calls[1].id
