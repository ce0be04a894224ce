"""Hides codes in long texts, and counts how many each server finds. All get the same questions.

python bench/recall.py http://127.0.0.1:8000 http://127.0.0.1:8001
"""

import argparse
import json
import random
import re
import urllib.request
from pydoc_data.topics import topics

TEXT = re.sub(r" {5,}", "    ", "\n".join(topics.values()))
NAMES = sorted(set(re.findall(r"\b[a-z]{4,9}\b", TEXT)))
PLACES = {"start": 0.02, "middle": 0.5, "end": 0.98}


def hide_codes(num_characters: int, seed: int) -> tuple[str, list[tuple[str, int]]]:
    """A text, and the name and code at each of its PLACES."""
    draw = random.Random(seed)
    first = draw.randrange(len(TEXT))
    filler = (TEXT * (2 + num_characters // len(TEXT)))[first : first + num_characters]
    codes = [(name, draw.randrange(10**3, 10**6)) for name in draw.sample(NAMES, len(PLACES))]
    for share, (name, code) in reversed(list(zip(PLACES.values(), codes, strict=True))):
        cut = int(share * num_characters)
        filler = f"{filler[:cut]}\nThe code for {name} is {code}.\n{filler[cut:]}"
    return filler, codes


def ask(url: str, text: str, name: str) -> tuple[str, int]:
    """The greedy reply, and the prompt's tokens."""
    body = {
        "messages": [
            {"role": "user", "content": f"{text}\nRemember the codes."},
            {"role": "assistant", "content": "I will remember."},
            {"role": "user", "content": f"What is the code for {name}?"},
        ],
        "temperature": 0,
        "presence_penalty": 0,
        "max_tokens": 40,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    return reply["choices"][0]["message"]["content"] or "", reply["usage"]["prompt_tokens"]


def measure(url: str, num_characters: int, num_texts: int) -> str:
    found = dict.fromkeys(PLACES, 0)
    lengths = []
    for seed in range(num_texts):
        text, codes = hide_codes(num_characters, seed)
        for place, (name, code) in zip(PLACES, codes, strict=True):
            reply, length = ask(url, text, name)
            found[place] += re.findall(r"\d+", reply) == [str(code)]
            lengths.append(length)
    places = ", ".join(f"{place} {count}" for place, count in found.items())
    return f"{sum(lengths) // len(lengths)} tokens: {sum(found.values())} of {len(lengths)} ({places})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs="+", metavar="URL", help="a server, without /v1")
    parser.add_argument("--characters", type=int, nargs="+", default=[5000, 20000, 50000], help="of a text")
    parser.add_argument("--texts", type=int, default=20, help="of each length, with three codes each")
    arguments = parser.parse_args()
    for num_characters in arguments.characters:
        for url in arguments.urls:
            print(url, measure(url, num_characters, arguments.texts), flush=True)


if __name__ == "__main__":
    main()
