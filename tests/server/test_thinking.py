"""Switching, limiting and reporting reasoning, and the sampling that goes with it."""

import pytest
from support.apis import Api, function_tool
from support.program import END_TOKEN, run
from support.server import CHAT, COMPLETIONS, RESPONSES, Server, user

SUM = "Ann has 47 eggs. Ann buys 38 more. Ann loses 9. How many eggs does Ann have now?"
STEPS = "47 + 38 = 85\n85 - 9 = 76"

# In order of precedence: what turns thinking off, and what turns it on.
SWITCHES = [
    (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ),
    ({"enable_thinking": False}, {"enable_thinking": True}),
    ({"reasoning_effort": "none"}, {"reasoning_effort": "high"}),
    ({"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "low"}}),
    ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "adaptive"}}),
    ({"think": False}, {"think": True}),
]


def test_each_switch_beats_those_after_it(api):
    for place, (off, on) in enumerate(SWITCHES):
        for winner, losers in ((off, 1), (on, 0)):
            fields = {key: value for switch in SWITCHES[place + 1 :] for key, value in switch[losers].items()}
            reply = api.ask("What is 12 + 30?", **fields, **winner, max_tokens=2)
            assert (bool(reply.reasoning), bool(reply.content)) == (winner is on, winner is off), winner


def test_a_request_beats_the_defaults_of_the_server():
    flags = ["--default-chat-template-kwargs", '{"enable_thinking": false}', "--reasoning-budget", 4]
    with Server("tiny", "--max-model-len", 512, *flags) as server, Api(server, "chat") as api:
        assert api.ask(SUM).reasoning == ""
        for _, on in SWITCHES:
            assert api.ask(SUM, **on, max_tokens=8).reasoning in ("47", "47 +"), on
        assert api.ask(SUM, think=True, thinking_token_budget=-1).reasoning == STEPS


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--default-chat-template-kwargs", "{enable_thinking: false}", "JSON object"),
        ("--default-chat-template-kwargs", '{"messages": []}', "'messages'"),
        ("--override-generation-config", '{"top_p": 2}', "'top_p'"),
        ("--override-generation-config", '{"num_beams": 2}', "'num_beams'"),
    ],
)
def test_bad_defaults_are_refused_at_once(flag, value, cause):
    done = run("serve", "tiny", flag, value)
    assert done.returncode == 2 and flag in done.stderr and cause in done.stderr


def test_sampling_overrides_lie_between_the_model_and_the_request():
    with Server("tiny", "--max-model-len", 512, "--override-generation-config", '{"top_k": 1}') as server:
        chat = {"messages": user("Tell me a story."), "think": False}
        raw = {"prompt": server.post("/tokenize", chat)["tokens"]}
        for path, body in ((CHAT, chat), (COMPLETIONS, raw)):
            for fields, are_equal in (({}, True), ({"top_k": 20}, False)):
                fields |= {"n": 4, "seed": 1, "max_tokens": 12, "return_token_ids": True}
                choices = server.post(path, body | fields)["choices"]
                assert (len({tuple(choice["token_ids"]) for choice in choices}) == 1) == are_equal


def test_a_limit_while_thinking(api):
    reply = api.ask(SUM, max_tokens=2)
    assert (reply.reasoning, reply.content, reply.ending, reply.output_tokens) == ("47", "", "length", 2)


def test_stop_strings_are_not_matched_in_reasoning(api):
    reply = api.ask(SUM, stop=["85", "76"])
    assert (reply.reasoning, reply.content, reply.ending) == (STEPS, "The answer is ", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 8},
        {"thinking_budget": 8},
        {"thinking": {"type": "enabled", "budget_tokens": 8}},
        {"reasoning": {"max_tokens": 8}},
    ],
)
def test_a_budget_closes_the_block_and_an_answer_follows(api, fields):
    reply = api.ask(SUM, **fields, max_tokens=30)
    assert "47" in reply.reasoning and STEPS[:9].startswith(reply.reasoning)
    assert reply.content[0].isalnum()


def test_reasoning_tokens_are_counted(server):
    body = {"messages": user(SUM), "temperature": 0, "logprobs": True}
    reply = server.post(CHAT, body)
    count = [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]].index("</think>") + 1
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == count
    usage = server.post(RESPONSES, {"input": SUM, "temperature": 0})["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == count
    for budget in (1, 8):
        usage = server.post(CHAT, body | {"thinking_token_budget": budget, "max_tokens": 20})["usage"]
        assert usage["completion_tokens_details"]["reasoning_tokens"] <= budget
    usage = server.post(CHAT, body | {"think": False})["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 0


def test_an_end_token_while_thinking_closes_the_block_once(server):
    fields = {"temperature": 0, "logit_bias": {END_TOKEN: 100}, "return_token_ids": True}
    reply = server.post(CHAT, {"messages": user(SUM)} | fields)
    tokens = reply["choices"][0]["token_ids"]
    assert server.post("/detokenize", {"tokens": tokens[:-1]})["prompt"].startswith("</think>")
    assert tokens[-1] == END_TOKEN and reply["choices"][0]["message"]["content"]
    raw = server.post(COMPLETIONS, {"prompt": reply["prompt_token_ids"]} | fields)
    assert raw["choices"][0]["token_ids"] == [END_TOKEN]


@pytest.mark.parametrize(
    ("mode", "values"),
    [
        ({}, (1.0, 0.95, 1.5)),
        ({"think": False}, (0.7, 0.8, 1.5)),
        ({"tools": [function_tool("read", path="string")]}, (0.6, 0.95, 0)),
        ({"think": False, "tools": [function_tool("read", path="string")]}, (0.7, 0.8, 0)),
        ({"temperature": 0}, (0, 1, 0)),
    ],
)
def test_unset_sampling_takes_the_published_values(server, mode, values):
    def stories(**fields):
        body = {"messages": user("Tell me a story."), "seed": 3, "n": 4, "max_tokens": 70} | mode | fields
        return [choice["message"]["content"] for choice in server.post(CHAT, body)["choices"]]

    temperature, top_p, penalty = values
    published = {"temperature": temperature, "top_p": top_p, "top_k": 20, "presence_penalty": penalty}
    assert stories() == stories(**published) != stories(**published | {"presence_penalty": 1.5 - penalty})
    server.wait_for_log(
        "Sampling of chats, thinking: temperature 1, top_p 0.95, top_k 20, presence_penalty 1.5"
    )
