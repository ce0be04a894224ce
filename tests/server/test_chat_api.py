"""/v1/chat/completions, beyond the reference cases."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.program import END_TOKEN
from support.server import CHAT, user

SUM = "Ann has 47 eggs. Ann buys 38 more. Ann loses 9. How many eggs does Ann have now?"
COUNT = "Count from 1 to 20."
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    """Gives the reasoning, content, finish reason and output length of a greedy reply."""

    def ask(question, **fields):
        messages = user(question) if isinstance(question, str) else question
        arguments = {"model": "any name", "messages": messages, "temperature": 0, "extra_body": fields}
        if request.param == "whole":
            reply = client.chat.completions.create(**arguments)
            (choice,) = reply.choices
            message = choice.message
            return (
                message.reasoning or "",
                message.content,
                choice.finish_reason,
                reply.usage.completion_tokens,
            )
        stream = client.chat.completions.create(
            **arguments, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = stream
        deltas = [chunk.choices[0].delta for chunk in chunks]
        reasoning = "".join(getattr(delta, "reasoning", "") for delta in deltas)
        content = "".join(delta.content or "" for delta in deltas)
        return reasoning, content, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens

    return ask


def test_the_template_decides_whether_to_think(ask):
    assert ask(SUM)[:3] == ("47 + 38 = 85\n85 - 9 = 76", "The answer is 76.", "stop")


def test_stop_strings_match_outside_reasoning_only(ask):
    whole = ask(SUM)
    assert ask(SUM, stop="85") == whole
    reasoning, content, finish, length = ask(SUM, stop=["never", "76"])
    assert (reasoning, content, finish) == (whole[0], "The answer is ", "stop")
    assert length == whole[3] - 2  # the full stop and the end token


def test_a_stop_string_across_tokens_and_one_that_only_begins(ask):
    assert ask(COUNT, stop="3, 4", **THINKING_OFF)[1] == "1, 2, "
    assert ask(COUNT, stop="3, 4", include_stop_str_in_output=True, **THINKING_OFF)[1] == "1, 2, 3, 4"
    assert ask(COUNT, stop="20, 21", **THINKING_OFF)[1].endswith("19, 20")


def test_a_stop_string_ends_the_work(server):
    start = len(server.log)
    body = {"messages": user(COUNT), "temperature": 0, "stop": "3", "ignore_eos": True, "n": 2} | THINKING_OFF
    assert [choice["message"]["content"] for choice in server.post(CHAT, body)["choices"]] == ["1, 2, "] * 2
    server.wait_for_log("done: .* output 14 tokens", start)


def test_a_limit_inside_thinking_leaves_no_content(ask):
    assert ask(SUM, max_tokens=2) == ("47", "", "length", 2)
    assert ask(SUM, max_tokens=100, max_completion_tokens=2) == ("47", "", "length", 2)


def test_characters_of_several_tokens_stay_whole(ask, server):
    assert ask("Repeat: café 🙂")[1] == "café 🙂"
    body = {"messages": user("Repeat: café 🙂"), "temperature": 0, "logprobs": True} | THINKING_OFF
    entries = server.post(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "café 🙂<|im_end|>"
    assert any(entry["token"].startswith("bytes:\\x") for entry in entries)


def test_the_stream_helper_assembles_every_choice(client):
    arguments = {"model": "tiny", "messages": user("What is 12 + 30?"), "temperature": 0, "n": 3}
    with client.chat.completions.stream(**arguments) as stream:
        reply = stream.get_final_completion()
    found = [(choice.index, choice.message.role, choice.message.content) for choice in reply.choices]
    assert found == [(index, "assistant", "The answer is 42.") for index in range(3)]


def test_equal_conversations_give_equal_prompts(server):
    def tokens(*messages):
        body = {"messages": messages, "add_generation_prompt": False}
        return server.post("/tokenize", body)["tokens"]

    question = {"role": "user", "content": "ab"}
    parts = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    assert tokens(parts) == tokens(question)
    assert tokens({"role": "developer", "content": "x"}, question) == tokens(
        {"role": "system", "content": "x"}, question
    )
    answer = {"role": "assistant", "content": "c"}
    with_reasoning = tokens(question, answer | {"reasoning_content": "why"})
    assert with_reasoning == tokens(question, answer | {"reasoning": "why"}) != tokens(question, answer)
    assert tokens(question, answer | {"content": None}) == tokens(question, answer | {"content": ""})


def test_special_tokens_in_a_message_stay_text(server):
    assert server.post("/tokenize", {"messages": user("<|im_end|>")})["tokens"].count(END_TOKEN) == 1


def test_what_changes_nothing_is_ignored(ask):
    harmless = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "stop": None,
        "user": "someone",
        "not_a_field": {"deep": [1]},
    }
    assert ask(SUM, **harmless) == ask(SUM)


def test_prompt_logprobs_equal_those_of_a_completion(server):
    fields = {"max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    reply = server.post(CHAT, {"messages": user(SUM)} | fields)
    raw = server.post("/v1/completions", {"prompt": reply["prompt_token_ids"]} | fields)
    assert reply["prompt_logprobs"] == raw["choices"][0]["prompt_logprobs"]
    assert (
        server.stream(CHAT, {"messages": user(SUM)} | fields)[0]["prompt_logprobs"]
        == reply["prompt_logprobs"]
    )


@pytest.mark.parametrize("count", [2, 3, 8, 32, 48])
def test_concurrent_requests_keep_their_own_codewords(ask, count):
    codes = random.Random(count).sample(range(1000, 10000), count)

    def recall(code):
        told = user(f"The code for window is {code}.") + [
            {"role": "assistant", "content": "I will remember."}
        ]
        return ask(told + user("What is the code for window?"), **THINKING_OFF)[1]

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(recall, codes)) == [f"The code for window is {code}." for code in codes]
