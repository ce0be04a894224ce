"""What an agent's requests reuse, judged by `cached_tokens` with no flag set."""

import random
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.apis import Api, function_tool
from support.program import ROOT
from support.server import CHAT, COMPLETIONS, Server, user

TOOLS = [function_tool("read", path="string")]
READ_IT = "Call read with path=`a.txt`."
HEADER = 8  # the most tokens that lie between a snapshot and the end of the prompt that it was taken in


def digits(count, seed):
    """As many tokens as `count`."""
    return "".join(random.Random(seed).choices("0123456789", k=count))


def system(count, seed):
    return [{"role": "system", "content": digits(count, seed)}]


def result(reply, text):
    return [reply.as_message(), {"role": "tool", "tool_call_id": reply.call_ids[0], "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def computed(reply):
    return reply.prompt_tokens - reply.cached_tokens


@pytest.fixture(scope="module")
def ask(server):
    with Api(server, "chat") as api:
        yield api.ask


def test_every_api_resumes_after_the_reply_that_it_gave(api):
    history = user(f"Call read with path=`{api.name}{int(api.streams)}.txt`.")
    first = api.ask(history, tools=TOOLS)
    second = api.ask(history + result(first, "fine"), tools=TOOLS)
    assert second.content == "The result is: fine"
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


def test_a_result_appended_to_a_long_conversation(ask):
    history = user(digits(12000, "long")) + assistant("Yes.") + user(READ_IT)
    first = ask(history, tools=TOOLS, tool_choice="required", max_tokens=80)
    assert computed(first) > 12000
    second = ask(history + result(first, digits(100, 0)), tools=TOOLS, max_tokens=1)
    assert 100 < computed(second) <= 100 + first.output_tokens + 64


def test_a_question_after_a_long_loop_resumes_from_the_one_before(ask):
    history = system(50, "loop") + user("Count from 1 to 3.") + assistant("1, 2, 3") + user(READ_IT)
    first = ask(history, tools=TOOLS)
    for step in range(30):
        history += result(first, digits(20, step))
        assert computed(ask(history, tools=TOOLS, max_tokens=4)) < 20 + first.output_tokens + 64
    later = ask(history + assistant("Done.") + user("What is 12 + 30?"), tools=TOOLS, max_tokens=1)
    assert first.prompt_tokens - HEADER <= later.cached_tokens < first.prompt_tokens


def test_a_second_turn_without_thinking(ask):
    history = system(200, "off") + user("The code for window is 4821.")
    first = ask(history, think=False)
    second = ask(history + [first.as_message()] + user("What is the code for window?"), think=False)
    assert second.content == "The code for window is 4821."
    assert second.cached_tokens >= first.prompt_tokens - HEADER


def test_repeats_and_edits_resume_and_answer_as_a_cold_server_does():
    def converse(server):
        """Four turns, the last again, and then the last with another code in the second message."""
        history, replies = [], []
        with Api(server, "chat") as api:
            for text in ("Count from 1 to 30.", "The code for window is 4821.", "What is 12 + 30?"):
                replies.append(api.ask(history + user(text)))
                history += user(text) + assistant(replies[-1].content)
            history += user("What is the code for window?")
            replies += [api.ask(history), api.ask(history)]
            history[2:3] = user("The code for window is 1357.")
            return [*replies, api.ask(history)]

    with Server("tiny", "--max-model-len", 1024) as server:
        warm = converse(server)
        server.wait_for_log(r"changed at token \d+, in message 3")
    with Server("tiny", "--max-model-len", 1024, "--no-enable-prefix-caching") as server:
        cold = converse(server)
    assert [(r.reasoning, r.content) for r in warm] == [(r.reasoning, r.content) for r in cold]
    assert [reply.content[-5:] for reply in warm[-3:]] == ["4821.", "4821.", "1357."]
    assert computed(warm[-2]) <= HEADER
    assert warm[0].prompt_tokens - HEADER <= warm[-1].cached_tokens < warm[1].prompt_tokens
    assert not any(reply.cached_tokens for reply in cold)


def test_prompts_that_part_in_the_middle_of_a_message(ask):
    shared = digits(300, "fork")
    replies = [ask(f"{shared} {digits(20, seed)}", max_tokens=1) for seed in range(100)]
    assert min(reply.cached_tokens for reply in replies[2:]) >= 300


def test_sub_agents_compute_their_shared_start_once_and_leave_their_parent_cached(ask):
    parent = system(500, "parent") + user(READ_IT)
    call = ask(parent, tools=TOOLS)
    shared = system(4000, "children")
    barrier = threading.Barrier(8)

    def run_child(number):
        barrier.wait()
        return ask(shared + user(f"What is {number} + 30?"), max_tokens=8)

    with ThreadPoolExecutor(8) as pool:
        assert 4000 < sum(map(computed, pool.map(run_child, range(8)))) < 4000 + 8 * 64
    ask("Write a title for: " + READ_IT, think=False, max_tokens=8)
    assert (
        ask(parent + result(call, "fine"), tools=TOOLS, max_tokens=1).cached_tokens
        >= call.prompt_tokens - HEADER
    )


def test_the_first_request_gets_the_same_reply_after_fifty_agent_conversations():
    def converse(number):
        history = system(100 + number, number) + user(READ_IT)
        call = api.ask(history, tools=TOOLS, think=False)
        return call, api.ask(history + result(call, f"line {number}"), tools=TOOLS, think=False)

    with Server("tiny", "--max-model-len", 1024, "--max-num-seqs", 8) as server, Api(server, "chat") as api:
        fresh = converse(0)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(converse, range(1, 51)))
        again = converse(0)
    assert [(r.content, r.calls) for r in again] == [(r.content, r.calls) for r in fresh]
    assert fresh[1].content == "The result is: line 0"


def test_usage_and_the_log_give_what_was_saved():
    config = '{"method": "mtp", "num_speculative_tokens": 2}'
    body = {"messages": user("Tell me a story."), "seed": 1, "n": 2}
    with Server("tiny", "--max-model-len", 512, "--speculative-config", config) as server:
        assert server.post(CHAT, body)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        usage = server.stream(CHAT, body | {"stream_options": {"include_usage": True}})[-1]["usage"]
        cached, details = usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens_details"]
        accepted, rejected = details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]
        assert 0 < cached < usage["prompt_tokens"]
        assert 0 < accepted < usage["completion_tokens"] and rejected > 0
        server.wait_for_log(f"{cached} cached, .* {accepted} of {accepted + rejected} drafts accepted")
        batch = {"prompt": [digits(200, 1), digits(200, 2)], "max_tokens": 1}
        usages = [server.post(COMPLETIONS, batch)["usage"] for _ in range(3)]
        assert 200 < usages[-1]["prompt_tokens_details"]["cached_tokens"] < 400


def test_a_scripted_agent_computes_little_more_than_what_is_new(server):
    totals = runpy.run_path(str(ROOT / "bench" / "agent_conversation.py"))["run"](server.url)
    assert totals.requests == 100
    assert totals.computed_tokens <= 1.1 * totals.new_tokens
