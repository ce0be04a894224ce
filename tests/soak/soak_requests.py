"""What the soak asks, and how it reads each API's answer. It needs no client library."""

import base64
import json
import math
import random
import re

from support.apis import Reply, function_tool, to_messages, to_responses
from support.program import tiny_cases
from support.server import CHAT, MESSAGES, RESPONSES, user

APIS = {CHAT: dict, RESPONSES: to_responses, MESSAGES: to_messages}
SECRET = "zebra"  # in many prompts, and in no log
WORDS = "the old red fox ran over a small hill and then sat by one green tree near its house".split()  # noqa: SIM905
ENDINGS = {"completed": "stop", "incomplete": "length", "end_turn": "stop", "max_tokens": "length"}


def extend(encoded: str, number: int) -> str:
    return base64.b64encode(base64.b64decode(encoded) + b"%d" % number).decode()


def make_requests(count: int, seed: int) -> list[dict]:
    """In Chat Completions' form: pictures, tools, grammars and codewords, many after a shared system text."""
    dice = random.Random(seed)
    systems = [" ".join(dice.choices(WORDS, k=length)) + "." for length in (30, 60, 90, 150, 240)]
    cases = {}
    for case in tiny_cases():
        if len(case["prompt_ids"]) < 800:
            cases.setdefault(case["kind"] if case["kind"] in ("picture", "tools") else "", []).append(case)
    requests = []
    for index in range(count):
        code = 1000 + index
        kind = ("picture", "codeword", "schema", "tools", "codeword", "call", "", "count")[index % 8]
        if kind in cases:
            text = json.dumps(dice.choice(cases[kind])["request"] | {"max_tokens": 200})
            # Bytes after its end make each picture one that the server has to encode anew.
            text = re.sub(r'(?<=;base64,)[^"]+', lambda found, index=index: extend(found[0], index), text)
            requests.append(json.loads(text))
            continue
        request = {"temperature": 0, "max_tokens": 200}
        request["chat_template_kwargs"] = {"enable_thinking": dice.random() < 0.3}
        if kind == "codeword":
            text = f"Repeat: {SECRET} {code}"
        elif kind == "count":
            text = f"Count from {index % 40 + 1} to 200."
            request["max_tokens"] = dice.randrange(1, 60) if index % 16 == 15 else 300
        elif kind == "schema":
            text = f"Write JSON with name=`Ann`, age={index % 90}."
            properties = {"name": {"type": "string", "maxLength": 8 + index % 20}, "age": {"type": "integer"}}
            schema = {"type": "object", "properties": properties, "required": list(properties)}
            request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        else:
            text = f"Call read with path=`a{code}.txt`, lines=3."
            request["tools"] = [function_tool("read", True, path="string", lines="integer")]
            request["tool_choice"] = "required"
        system = [{"role": "system", "content": dice.choice(systems)}] if dice.random() < 0.5 else []
        requests.append(request | {"messages": system + user(text)})
    return requests


def is_certain(whole: dict) -> bool:
    """Whether each token of a chat's reply is so far ahead of the next that rounding cannot change it."""
    return all(entry["logprob"] > math.log(0.8) for entry in whole["choices"][0]["logprobs"]["content"])


def read_chat(chunks: list[dict]) -> Reply:
    reply, calls = Reply(), {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta = choice.get("delta", choice.get("message"))
        reply.reasoning += delta.get("reasoning") or ""
        reply.content += delta.get("content") or ""
        reply.ending = choice["finish_reason"] or reply.ending
        for place, call in enumerate(delta.get("tool_calls", [])):
            known = calls.setdefault(call.get("index", place), [call["function"].get("name"), ""])
            known[1] += call["function"]["arguments"]
    reply.calls = [{"name": name, "arguments": json.loads(text)} for name, text in calls.values()]
    usage = chunks[-1]["usage"]
    reply.prompt_tokens, reply.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    return reply


def read_response(events: list[dict]) -> Reply:
    whole = events[-1].get("response", events[-1])
    reply = Reply(prompt_tokens=whole["usage"]["input_tokens"], output_tokens=whole["usage"]["output_tokens"])
    for item in whole["output"]:
        if item["type"] == "function_call":
            reply.calls.append({"name": item["name"], "arguments": json.loads(item["arguments"])})
        elif item["type"] == "reasoning":
            reply.reasoning += item["content"][0]["text"]
        else:
            reply.content += item["content"][0]["text"]
    if len(events) > 1:
        deltas = [event["delta"] for event in events if event["type"].endswith("_text.delta")]
        assert "".join(deltas) == reply.reasoning + reply.content
    reply.ending = "tool_calls" if reply.calls else ENDINGS[whole["status"]]
    return reply


def read_message(events: list[dict]) -> Reply:
    if len(events) == 1:
        (whole,) = events
    else:
        assert events[-1]["type"] == "message_stop"
        whole = events[-2]["delta"] | {"usage": events[-2]["usage"], "content": []}
        for event in events[:-2]:
            if event["type"] == "content_block_start":
                whole["content"].append(event["content_block"])
            for key in event.get("delta", {}).keys() - {"type"}:
                block = whole["content"][event["index"]]
                block[key] = block.get(key, "") + event["delta"][key]
    usage = whole["usage"]
    reply = Reply(
        ending=ENDINGS.get(whole["stop_reason"], "tool_calls"), output_tokens=usage["output_tokens"]
    )
    reply.prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    for block in whole["content"]:
        reply.reasoning += block.get("thinking", "")
        reply.content += block.get("text", "")
        if block["type"] == "tool_use":
            arguments = json.loads(block["partial_json"]) if "partial_json" in block else block["input"]
            reply.calls.append({"name": block["name"], "arguments": arguments})
    return reply


def read_reply(path: str, data: bytes) -> Reply:
    """From a whole body or a stream."""
    lines = (
        [data]
        if data.startswith(b"{")
        else [line[6:] for line in data.split(b"\n") if line[:7] == b"data: {"]
    )
    read = {CHAT: read_chat, RESPONSES: read_response, MESSAGES: read_message}[path]
    return read([json.loads(line) for line in lines])
