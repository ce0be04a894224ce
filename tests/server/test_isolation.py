"""What one client sends, no other can see or time."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.apis import to_messages, to_responses
from support.pictures import DESCRIBE, draw, image_part, say
from support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, raw_post, read_until, user

PLAIN = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def team():
    with Server("tiny", "--max-model-len", 1024, "--api-key", "ann", "--api-key", "bob") as running:
        running.headers = {"x-api-key": "ann"}
        yield running


def cached_tokens(server, key, path, body):
    response, data = server.request("POST", path, body, {"Authorization": f"Bearer {key}"})
    assert response.status == 200, data
    usage = json.loads(data)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("count", [1, 2, 3, 8, 32])
def test_no_reply_holds_anothers_codeword(server, count):
    def repeat(word):
        return server.post(CHAT, PLAIN | {"messages": user(f"Repeat: {word}")})["choices"][0]["message"][
            "content"
        ]

    words = [f"code {1000 + 37 * count + 101 * i}" for i in range(count)]
    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(repeat, words)) == words


@pytest.mark.parametrize("prompt", [[5], [7, 300, 41, 9, 1200]], ids=["one token", "five"])
def test_a_request_is_the_same_after_another_has_finished_been_cancelled_or_been_preempted(prompt):
    flags = (
        "--max-model-len",
        256,
        "--max-num-seqs",
        2,
        "--kv-cache-memory-bytes",
        "768K",
        "--no-speculation",
    )
    other = {"prompt": list(range(100, 140)), "max_tokens": 200, "ignore_eos": True}
    with Server("tiny", *flags) as server:

        def ask():
            server.wait_until_idle()
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 5, "ignore_eos": True}
            return server.post(COMPLETIONS, body)["choices"]

        first = ask()
        server.post(COMPLETIONS, other)
        assert ask() == first
        with server.connect() as leaving:
            leaving.sendall(raw_post(COMPLETIONS, other | {"stream": True, "n": 128}))
            read_until(leaving, b"data: ")
        assert ask() == first
        server.post(COMPLETIONS, other | {"n": 2})
        assert server.metrics()["vllm:num_preemptions_total"] > 0
        assert ask() == first


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COMPLETIONS])
def test_each_key_and_each_salt_has_its_own_prefixes(team, path):
    text = f"{path} has a secret. " * 20
    chat = {"messages": user(text), "max_tokens": 1}
    body = {CHAT: chat, RESPONSES: to_responses(chat), MESSAGES: to_messages(chat)}.get(
        path, {"prompt": text}
    )
    for key, fields in [("ann", {}), ("bob", {}), ("ann", {"cache_salt": "1"}), ("bob", {"cache_salt": "1"})]:
        assert cached_tokens(team, key, path, body | fields) == 0
        assert cached_tokens(team, key, path, body | fields) > 100
    assert cached_tokens(team, "ann", path, body) > 100


def test_prompts_that_come_together_share_nothing_between_keys(team):
    body = {"prompt": list(range(900)), "max_tokens": 1}
    with ThreadPoolExecutor(6) as pool:
        counts = list(pool.map(lambda key: cached_tokens(team, key, COMPLETIONS, body), ["ann", "bob"] * 3))
    assert sorted(counts[::2]) == sorted(counts[1::2]) == [0, 899, 899]


def test_each_key_has_its_own_pictures(team):
    for index, (key, num_encoded) in enumerate([("ann", 1), ("ann", 0), ("bob", 1), ("bob", 0)]):
        start = len(team.log)
        cached_tokens(team, key, CHAT, PLAIN | {"messages": [say(f"{index}.", image_part(draw()), DESCRIBE)]})
        assert int(team.wait_for_log(r"(\d) of 1 pictures encoded", start)[1]) == num_encoded


def test_a_request_cannot_bring_a_template_or_have_its_text_evaluated(server):
    text = "{{ 6 * 7 }} {% raw %} {# a #}"
    assert text in server.prompt(user(text))
    assert (
        "chat_template"
        in server.post(CHAT, {"messages": user("a"), "chat_template": "a"}, 400)["error"]["param"]
    )
    for name in ("messages", "tools"):
        body = {"messages": user("a"), "chat_template_kwargs": {name: []}}
        assert f"cannot set {name}" in server.post(CHAT, body, 400)["error"]["message"]


def test_no_part_of_a_request_reaches_the_log_or_the_metrics():
    word = "zebra"
    tool = {"type": "function", "function": {"name": word, "description": word}}
    schema = {
        "type": "json_schema",
        "json_schema": {"schema": {word: 1, "pattern": f"{word}("}, "strict": True},
    }
    chats = [
        {
            "messages": user(f"Repeat: {word}"),
            "tools": [tool],
            "stop": [word],
            "cache_salt": word,
            "user": word,
        },
        {"messages": user(word), "response_format": schema},
        {"messages": user(word), "tools": [tool], "tool_choice": {"function": {"name": word + "s"}}},
        {"messages": [say(image_part(f"data:{word},{word}"))]},
        {"messages": [say(image_part(f"/{word}")), say(word, role="assistant"), *user(word)]},
        {"messages": user(word * 500)},
    ]
    with Server("tiny", "--max-model-len", 512) as server:
        for chat in chats:
            for path, convert in ((CHAT, dict), (RESPONSES, to_responses), (MESSAGES, to_messages)):
                server.request("POST", f"{path}?{word}", convert(chat | {"max_tokens": 30, "model": word}))
        server.request("GET", f"/v1/models/{word}", None, {"Host": word, "Origin": word})
        with contextlib.closing(server.connect()) as connection:
            connection.sendall(f"{word} {word}\r\n\r\n".encode())
            read_until(connection, b"400")
        assert word.encode() not in server.request("GET", "/metrics")[1]
    assert word not in server.log
    assert server.log.count(" info /v1/") == 3 * len(chats)
