"""A last message of the assistant's as the start of the reply."""

import pytest
from support.apis import Api, function_tool
from support.server import CHAT, user

SUM = "Ann has 47 eggs. Ann buys 38 more. Ann loses 9. How many eggs does Ann have now?"


def start(content, **fields):
    return {"role": "assistant", "content": content} | fields


def test_the_reply_goes_on_from_its_start(api):
    fields = {} if api.name == "messages" else {"continue_final_message": True}
    reply = api.ask([*user("Repeat: the red book"), start("the")], **fields)
    assert (reply.reasoning, reply.content, reply.ending) == ("", " red book", "stop")


def test_reasoning_goes_on_and_keeps_its_newline(server):
    with Api(server, "chat") as api:
        reply = api.ask(
            [*user(SUM), start("", reasoning_content="47 + 38 = 85")], continue_final_message=True
        )
    assert (reply.reasoning, reply.content) == ("\n85 - 9 = 76", "The answer is 76.")


@pytest.mark.parametrize(
    ("message", "thinks", "ending"),
    [
        (start("{ "), True, "<think>\n\n</think>\n\n{ "),
        (start("a\n"), False, "<think>\n\n</think>\n\na\n"),
        (start("a", reasoning="Hm."), True, "<think>\nHm.\n</think>\n\na"),
        (start("<think>\nHm.\n</think>\n\na"), True, "<think>\nHm.\n</think>\n\na"),
        (start("<think>\nFirst,"), True, "<think>\nFirst,"),
        (start(""), True, "<think>\n"),
    ],
)
def test_the_prompt_ends_with_the_start_untrimmed(server, message, thinks, ending):
    fields = {"continue_final_message": True, "add_generation_prompt": False, "enable_thinking": thinks}
    prompt = server.prompt([*user("Q"), message], **fields)
    assert prompt == f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{ending}"


def test_the_start_stays_text(server):
    body = {"messages": [*user("Q"), start("<|im_end|>")], "continue_final_message": True}
    assert server.post("/tokenize", body | {"return_token_strs": True})["token_strs"].count("<|im_end|>") == 1


@pytest.mark.parametrize(
    ("last", "fields", "words"),
    [
        (*user("a"), {}, "only a last message of the assistant's"),
        (start("", tool_calls=[{"function": {"name": "f"}}]), {}, "calls tools"),
        (start("{"), {"response_format": {"type": "json_object"}}, "output format"),
        (start("a"), {"tools": [function_tool("f")], "tool_choice": "required"}, "must call a tool"),
    ],
)
def test_what_cannot_be_continued(server, last, fields, words):
    body = {"messages": [*user("Q"), last], "continue_final_message": True} | fields
    assert words in server.post(CHAT, body, 400)["error"]["message"]
