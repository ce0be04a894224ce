"""`qwick bench` on the tiny model, and on a stand-in for another project's server."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import program


def bench(*arguments):
    return program.run("bench", *arguments)


def rows_of(result):
    assert result.returncode == 0, result.stderr
    return {row["label"]: row for row in json.loads(result.stdout)["rows"]}


class Peer(BaseHTTPRequestHandler):
    """Streams two tokens a chunk, with CRLF line ends, and says nothing of its window."""

    def reply(self, status, body=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer secret":
            return self.reply(401, '{"error": {"message": "no key"}}')
        self.reply(200, '{"data": [{"id": "peer"}]}' if self.path == "/v1/models" else "<html>")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if len(request["prompt"]) > self.server.window:
            return self.reply(400, '{"error": {"message": "too long for me"}}')
        self.reply(200, ": a comment\r\n\r\n")
        total = min(request["max_tokens"], self.server.most_tokens)
        for count in [*range(2, total, 2), total]:
            chunk = {"choices": [{"text": "ab"}], "usage": {"completion_tokens": count}}
            self.wfile.write(f"data: {json.dumps(chunk)}\r\n\r\n".encode())
            time.sleep(0.001)
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.requests, server.most_tokens, server.window = [], 1000, 4096
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_gets_limits_and_skips_what_does_not_fit():
    flags = ["--max-model-len", "1000", "--max-num-seqs", "4", "--runs", "2", "--json"]
    rows = rows_of(bench("tiny", "--rows", "cpu,first-token-2048", *flags))
    assert rows["Start-up"]["value"] > 0
    prefill = rows["Prefill, 512 prompt"]
    assert len(prefill["runs"]) == 2
    assert prefill["share"] == pytest.approx(prefill["value"] / prefill["limit"])
    assert prefill["experts"] == pytest.approx(4)
    assert "window is 1000" in rows["First token, 2,048 prompt"]["skipped"]
    assert "every request" in rows["Decode, 8 requests together"]["skipped"]
    assert rows["MTP round, 1 request"]["value"] > 0


def test_a_url_gets_fresh_prompts_of_token_ids(peer):
    flags = ["--api-key", "secret", "--runs", "3", "--json"]
    rows = rows_of(bench(peer.url + "/v1/", "--rows", "sampled-128,decode-8192", *flags))
    assert rows["Decode, 8,192 context"]["skipped"] == "too long for me"
    sampled = rows["Decode, 128 context, sampled"]
    assert sampled["value"] == pytest.approx(sorted(sampled["runs"])[1])
    assert "limit" not in sampled
    requests = peer.requests[-3:]
    assert len({tuple(request["prompt"]) for request in requests}) == 3
    wanted = {"model": "peer", "max_tokens": 256, "ignore_eos": True, "temperature": 0.7, "top_k": 20}
    for request in requests:
        assert len(request["prompt"]) == 128
        assert wanted.items() <= request.items()


def test_a_cached_turn_goes_on_from_an_untimed_prompt(peer):
    peer.window = 200_000
    rows = rows_of(
        bench(peer.url, "--api-key", "secret", "--rows", "cached-turn,mtp-1", "--runs", "2", "--json")
    )
    assert len(rows["First token, 200 on 100,000"]["runs"]) == 2
    assert "drafts" in rows["MTP round, 1 request"]["skipped"]
    cached, first, second = (request["prompt"] for request in peer.requests[-3:])
    assert len(cached) == 100_000
    assert first[:-200] == second[:-200] == cached
    assert first != second


def test_the_table_has_a_line_for_each_row(peer):
    result = bench(peer.url, "--api-key", "secret", "--rows", "first-token-128,first-token-8192")
    lines = result.stdout.splitlines()
    assert lines[0] == f"peer on {peer.url}"
    assert lines[-2].startswith("First token, 128 prompt") and lines[-2].split()[-2:] == ["ms", "5"]
    assert lines[-1].endswith("skipped: too long for me")


def test_each_failure_names_its_cause(peer):
    peer.most_tokens = 10
    key = ["--api-key", "secret"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for arguments, cause in [
            ([peer.url], "401: no key"),
            ([peer.url + "/other", *key], "list of models"),
            ([peer.url, *key], "streamed 10 tokens where 256"),
            ([peer.url, "--rows", "nonsense"], "nonsense"),
            ([f"http://127.0.0.1:{unused.getsockname()[1]}"], "connect"),
        ]:
            result = bench(*arguments)
            assert result.returncode in (1, 2)
            assert cause in result.stderr
