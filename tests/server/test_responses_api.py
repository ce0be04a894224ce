"""What is particular to /v1/responses."""

import itertools

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.apis import function_tool
from support.server import RESPONSES, user

READ = {"type": "function", **function_tool("read", path="string")["function"]}
PATCH = {"type": "custom", "name": "shell", "format": {"type": "text"}}
EVENT = TypeAdapter(ResponseStreamEvent)


def stream(server, **body):
    """The events, each checked against the client's own types, and their types without repeats."""
    events = server.events(RESPONSES, {"temperature": 0} | body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    return events, [
        kind for kind, _ in itertools.groupby(event["type"][len("response.") :] for event in events)
    ]


def item_events(text, *around):
    inner = [f"{text}.delta", f"{text}.done"]
    parts = [f"{around[0]}.added", *inner, f"{around[0]}.done"] if around else inner
    return ["output_item.added", *parts, "output_item.done"]


@pytest.mark.parametrize(
    ("question", "tools", "last_item"),
    [
        ("What is 12 + 30?", [], item_events("output_text", "content_part")),
        ("Call read with path=`a.txt`.", [READ], item_events("function_call_arguments")),
        ("Call shell with input=`echo hi`.", [PATCH], item_events("custom_tool_call_input")),
    ],
)
def test_the_order_of_events(server, question, tools, last_item):
    events, kinds = stream(server, input=question, tools=tools)
    assert kinds == ["created", "in_progress", *item_events("reasoning_text"), *last_item, "completed"]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    assert (output[0]["summary"], output[0]["content"][0]["type"]) == ([], "reasoning_text")
    for index, item in enumerate(output):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert {delta["item_id"] for delta in deltas} == {item["id"]}
        whole = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(delta["delta"] for delta in deltas) == whole


def test_a_whole_response_and_what_it_tolerates(server):
    harmless = {"store": False, "include": ["reasoning.encrypted_content"], "service_tier": "flex"}
    harmless |= {"client_metadata": {"a": "b"}, "text": {"verbosity": "low"}, "prompt_cache_key": "k"}
    body = {"input": "What is 12 + 30?", "temperature": 0, "reasoning": {"summary": "auto"}} | harmless
    response = Response.model_validate(server.post(RESPONSES + "?a=b", body))
    assert (response.status, response.output_text) == ("completed", "The answer is 42.")
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


def test_a_limit_leaves_the_response_incomplete(server):
    events, kinds = stream(server, input="What is 12 + 30?", max_output_tokens=3)
    response = events[-1]["response"]
    assert (kinds[-1], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["incomplete"]


def test_a_custom_tool_takes_free_text(client):
    history = user("Call shell with input=`echo hi`.")
    first = client.responses.create(model="tiny", input=history, tools=[PATCH], temperature=0)
    call = first.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "shell", "echo hi")
    history += [*first.output, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "hi"}]
    second = client.responses.create(model="tiny", input=history, tools=[PATCH], temperature=0)
    assert second.output_text == "The result is: hi"
    assert (
        second.usage.input_tokens_details.cached_tokens
        >= first.usage.input_tokens + first.usage.output_tokens - 2
    )


def test_a_namespace_is_flattened_for_the_model_alone(client):
    fields = {"model": "tiny", "temperature": 0}
    fields["tools"] = [{"type": "namespace", "name": "files", "description": "", "tools": [READ]}]
    history = user("Call files__read with path=`a.txt`.")
    choice = {"type": "function", "namespace": "files", "name": "read"}
    first = client.responses.create(input=history, tool_choice=choice, **fields)
    call = first.output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "files", "read")

    def count(**names):
        past = {"type": "function_call", "call_id": "1", "arguments": "{}"} | names
        items = [*history, past, {"type": "function_call_output", "call_id": "1", "output": "hi"}]
        return client.responses.create(input=items, max_output_tokens=1, **fields).usage.input_tokens

    assert count(namespace="files", name="read") == count(name="files__read") != count(name="read")


def test_hosted_tools_and_their_calls_are_skipped(server):
    def count(**body):
        return server.post(RESPONSES, body | {"max_output_tokens": 1})["usage"]["input_tokens"]

    start = len(server.log)
    history = [{"type": "web_search_call", "id": "ws_1"}, *user("Hi")]
    assert count(input=history, tools=[READ, {"type": "web_search"}]) == count(input="Hi", tools=[READ])
    server.wait_for_log(r'warning .*tools\[1\].*"web_search"', start)


def test_a_prompt_that_is_too_long(server):
    body = {"input": "1 " * 20000}
    assert server.post(RESPONSES, body, 400)["error"]["code"] == "context_length_exceeded"
    created, _, failed = server.events(RESPONSES, body)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
