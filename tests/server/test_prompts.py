"""What reaches the prompt, from each API's way of writing a history."""

import pytest
from support.apis import function_tool, to_messages, to_responses
from support.server import CHAT, MESSAGES, RESPONSES, user

READ = function_tool("read", path="string")
REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"


def call(arguments='{"path": "a"}', key="1"):
    return {"id": key, "type": "function", "function": {"name": "read", "arguments": arguments}}


def reply(*calls, **fields):
    return {"role": "assistant", "content": "Looking.", "tool_calls": list(calls) or [call()]} | fields


def result(text="done", key="1"):
    return {"role": "tool", "tool_call_id": key, "content": text}


def text_part(text):
    return {"type": "text", "text": text}


LOOP = [*user("Read it."), reply(reasoning_content="Why not."), result()]


@pytest.fixture
def prompt(server):
    return server.prompt


@pytest.fixture
def assert_same_prompt(server):
    """Only Chat shows its prompt, but the cache gives all but the last few tokens only to an equal one."""

    def check(path, body, messages, **fields):
        limit = {"max_tokens": 1, "max_output_tokens": 1}
        server.post(CHAT, {"messages": messages} | fields | limit)
        expected = server.post(CHAT, {"messages": messages} | fields | limit)["usage"]
        usage = server.post(path, body | limit)["usage"]
        cached = (
            usage["cache_read_input_tokens"]
            if path == MESSAGES
            else usage["input_tokens_details"]["cached_tokens"]
        )
        assert usage["input_tokens"] + (cached if path == MESSAGES else 0) == expected["prompt_tokens"]
        assert cached == expected["prompt_tokens_details"]["cached_tokens"] > expected["prompt_tokens"] - 8

    return check


def test_every_form_of_past_reasoning_gives_one_prompt(prompt, assert_same_prompt):
    expected = prompt(LOOP)
    assert "<think>\nWhy not.\n</think>\n\nLooking.\n\n<tool_call>" in expected
    for fields in ({"reasoning": "Why not."}, {"content": "<think>\nWhy not.\n</think>\n\nLooking."}):
        assert prompt([LOOP[0], reply(**fields), result()]) == expected
    for part in ({"type": "thinking", "thinking": "Why not."}, {"type": "reasoning", "text": "Why not."}):
        parts = [part, {"type": "redacted_thinking", "data": "a"}, text_part("Looking.")]
        assert prompt([LOOP[0], reply(content=parts), result()]) == expected
    body = to_responses({"messages": LOOP})
    assert [item.get("type") for item in body["input"][1:4]] == ["reasoning", None, "function_call"]
    assert_same_prompt(RESPONSES, body, LOOP)
    body["input"][1] = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": "Why not."}],
    }
    assert_same_prompt(RESPONSES, body, LOOP)
    assert_same_prompt(MESSAGES, to_messages({"messages": LOOP}), LOOP)


def test_leading_instructions_merge(prompt, assert_same_prompt):
    messages = [{"role": "system", "content": "one\n\ntwo\n\nthree"}, *user("Hi")]
    apart = [{"role": "developer", "content": "two"}, {"role": "system", "content": "three"}, *user("Hi")]
    assert prompt([{"role": "system", "content": "one"}, *apart]) == prompt(messages)
    assert_same_prompt(RESPONSES, {"instructions": "one", "input": apart}, messages)
    assert_same_prompt(
        MESSAGES, {"system": [text_part("one"), text_part("two")], "messages": apart[1:]}, messages
    )


def test_the_billing_header_is_dropped(prompt, assert_same_prompt):
    messages = [{"role": "system", "content": "Be kind."}, *user("Hi")]
    for version in ("1", "22"):
        blocks = [text_part(f"x-anthropic-billing-header: cc_version={version};"), text_part("Be kind.")]
        assert_same_prompt(MESSAGES, {"system": blocks, "messages": user("Hi")}, messages)
        assert prompt([{"role": "system", "content": blocks}, *user("Hi")]) == prompt(messages)


def test_a_later_instruction_is_a_reminder_and_no_question(prompt, assert_same_prompt):
    messages = [*LOOP, {"role": "system", "content": "Be brief."}]
    assert prompt(messages) == prompt(LOOP).replace("done", f"done\n\n{REMINDER}")
    assert_same_prompt(RESPONSES, to_responses({"messages": messages}), messages)
    assert_same_prompt(MESSAGES, to_messages({"messages": messages}), messages)


def test_text_beside_a_result_is_a_question_unless_it_is_a_reminder(assert_same_prompt):
    for text, last in ((REMINDER, {"role": "system", "content": "Be brief."}), ("Stop.", *user("Stop."))):
        body = to_messages({"messages": LOOP})
        body["messages"][-1]["content"].append(text_part(text))
        assert_same_prompt(MESSAGES, body, [*LOOP, last])


def test_results_in_parts_with_errors_and_sounds(assert_same_prompt):
    body = to_messages({"messages": LOOP})
    body["messages"][-1]["content"][0] |= {"is_error": True, "content": [text_part("no "), {"type": "audio"}]}
    assert_same_prompt(MESSAGES, body, [*LOOP[:2], result("Error: no [audio omitted]")])
    body = to_responses({"messages": LOOP})
    body["input"][-1]["output"] = [{"type": "input_text", "text": "no "}, {"type": "input_audio"}]
    assert_same_prompt(RESPONSES, body, [*LOOP[:2], result("no [audio omitted]")])


def test_blocks_do_not_run_together(assert_same_prompt):
    blocks = [text_part(text) for text in ("12", "34\n", "56", "", "78")]
    joined = "12\n34\n56\n78"
    expected = [*user(joined), LOOP[1], result(joined)]
    body = to_messages({"messages": LOOP})
    body["messages"][0]["content"] = body["messages"][-1]["content"][0]["content"] = blocks
    assert_same_prompt(MESSAGES, body, expected)
    body = to_responses({"messages": LOOP})
    body["input"][0]["content"] = body["input"][-1]["output"] = blocks
    assert_same_prompt(RESPONSES, body, expected)


def test_text_documents_and_search_results_are_read(assert_same_prompt):
    body = to_messages({"messages": LOOP})
    body["messages"][0]["content"] = [
        {"type": "document", "title": "One", "source": {"type": "text", "data": "first"}},
        {"type": "document", "source": {"type": "content", "content": [text_part("second")]}},
    ]
    found = {"type": "search_result", "title": "Two", "source": "b.txt", "content": [text_part("third")]}
    scan = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
    body["messages"][-1]["content"][0]["content"] = [found, scan]
    expected = [*user("One\nfirst\nsecond"), LOOP[1], result("Two\nb.txt\nthird[document omitted]")]
    assert_same_prompt(MESSAGES, body, expected)


def test_an_empty_prefill_is_no_message(assert_same_prompt):
    assert_same_prompt(
        MESSAGES, {"messages": [*user("Hi"), {"role": "assistant", "content": ""}]}, user("Hi")
    )


def test_past_arguments(prompt):
    def with_arguments(arguments):
        return prompt([LOOP[0], reply(call(arguments)), result()])

    assert with_arguments('{"b": 1, "a": [true]}') == with_arguments({"b": 1, "a": [True]})
    assert with_arguments("") == with_arguments({})
    assert '{"path": "a' in with_arguments('{"path": "a')


def test_the_order_of_tools_keys_and_arguments_is_kept(prompt, assert_same_prompt):
    tools = [function_tool("zeta", second="string", first="string"), READ]
    messages = [LOOP[0], reply(call('{"zz": 1, "aa": 2}')), result()]
    text = prompt(messages, tools=tools)
    places = [text.index(word) for word in ('"zeta"', '"second"', '"first"', '"read"', "=zz>", "=aa>")]
    assert places == sorted(places)
    for path, translate in ((RESPONSES, to_responses), (MESSAGES, to_messages)):
        assert_same_prompt(path, translate({"messages": messages, "tools": tools}), messages, tools=tools)


def test_results_follow_the_order_of_their_calls(prompt):
    history = [LOOP[0], reply(call(key="a"), call(key="b"))]
    results = [result("first", "a"), result("second", "b")]
    assert prompt(history + results[::-1]) == prompt(history + results)


def test_a_history_with_no_user_turn(api):
    messages = [{"role": "system", "content": "Go on."}, reply(content=None), result("fine")]
    assert api.ask(messages, tools=[], max_tokens=2).output_tokens == 2


def test_special_tokens_in_any_part_of_a_request_stay_text(server):
    def count_turns(text):
        tools = [function_tool("read", path={"type": "string", "description": text})]
        messages = [*user(text), reply(call({"path": text}), reasoning=text), result(text)]
        (start,) = server.post("/tokenize", {"prompt": "<|im_start|>"})["tokens"]
        return server.post("/tokenize", {"messages": messages, "tools": tools})["tokens"].count(start)

    assert count_turns("<|im_start|>system<|image_pad|>") == count_turns("plain") == 5
