"""A running `qwick serve`, and ways to talk to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from support import program

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TIMEOUT = 600 if program.SANITIZER_OPTIONS else 120


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def wait_until(find: Callable[[], Any]) -> Any:
    """The first result that is true."""
    deadline = time.monotonic() + TIMEOUT
    while not (found := find()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return found


class Server:
    """Serves on a free loopback port. Use it in a `with` block, which also checks that it stops cleanly."""

    def __init__(self, *arguments: object, launcher: Any = (), **variables: object) -> None:
        self.process = subprocess.Popen(
            [*launcher, *program.command("serve", "--port", 0, *arguments)],
            env=program.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        self.headers: dict[str, str] = {}  # for requests that name none, such as a key
        self.log = ""
        self._has_ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self.url = self.wait_for_log(r"(?s)Serving \S+ at (\S+)/v1.*curl .*\n")[1]
        except BaseException:
            self.process.kill()
            raise
        self.port = urlsplit(self.url).port or 80

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.process.terminate()
        status = self.wait()
        assert error_type is not None or status == 0, f"exit status {status}:\n{self.log[-2000:]}"

    def wait(self) -> int:
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join()

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                with self._changed:
                    self.log += line
                    self._changed.notify_all()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def wait_for_log(self, pattern: str, start: int = 0) -> "re.Match[str]":
        """The first match from offset `start` of the log on."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or re.search(pattern, self.log[start:]), TIMEOUT)
            found = re.search(pattern, self.log[start:])
        assert found, f"the log never matched {pattern!r}:\n{self.log[start:][-2000:]}"
        return found

    def take_log(self) -> str:
        with self._changed:
            taken, self.log = self.log, ""
        return taken

    def client(self, api_key: str = "unused") -> Any:
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=TIMEOUT,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic_client(self, api_key: str = "unused") -> Any:
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url,
            api_key=api_key,
            max_retries=0,
            timeout=TIMEOUT,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def memory(self, kind: str = "VmRSS") -> int:
        """In bytes."""
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith(kind))

    def num_descriptors(self) -> int:
        """But for the connections that `request` has just closed, which the server may not have seen yet."""
        counts = []
        for _ in range(3):
            counts.append(len(os.listdir(f"/proc/{self.process.pid}/fd")))
            time.sleep(0.05)
        return min(counts)

    def metrics(self) -> dict[str, float]:
        """By name, and by the labels that follow the model's, as in 'vllm:x{reason="y"}'."""
        response, data = self.request("GET", "/metrics")
        assert response.status == 200, data
        samples = re.findall(
            r'(?m)^([\w:]+)\{engine="0",model_name="(?:[^"\\]|\\.)*",?(.*)\} (\S+)$', data.decode()
        )
        return {name + (f"{{{labels}}}" if labels else ""): float(value) for name, labels, value in samples}

    def wait_for_metrics(self, values: dict[str, float]) -> dict[str, float]:
        """Returns all metrics, once those have these values."""
        return wait_until(lambda: (found := self.metrics()).items() >= values.items() and found)

    def wait_until_idle(self) -> dict[str, float]:
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        return self.wait_for_metrics(dict.fromkeys((*gauges, "qwick:queued_tokens", "qwick:held_bytes"), 0))

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def request(self, method: str, path: str, body: Any = None, headers: Any = None) -> tuple[Any, bytes]:
        """The response and its body. A `body` that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        try:
            connection.request(method, path, data, headers or self.headers)
            response = connection.getresponse()
            return response, response.read()
        finally:
            connection.close()

    def post(self, path: str, body: Any, status: int = 200) -> Any:
        response, data = self.request("POST", path, body)
        assert response.status == status, data
        return json.loads(data.decode())

    def prompt(self, messages: Any, **fields: Any) -> str:
        """The text that the model would be given."""
        tokens = self.post("/tokenize", {"messages": messages} | fields)["tokens"]
        return str(self.post("/detokenize", {"tokens": tokens})["prompt"])

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        """A stream's chunks, after checking how they are framed."""
        response, data = self.request("POST", path, body | {"stream": True})
        assert response.status == 200, data
        assert response.getheader("Content-Type").startswith("text/event-stream")
        return parse_chunks(data.decode())

    def events(self, path: str, body: dict[str, Any]) -> list[Any]:
        """The data of a stream of named events, after checking how they are framed."""
        response, data = self.request("POST", path, body | {"stream": True})
        assert response.status == 200, data
        *events, rest = data.decode().split("\n\n")
        assert rest == ""
        parsed = []
        for name, line in map(str.splitlines, events):
            parsed.append(json.loads(line.removeprefix("data: ")))
            assert name == f"event: {parsed[-1]['type']}"
        return parsed


def parse_chunks(stream: str) -> list[Any]:
    """Those of a whole stream that ends in [DONE]."""
    *events, done, rest = stream.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def raw_post(path: str, body: Any, version: str = "1.1") -> bytes:
    """A whole HTTP request, to write to a socket."""
    data = json.dumps(body).encode()
    return (
        f"POST {path} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        + data
    )


def read_until(connection: socket.socket, mark: bytes) -> bytes:
    data = b""
    while mark not in data:
        piece = connection.recv(4096)
        assert piece, data
        data += piece
    return data


def read_event(lines: Iterable[bytes]) -> Any:
    """The data of a stream's next event."""
    return json.loads(next(line for line in lines if line.startswith(b"data: "))[6:])


def read_to_end(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as reader:
        return reader.read()
