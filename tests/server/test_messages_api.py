"""What is particular to /v1/messages."""

import itertools
import json
import re

import anthropic
import pytest
from pydantic import TypeAdapter
from support.server import MESSAGES, Server, user

READ = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}}}
SUM = {"model": "claude", "max_tokens": 32000, "messages": user("What is 12 + 30?"), "temperature": 0}
EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.mark.parametrize(
    ("fields", "delta", "reason"),
    [
        ({}, "text_delta", "end_turn"),
        ({"stop_sequences": ["42"]}, "text_delta", "stop_sequence"),
        ({"messages": user("Call read with path=`a.txt`."), "tools": [READ]}, "input_json_delta", "tool_use"),
    ],
)
def test_the_order_of_events(server, fields, delta, reason):
    whole = anthropic.types.Message.model_validate(server.post(MESSAGES, SUM | fields))
    events = server.events(MESSAGES, SUM | fields)
    for event in events:
        EVENT.validate_python(event)
    kinds = itertools.groupby(event.get("delta", {}).get("type", event["type"]) for event in events)
    assert [kind for kind, _ in kinds] == [
        "message_start",
        *["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"],
        *["content_block_start", delta, "content_block_stop"],
        *["message_delta", "message_stop"],
    ]
    assert whole.content[0].signature
    assert (whole.stop_reason, whole.stop_sequence) == (reason, fields.get("stop_sequences", [None])[0])
    assert events[-2]["delta"] == {"stop_reason": reason, "stop_sequence": whole.stop_sequence}
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first | {"output_tokens": whole.usage.output_tokens} == last
    assert first["cache_read_input_tokens"] > 0


def test_tokens_are_counted_as_they_are_used(server):
    fields = {"model": "claude", "system": "Be kind.", "messages": user("Hi"), "tools": [READ]}
    with server.anthropic_client() as client:
        count = client.messages.count_tokens(**fields).input_tokens
        usage = client.messages.create(**fields, max_tokens=1).usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == count


def test_a_request_in_the_manner_of_claude_code(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = SUM | {"system": [{"type": "text", "text": "You are a helpful assistant."} | cached]}
    body |= {
        "tools": [
            READ | cached | {"defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search"},
        ]
    }
    body |= {
        "metadata": {"user_id": "a"},
        "context_management": {"edits": []},
        "thinking": {"type": "adaptive"},
    }
    headers = {"anthropic-beta": "a,b", "anthropic-version": "2023-06-01", "x-claude-code-session-id": "s"}
    start = len(server.log)
    response, data = server.request(
        "POST", MESSAGES + "?beta=true", body | {"output_config": {"effort": "max"}}, headers
    )
    assert (response.status, json.loads(data)["content"][-1]["text"]) == (200, "The answer is 42.")
    server.wait_for_log(r"warning .*tools\[1\].*web_search", start)
    assert server.request("HEAD", "/")[0].status == 200


@pytest.mark.parametrize("streams", [False, True])
def test_a_prompt_that_is_too_long(server, streams):
    reply = server.post(MESSAGES, SUM | {"messages": user("1 " * 20000), "stream": streams}, 400)
    assert (reply["type"], reply["error"]["type"]) == ("error", "invalid_request_error")
    assert re.fullmatch(r"prompt is too long: 400\d\d tokens > 32768 maximum", reply["error"]["message"])


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_the_error_names_the_field(server, fields, name):
    reply = server.post(MESSAGES, SUM | fields, 400)
    assert (reply["type"], reply["error"]["message"].split()[0]) == ("error", f"'{name}'")


def test_a_key_is_needed_and_taken():
    fields = {"model": "claude", "max_tokens": 1, "messages": user("Hi")}
    with Server("tiny", "--max-model-len", 256, "--api-key", "secret") as server:
        with server.anthropic_client("secret") as client:
            assert client.messages.create(**fields).stop_reason == "max_tokens"
        with (
            server.anthropic_client("wrong") as client,
            pytest.raises(anthropic.AuthenticationError) as caught,
        ):
            client.messages.create(**fields)
    assert caught.value.body["error"]["type"] == "authentication_error"
