"""Times a short turn on a long cached conversation, and fills the server's whole window.

    python bench/long_context.py http://127.0.0.1:8000

The turns are Chat Completions requests, so their time holds templating and tokenising. Each adds a reply
and a question to the conversation before it.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from typing import Any

from agent_conversation import Message, write_text


def call(url: str, body: dict[str, Any] | None = None) -> tuple[Any, float]:
    """The answer, and the seconds that it took."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        return json.load(response), time.perf_counter() - start


def time_turns(url: str, num_words: int) -> None:
    generator = random.Random(1)

    def exchange(length: int) -> list[Message]:
        return [
            {"role": role, "content": write_text(generator, length // 2)} for role in ("assistant", "user")
        ]

    messages: list[Message] = [{"role": "user", "content": "Hello."}]
    for _ in range(num_words // 1000):
        messages += exchange(1000)
    seconds = []
    for _ in range(6):
        messages += exchange(186)
        reply, elapsed = call(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        print(f"{reply['usage']['prompt_tokens'] - cached} tokens on {cached} cached: {elapsed * 1e3:.1f} ms")
        seconds.append(elapsed)
    print(f"median of the later turns: {statistics.median(seconds[1:]) * 1e3:.1f} ms")


def fill_window(url: str) -> None:
    window = call(f"{url}/v1/models")[0]["data"][0]["max_model_len"]
    prompt = random.Random(2).choices(range(1000), k=window - 64)
    reply, elapsed = call(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 64, "ignore_eos": True})
    print(f"{reply['usage']['total_tokens']} tokens in a window of {window}: {elapsed:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--words", type=int, default=100_000, help="the conversation's length")
    arguments = parser.parse_args()
    time_turns(arguments.url, arguments.words)
    fill_window(arguments.url)


if __name__ == "__main__":
    main()
