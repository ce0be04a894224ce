"""Each sampling field reaches the sampler with its meaning, as judged from the reported log-probabilities."""

import math
from collections import Counter

import pytest
from support.server import CHAT, COMPLETIONS, user

UNFILTERED = {"temperature": 1, "top_k": -1, "top_p": 1}
DRAWS = 128


@pytest.fixture(scope="module")
def open_choice(server):
    """A story up to its least certain token, and the log-probabilities of the likeliest ones there."""
    body = {"messages": user("Tell me a story."), "chat_template_kwargs": {"enable_thinking": False}}
    prompt = server.post("/tokenize", body)["tokens"]
    story = complete(server, prompt, temperature=0, max_tokens=30, logprobs=20)
    place = min(range(len(story["token_ids"])), key=story["logprobs"]["token_logprobs"].__getitem__)
    prompt += story["token_ids"][:place]
    return prompt, top_logprobs(complete(server, prompt, temperature=0, max_tokens=1, logprobs=20))[0]


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.post(COMPLETIONS, body | fields)["choices"][0]


def top_logprobs(choice):
    steps = choice["logprobs"]["top_logprobs"]
    return [{int(name.removeprefix("token_id:")): value for name, value in top.items()} for top in steps]


def draw(server, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1, "n": DRAWS, "seed": 1, "return_token_ids": True}
    return Counter(choice["token_ids"][0] for choice in server.post(COMPLETIONS, body | fields)["choices"])


def test_filters_keep_just_the_likeliest(server, open_choice):
    prompt, top = open_choice
    chances = [math.exp(logprob) for logprob in top.values()]
    assert len(draw(server, prompt, **UNFILTERED)) > 3
    assert set(draw(server, prompt, **UNFILTERED | {"top_k": 3})) == set(list(top)[:3])
    assert set(draw(server, prompt, **UNFILTERED | {"top_p": chances[0] + chances[1] / 2})) == set(
        list(top)[:2]
    )
    assert len(draw(server, prompt, **UNFILTERED | {"top_p": 0})) == 1
    # Halfway across the widest gap, so that rounding cannot move a token over it.
    kept = max(range(1, 20), key=lambda count: chances[count - 1] / chances[count])
    min_p = math.sqrt(chances[kept - 1] * chances[kept]) / chances[0]
    hot = UNFILTERED | {"temperature": 20}
    assert set(draw(server, prompt, **hot, min_p=min_p ** (1 / 20))) == set(list(top)[:kept])


def test_temperature_and_the_checkpoint_defaults(server, open_choice):
    prompt, top = open_choice
    assert len(draw(server, prompt, temperature=0)) == 1
    assert len(draw(server, prompt, **UNFILTERED | {"temperature": 100})) > 100
    assert len(draw(server, prompt, temperature=100)) <= 21  # the checkpoint's top_k of 20, and a tie
    server.wait_for_log("temperature 0.6, top_k 20, top_p 0.95")


def test_logit_bias(server, open_choice):
    prompt, top = open_choice
    assert draw(server, prompt, logit_bias={"7": 100}) == {7: DRAWS}
    assert not set(draw(server, prompt, logit_bias=dict.fromkeys(list(top)[:2], -100))) & set(list(top)[:2])


def test_a_seed_repeats_a_reply_and_choices_differ(client):
    def stories(**fields):
        reply = client.chat.completions.create(
            model="tiny", messages=user("Tell me a story."), temperature=1, **fields
        )
        return [choice.message.content for choice in reply.choices]

    assert stories(seed=1) == stories(seed=1) != stories(seed=2**64 - 2)
    assert len(set(stories(seed=-5, n=4))) > 1
    assert len({stories()[0] for _ in range(4)}) > 1


@pytest.mark.parametrize(
    ("field", "value"), [("presence_penalty", -2), ("frequency_penalty", 2), ("frequency_penalty", -2)]
)
def test_additive_penalties_move_each_choice(server, open_choice, field, value):
    prompt, _ = open_choice
    fields = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "logprobs": 20}
    choice = complete(server, prompt, **fields, **{field: value})
    assert choice["token_ids"] != complete(server, prompt, **fields)["token_ids"]
    counts = Counter()
    for token, top in zip(choice["token_ids"], top_logprobs(choice), strict=True):
        weights = {other: counts[other] if field == "frequency_penalty" else other in counts for other in top}
        scores = {other: logprob - value * weights[other] for other, logprob in top.items()}
        assert scores[token] >= max(scores.values()) - 1e-3
        counts[token] += 1


def test_the_repetition_penalty_covers_the_prompt(server):
    body = {"messages": user("Repeat: 4821"), "temperature": 0, "max_tokens": 3, "return_token_ids": True}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    plain = server.post(CHAT, body)
    penalised = server.post(CHAT, body | {"repetition_penalty": 100})
    assert set(plain["choices"][0]["token_ids"]) <= set(plain["prompt_token_ids"])
    assert not set(penalised["choices"][0]["token_ids"]) & set(plain["prompt_token_ids"])
