"""How much of a coding agent's conversation does a server compute?

    python bench/agent_conversation.py http://127.0.0.1:8000

Sends 100 Chat Completions requests from a fixed script: an agent that answers questions through loops of tool
calls, and four sub-agents that it starts along the way. The history is the script's, whatever the model
replies, so every server gets the same prompts. Start the server afresh for each run.
"""

import argparse
import json
import os
import random
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

# The tool calls that each of the agent's questions takes; a last request then gets the answer.
STEPS_OF_QUESTIONS = (3, 9, 1, 14, 5, 0, 11, 2, 7, 6)
QUESTIONS_WITH_SUB_AGENTS = (3, 6)  # two run in each
STEPS_OF_SUB_AGENT = 7
WORDS = "if for return self value name file path line read write error list size data test class import None"


def write_text(generator: random.Random, num_words: int) -> str:
    return " ".join(generator.choices(WORDS.split(), k=num_words))


def write_tools() -> list[Message]:
    generator = random.Random(0)
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return [
        {
            "type": "function",
            "function": {"name": name, "description": write_text(generator, 60), "parameters": parameters},
        }
        for name in ("read", "write_file", "shell", "search", "start_agent")
    ]


def answer_question(
    history: list[Message], num_steps: int, generator: random.Random
) -> Iterator[list[Message]]:
    """Extends `history`, and yields it whenever the model is to reply."""
    paths = [f"{generator.randrange(10**6)}.py" for _ in range(num_steps)]
    question = f"Call read with path=`{paths[0]}`." if paths else "Tell me a story."
    history.append({"role": "user", "content": question})
    for path in paths:
        yield history
        function = {"name": "read", "arguments": json.dumps({"path": path})}
        calls = [{"id": path, "type": "function", "function": function}]
        history.append(
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "I need to call read.",
                "tool_calls": calls,
            }
        )
        result = write_text(generator, 3) + "\n" + write_text(generator, generator.choice([5, 30, 80, 300]))
        history.append({"role": "tool", "tool_call_id": path, "content": result})
    yield history
    answer = "The result is: " + history[-1]["content"].splitlines()[0]
    history.append({"role": "assistant", "content": answer, "reasoning_content": "I have the result."})


def write_script() -> Iterator[list[Message]]:
    """The messages of each request, in order."""
    generator = random.Random(1)
    history = [{"role": "system", "content": write_text(generator, 800)}]
    sub_agent_system = {"role": "system", "content": write_text(generator, 300)}
    for number, num_steps in enumerate(STEPS_OF_QUESTIONS):
        for step, messages in enumerate(answer_question(history, num_steps, generator)):
            yield messages
            if number in QUESTIONS_WITH_SUB_AGENTS and step == 2:
                pair = [answer_question([sub_agent_system], STEPS_OF_SUB_AGENT, generator) for _ in range(2)]
                for turns in zip(*pair, strict=True):
                    yield from turns


@dataclass
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0
    # Those beyond the longest start that a prompt shares with an earlier prompt and its reply: the least that
    # any server could compute. Known only if the server honours `return_token_ids`.
    new_tokens: int = 0


def run(url: str, model: str = "any", api_key: str = "unused") -> Totals:
    totals = Totals()
    held: list[list[int]] = [[]]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
    address = url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    fields = {
        "model": model,
        "tools": write_tools(),
        "temperature": 0,
        "max_tokens": 48,
        "return_token_ids": True,
    }
    for messages in write_script():
        body = json.dumps(fields | {"messages": messages}).encode()
        with opener.open(urllib.request.Request(address, body, headers)) as response:
            reply = json.load(response)
        usage = reply["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        totals.requests += 1
        totals.prompt_tokens += usage["prompt_tokens"]
        totals.computed_tokens += usage["prompt_tokens"] - cached
        if prompt := reply.get("prompt_token_ids"):
            totals.new_tokens += len(prompt) - max(count_shared(prompt, earlier) for earlier in held)
            held.append(prompt + reply["choices"][0]["token_ids"])
    return totals


def count_shared(left: list[int], right: list[int]) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(unequal, min(len(left), len(right)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the server's address")
    parser.add_argument("--model", default="any", help="for a server that checks the model's name")
    arguments = parser.parse_args()
    start = time.monotonic()
    totals = run(arguments.url, arguments.model, os.environ.get("QWICK_API_KEY", "unused"))
    seconds, computed = time.monotonic() - start, totals.computed_tokens
    print(f"{totals.requests} requests in {seconds:.1f} s, with {totals.prompt_tokens:,} prompt tokens")
    print(f"computed {computed:,}, and reused {1 - computed / totals.prompt_tokens:.1%}")
    if totals.new_tokens:
        ratio = computed / totals.new_tokens
        print(f"{totals.new_tokens:,} were new, so it computed {ratio:.3f} times the least")


if __name__ == "__main__":
    main()
