"""The tiny model's reference replies, through the real clients."""

import pytest
from support.program import tiny_cases

# transformers in BF16 differs from the FP32 reference by 0.05 on average and 0.28 at most. We allow twice.
MOST_ERROR = 0.56
MEAN_ERROR = 0.1

# Where a router's last chosen expert and the next lie within 0.02, rounding may pick either. For the steps at
# which that moves the second log-probability by over 0.28, these are transformers' FP32 values with the other
# expert chosen, by (case, step).
WITH_OTHER_EXPERT = {
    (13, 32): -13.729,
    (26, 69): -14.727,
    (35, 27): -14.018,
    (39, 31): -15.386,
    (41, 21): -12.641,
    (42, 13): -11.930,
    (43, 6): -18.531,
    (44, 6): -17.519,
    (46, 4): -17.298,
    (47, 35): -13.033,
    (61, 10): -11.815,
    (62, 6): -13.345,
    (63, 1): -16.165,
    (72, 5): -20.131,
    (76, 6): -16.534,
    (78, 6): -15.547,
    (78, 11): -14.934,
}


CASES = [
    pytest.param(case | {"index": i}, id=f"{i}-{case['kind']}")
    for i, case in enumerate(tiny_cases())
    if "tools" not in case["request"]
]


def arguments(case):
    request = dict(case["request"])
    extra = {"chat_template_kwargs": request.pop("chat_template_kwargs"), "return_token_ids": True}
    return request | {"model": "tiny", "logprobs": True, "top_logprobs": 2, "extra_body": extra}


def check_logprobs(entries, case):
    assert len(entries) == len(case["output_ids"])
    for entry in entries:
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    errors = []
    for step, (entry, expected) in enumerate(zip(entries, case["second_logprobs"], strict=True)):
        references = expected, WITH_OTHER_EXPERT.get((case["index"], step), expected)
        errors.append(min(abs(entry.top_logprobs[1].logprob - reference) for reference in references))
    assert max(errors) <= MOST_ERROR
    assert sum(errors) / len(errors) <= MEAN_ERROR


def check_usage(usage, case):
    lengths = len(case["prompt_ids"]), len(case["output_ids"])
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*lengths, sum(lengths))


def test_no_case_is_left_out():
    assert len(CASES) == 87 - 21  # those have tools


@pytest.mark.parametrize("case", CASES)
def test_whole(client, case):
    reply = client.chat.completions.create(**arguments(case))
    (choice,) = reply.choices
    assert reply.prompt_token_ids == case["prompt_ids"]
    assert choice.token_ids == case["output_ids"]
    assert choice.message.content == case["reply"]["content"]
    assert (
        choice.message.reasoning == choice.message.reasoning_content == (case["reply"]["reasoning"] or None)
    )
    assert choice.finish_reason == "stop"
    check_logprobs(choice.logprobs.content, case)
    check_usage(reply.usage, case)


@pytest.mark.parametrize("case", CASES)
def test_streamed(client, case):
    stream = client.chat.completions.create(
        **arguments(case), stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    choices = [chunk.choices[0] for chunk in chunks]
    assert chunks[0].prompt_token_ids == case["prompt_ids"]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert [token for choice in choices for token in choice.token_ids] == case["output_ids"]
    assert "".join(choice.delta.content or "" for choice in choices) == case["reply"]["content"]
    for name in ("reasoning", "reasoning_content"):
        assert "".join(getattr(choice.delta, name, "") for choice in choices) == case["reply"]["reasoning"]
    check_logprobs(
        [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content], case
    )
    assert last.choices == []
    check_usage(last.usage, case)


def test_tool_and_picture_cases_through_every_api(api, server):
    cases = [case for case in tiny_cases() if "tools" in case["request"] or case["kind"] == "picture"]
    assert len(cases) == 29
    for case in cases:
        assert server.post("/tokenize", case["request"])["tokens"] == case["prompt_ids"]
        reply = api.ask(**case["request"])
        assert {"reasoning": reply.reasoning, "content": reply.content, "calls": reply.calls} == case["reply"]
        assert reply.ending == ("tool_calls" if reply.calls else "stop")
        assert (reply.prompt_tokens, reply.output_tokens) == (
            len(case["prompt_ids"]),
            len(case["output_ids"]),
        )
