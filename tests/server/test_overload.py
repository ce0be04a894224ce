"""More work than the server can do: it waits, is refused, or is given up when its client goes."""

import contextlib
import json
import random
import resource
import select
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.pictures import DESCRIBE, RED_CIRCLE, draw, image_part, save, say
from support.server import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Server,
    parse_chunks,
    raw_post,
    read_to_end,
    read_until,
    user,
    wait_until,
)

ENDLESS = {"prompt": [5], "max_tokens": 32000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": [5], "max_tokens": 2, "ignore_eos": True}
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"


def send(stack, server, path, body):
    connection = stack.enter_context(server.connect())
    connection.sendall(raw_post(path, body, "1.0"))
    return connection


def block(stack, server):
    """Takes the only slot until the connection is closed."""
    blocker = send(stack, server, COMPLETIONS, ENDLESS)
    read_until(blocker, b"data: ")
    return blocker


def tokens_of_each_chunk(stream):
    """Without the chunks that only keep a waiting stream alive."""
    chunks = parse_chunks(read_to_end(stream).decode().partition("\r\n\r\n")[2])
    return [len(tokens) for chunk in chunks if (tokens := chunk["choices"][0].get("token_ids"))]


def test_2000_streams_are_held_and_all_are_served():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Server("tiny", "--max-num-seqs", 32) as server, contextlib.ExitStack() as stack:
        blocker = send(stack, server, COMPLETIONS, ENDLESS | {"n": 32})
        server.wait_for_metrics({RUNNING: 32})
        body = SHORT | {"stream": True, "return_token_ids": True}
        streams = [send(stack, server, COMPLETIONS, body) for _ in range(2000)]
        assert all(stream.recv(12) == b"HTTP/1.1 200" for stream in streams)
        server.wait_for_metrics({WAITING: 2000, "qwick:queued_tokens": 2000})
        blocker.close()
        assert [tokens_of_each_chunk(stream) for stream in streams] == [[1, 1]] * 2000
        server.wait_until_idle()


def test_at_ten_times_capacity_the_excess_gets_503_while_the_rest_wait_and_then_finish():
    with (
        Server("tiny", "--max-num-seqs", 1, "--max-num-queued-reqs", 21) as server,
        contextlib.ExitStack() as stack,
    ):
        blocker = block(stack, server)
        clients = [
            send(stack, server, CHAT, {"messages": user(f"What is {i % 50} + 30?"), "temperature": 0})
            for i in range(200)
        ]
        server.wait_for_metrics(
            {WAITING: 20, 'vllm:admission_rejections_total{reason="max_num_queued_reqs"}': 180}
        )
        refused = select.select(clients, [], [], 0)[0]
        assert len(refused) == 180
        for client in refused:
            answer = read_to_end(client)
            assert answer.startswith(b"HTTP/1.1 503") and b"\r\nRetry-After: 2\r\n" in answer
            assert b"--max-num-queued-reqs" in answer
        assert server.request("GET", "/ready")[0].status == 200
        assert server.post(MESSAGES, {"messages": user("a")}, 503)["error"]["type"] == "overloaded_error"
        blocker.close()
        for i, client in enumerate(clients):
            assert client in refused or f"The answer is {i % 50 + 30}.".encode() in read_to_end(client)
        server.post(COMPLETIONS, SHORT)


def test_the_queue_is_bounded_with_no_flag():
    with Server("tiny", "--max-num-seqs", 1) as server, contextlib.ExitStack() as stack:
        block(stack, server)
        send(stack, server, COMPLETIONS, SHORT | {"prompt": [[5]] * 4095})
        server.wait_for_metrics({WAITING: 4095})
        assert "the 4096 requests" in server.post(COMPLETIONS, SHORT, 503)["error"]["message"]


def test_choices_count_as_requests_and_every_ending_frees_its_place():
    with Server("tiny", "--max-num-seqs", 1, "--max-num-queued-reqs", 2) as server:
        with contextlib.ExitStack() as stack:
            send(stack, server, COMPLETIONS, ENDLESS | {"n": 2})
            server.wait_for_metrics({RUNNING: 1, WAITING: 1})
            server.post(COMPLETIONS, SHORT, 503)
        server.wait_for_log("cancelled by the client")
        for _ in range(30):
            server.post(COMPLETIONS, SHORT | {"n": 3})
            server.post(COMPLETIONS, {}, 400)
            server.post("/tokenize", {"prompt": "a"})


def test_the_queue_is_bounded_in_tokens_and_refuses_before_a_picture_is_decoded():
    whole = save(draw())
    damaged = {"messages": [say(image_part(whole[: len(whole) // 2] + bytes(999)), DESCRIBE)]}
    with Server("tiny", "--max-num-seqs", 1, "--max-num-queued-tokens", "1K") as server:
        with contextlib.ExitStack() as stack:
            block(stack, server)
            for total in (1000, 2000):
                send(stack, server, COMPLETIONS, SHORT | {"prompt": [5] * 1000})
                server.wait_for_metrics({"qwick:queued_tokens": total})
            assert (
                "1024 prompt tokens that --max-num-queued-tokens"
                in server.post(CHAT, damaged, 503)["error"]["message"]
            )
        metrics = server.wait_until_idle()
        assert metrics['vllm:admission_rejections_total{reason="max_num_queued_tokens"}'] == 1
        server.post(CHAT, damaged, 400)
        assert server.post(COMPLETIONS, SHORT | {"prompt": [5] * 1500})["usage"]["prompt_tokens"] == 1500


@pytest.mark.parametrize("streams", [False, True])
def test_a_hang_up_stops_a_prefill_and_a_retry_goes_on_from_it(streams):
    prompt = random.Random(1).choices(range(1000), k=30000)
    with Server("tiny", "--max-num-batched-tokens", 16, "--max-num-seqs", 2) as server:
        with contextlib.ExitStack() as stack:
            send(stack, server, COMPLETIONS, SHORT | {"prompt": prompt, "stream": streams})
            server.wait_for_metrics({RUNNING: 1})
            # Each of its tokens takes a step, and each step a chunk of the long prompt.
            server.post(COMPLETIONS, SHORT | {"max_tokens": 40})
        server.wait_for_log("cancelled by the client: prompt 30000 tokens, output 0 tokens")
        server.wait_until_idle()
        with contextlib.ExitStack() as stack:
            send(stack, server, COMPLETIONS, SHORT | {"prompt": prompt})
            server.wait_for_metrics({RUNNING: 1})
        assert (
            int(server.wait_for_log(r"cancelled by the client: prompt 30000 tokens, (\d+) cached")[1]) >= 40
        )


@pytest.mark.parametrize("streams", [False, True])
def test_a_hang_up_abandons_pictures(server, streams):
    start = len(server.log)
    pictures = [image_part(draw(size=(512, 512), centre=(0.3 + i / 500, 0.3))) for i in range(100)]
    with contextlib.ExitStack() as stack:
        send(stack, server, CHAT, {"messages": [say(*pictures)], "stream": streams})
        server.wait_for_metrics({RUNNING: 1})
    assert (
        int(server.wait_for_log(r"cancelled by the client.* (\d+) of 100 pictures encoded", start)[1]) < 100
    )
    server.wait_until_idle()


def test_whole_windows_and_the_largest_pictures_at_once_wait_their_turn():
    flags = ("--max-model-len", 512, "--max-num-seqs", 8, "--kv-cache-memory-bytes", "2M")
    with Server("tiny", *flags) as server, ThreadPoolExecutor(12) as pool:

        def fill_the_window(index):
            picture = image_part(draw(size=(1500, 1200), centre=(0.27, 0.27 + index / 900)))
            body = {"messages": [say(picture, DESCRIBE)], "temperature": 0, "ignore_eos": True}
            return server.post(CHAT, body | {"chat_template_kwargs": {"enable_thinking": False}})

        for reply in pool.map(fill_the_window, range(12)):
            assert reply["usage"]["total_tokens"] == 512
            assert reply["choices"][0]["message"]["content"].startswith(RED_CIRCLE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": user("") * (2**18 + 1)}, "262145 messages; the limit is 262144"),
        ({"tools": [{"function": {"name": f"f{i}"}} for i in range(4097)]}, "4097 tools; the limit is 4096"),
    ],
    ids=["messages", "tools"],
)
def test_too_many(server, fields, cause):
    assert cause in server.post(CHAT, {"messages": user("a")} | fields, 400)["error"]["message"]


def test_a_namespace_cannot_be_so_long_that_its_copies_fill_the_memory(server):
    def ask(name, status):
        group = {"type": "namespace", "name": name, "tools": [{"type": "function", "name": "f"}]}
        return server.post(RESPONSES, {"input": "a", "max_output_tokens": 1, "tools": [group]}, status)

    ask("n" * 256, 200)
    assert "'tools[0].name' has 257 bytes; the limit is 256" in ask("n" * 257, 400)["error"]["message"]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_skipped_tools_cannot_flood_the_log(server, path):
    start = len(server.log)
    body = {"messages": user("a"), "input": "a", "max_tokens": 1, "max_output_tokens": 1}
    server.post(path, body | {"tools": [{"type": "web_search"}] * 100})
    server.wait_for_log(rf"(?s)tools\[0\] and 99 more.*{path} done", start)
    assert server.log[start:].count("not offered") == 1


def test_a_body_is_counted_as_it_comes_and_no_longer_than_it_is_held(server):
    with server.connect() as slow:
        slow.sendall(raw_post(COMPLETIONS, {"pad": "a" * 900_000})[:-400_000])
        wait_until(lambda: server.metrics()["qwick:held_bytes"] == len(json.dumps({"pad": ""})) + 500_000)
    server.wait_until_idle()
