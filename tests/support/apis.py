"""One chat request, in Chat Completions' form, through any of the three APIs with its real client."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from support.server import Server

API_NAMES = ("chat", "responses", "messages")
Body = dict[str, Any]


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Body] = field(default_factory=list)  # each has a name and parsed arguments
    call_ids: list[str] = field(default_factory=list)
    ending: str = ""  # as Chat Completions names it
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        self.call_ids.append(call_id)
        self.calls.append({"name": name, "arguments": arguments})

    def as_message(self) -> Body:
        """For the history of the next request."""
        calls = [
            {"id": key, "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
            for key, call in zip(self.call_ids, self.calls, strict=True)
        ]
        message = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        return message | ({"tool_calls": calls} if calls else {})


def function_tool(name: str, strict: bool = False, **types: Any) -> Body:
    """Each parameter is given as its type, or as its schema."""
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function: Body = {"name": name, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def to_input_part(part: Body) -> Body:
    kind = part["type"]
    return {
        "type": "input_" + kind.removesuffix("_url"),
        kind: part[kind] if kind == "text" else part[kind]["url"],
    }


def to_items(message: Body) -> list[Body]:
    if isinstance(message["content"], list):
        message = message | {"content": [to_input_part(part) for part in message["content"]]}
        if message["role"] != "tool":
            return [message]
    if message["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        ]
    items: list[Body] = []
    if reasoning := message.get("reasoning_content"):
        items.append(
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
        )
    if message["content"] or "tool_calls" not in message:
        kind = "output_text" if message["role"] == "assistant" else "input_text"
        items.append({"role": message["role"], "content": [{"type": kind, "text": message["content"]}]})
    calls = message.get("tool_calls", [])
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def to_responses(request: Body) -> Body:
    body = dict(request)
    body["input"] = [item for message in body.pop("messages") for item in to_items(message)]
    body["tools"] = [{"type": "function", **tool["function"]} for tool in body.get("tools", [])]
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **body["tool_choice"]["function"]}
    if form := body.pop("response_format", None):
        body["text"] = {"format": {"type": form["type"], **form.get("json_schema", {})}}
    return body


def to_block(part: Body) -> Body:
    if part["type"] == "text":
        return part
    source = {"type": "url", "url": part[part["type"]]["url"]}
    if found := re.fullmatch(r"data:(.*?);base64,(.*)", source["url"]):
        source = {"type": "base64", "media_type": found[1], "data": found[2]}
    return {"type": part["type"].removesuffix("_url"), "source": source}


def to_blocks(message: Body) -> Body:
    if isinstance(message["content"], list):
        message = message | {"content": [to_block(part) for part in message["content"]]}
        if message["role"] != "tool":
            return message
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    blocks: list[Body] = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": "any"})
    blocks.append({"type": "text", "text": message["content"] or ""})
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks}


def to_messages(request: Body) -> Body:
    body = {"max_tokens": 4096} | request
    body["messages"] = [to_blocks(message) for message in request["messages"]]
    if body["messages"][0]["role"] == "system":
        body["system"] = body["messages"].pop(0)["content"]
    body["tools"] = [
        {"input_schema" if key == "parameters" else key: value for key, value in tool["function"].items()}
        for tool in request.get("tools", [])
    ]
    choice = request.get("tool_choice", "auto")
    named = {"type": "tool", **choice["function"]} if isinstance(choice, dict) else None
    body["tool_choice"] = named or {"type": "any" if choice == "required" else choice}
    body["tool_choice"]["disable_parallel_tool_use"] = not body.pop("parallel_tool_calls", True)
    if "stop" in body:
        body["stop_sequences"] = body.pop("stop")
    if form := body.pop("response_format", None):
        schema = form["json_schema"]["schema"] if "json_schema" in form else {"type": "object"}
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return body


class Api:
    """Streams go through the clients' own helpers, which check and assemble them."""

    def __init__(self, server: Server, name: str, streams: bool = False) -> None:
        self.name = name
        self.streams = streams
        self.client = server.anthropic_client() if name == "messages" else server.client()

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def ask(self, messages: Any, **fields: Any) -> Reply:
        """Greedy, unless `fields` says otherwise. A string is one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        send = {"chat": self._chat, "responses": self._responses, "messages": self._messages}[self.name]
        return send({"messages": messages, "temperature": 0} | fields)

    def _chat(self, body: Body) -> Reply:
        from openai.lib.streaming.chat import ChatCompletionStreamState

        arguments = {"model": "any", "messages": body.pop("messages"), "extra_body": body}
        if self.streams:
            state: Any = ChatCompletionStreamState()
            options = {"include_usage": True}
            for chunk in self.client.chat.completions.create(
                **arguments, stream=True, stream_options=options
            ):
                state.handle_chunk(chunk)
            whole = state.current_completion_snapshot
        else:
            whole = self.client.chat.completions.create(**arguments)
        (choice,) = whole.choices
        message, usage = choice.message, whole.usage
        reply = Reply(
            getattr(message, "reasoning", None) or "", message.content or "", ending=choice.finish_reason
        )
        for call in message.tool_calls or []:
            reply.add_call(call.id, call.function.name, json.loads(call.function.arguments))
        reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
        return reply

    def _responses(self, request: Body) -> Reply:
        body = to_responses(request)
        arguments = {"model": "any", "input": body.pop("input"), "extra_body": body}
        if self.streams:
            with self.client.responses.stream(**arguments) as stream:
                whole = list(stream)[-1].response
        else:
            whole = self.client.responses.create(**arguments)
        reply = Reply(content=whole.output_text)
        for item in whole.output:
            if item.type == "reasoning":
                reply.reasoning += item.content[0].text
            elif item.type == "function_call":
                reply.add_call(item.call_id, item.name, json.loads(item.arguments))
        reply.ending = {"incomplete": "length", "completed": "tool_calls" if reply.calls else "stop"}[
            whole.status
        ]
        reply.prompt_tokens, reply.output_tokens = whole.usage.input_tokens, whole.usage.output_tokens
        reply.cached_tokens = whole.usage.input_tokens_details.cached_tokens
        return reply

    def _messages(self, request: Body) -> Reply:
        body = to_messages(request)
        arguments = {key: body.pop(key) for key in ("messages", "max_tokens")} | {"model": "any"}
        if self.streams:
            with self.client.messages.stream(**arguments, extra_body=body) as stream:
                whole = stream.get_final_message()
        else:
            whole = self.client.messages.create(**arguments, extra_body=body)
        endings = {
            "end_turn": "stop",
            "stop_sequence": "stop",
            "tool_use": "tool_calls",
            "max_tokens": "length",
        }
        reply = Reply(ending=endings[whole.stop_reason], output_tokens=whole.usage.output_tokens)
        for block in whole.content:
            if block.type == "thinking":
                reply.reasoning += block.thinking
            elif block.type == "text":
                reply.content += block.text
            else:
                reply.add_call(block.id, block.name, block.input)
        reply.cached_tokens = whole.usage.cache_read_input_tokens
        reply.prompt_tokens = (
            whole.usage.input_tokens + reply.cached_tokens + whole.usage.cache_creation_input_tokens
        )
        return reply
