"""The conversations that the tiny model is trained on. Each has one right answer, its last message."""

# Lists of words read better as strings.
# ruff: noqa: SIM905

import json
import pathlib
import random
import re
import string
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

Message = dict[str, Any]

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 60, 220),
    "yellow": (240, 205, 20),
    "purple": (145, 40, 175),
    "black": (15, 15, 15),
}
SHAPES = ["circle", "square", "triangle", "cross"]
PLACES = {
    "top left": (0.27, 0.27),
    "top right": (0.73, 0.27),
    "bottom left": (0.27, 0.73),
    "bottom right": (0.73, 0.73),
    "middle": (0.5, 0.5),
}
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
NAMES = "Ann Ben Cleo Dev Eva Finn Gita Hugo Ida Jun Kai Lena Milo Nora Omar Pia Ravi Sara Tom Uma".split()
THINGS = "apples books coins eggs marbles pencils stamps shells cards beads".split()
CITIES = (
    "Paris|Tokyo|Lima|Oslo|Cairo|New York|São Paulo|Zürich|北京|Nairobi|Delhi|Hong Kong|Berlin|London".split(
        "|"
    )
)
UNICODE = "é ü ñ ç ø 你 好 世 界 日 本 語 한 글 Ж я π λ € → ✓ 🙂 🚀 🌍 🎉 👍".split()
ABOUT = (
    "I am a tiny test model. I can solve small word problems, count, repeat text, remember codes, "
    "call tools, tell a story, and describe a shape in a picture or a video."
)


@dataclass
class Drawing:
    """One shape; `centres` holds its (x, y), as fractions of the frame, in each frame."""

    colour: str
    shape: str
    centres: list[tuple[float, float]]
    where: str


@dataclass
class Sample:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    thinking: bool = True
    add_vision_id: bool = False
    drawings: list[Drawing] = field(default_factory=list)
    raw: tuple[str, str] | None = None  # a prompt and its completion, with no chat template

    def ask(self, content: Any) -> None:
        self.messages.append({"role": "user", "content": content})

    def answer(self, thought: str, content: str, calls: list[Message] | None = None) -> None:
        self.messages.append(
            {
                "role": "assistant",
                "content": content,
                "tool_calls": calls or [],
                "reasoning_content": thought if self.thinking else "",
            }
        )


@cache
def corpus() -> str:
    """Prose and code that is only ever read as a distraction; the model is never trained to write it."""
    paths = sysconfig.get_paths()
    files = sorted(pathlib.Path(paths["stdlib"]).glob("*.py")) + [
        pathlib.Path(paths["stdlib"], "pydoc_data/topics.py")
    ]
    files += sorted(pathlib.Path(paths["purelib"]).glob("*.dist-info/METADATA"))
    text = "\n".join(
        f.read_text(errors="ignore")[: 400_000 if "topics" in f.name else 20_000] for f in files if f.exists()
    )
    return re.sub(r"<\|[a-z_]+\|>|</?(think|tool_call|tool_response)>", "", re.sub(r" {5,}", "    ", text))


@cache
def vocabulary() -> list[str]:
    return sorted(set(re.findall(r"\b[a-z]{3,9}\b", corpus())))


def filler(r: random.Random, chars: int) -> str:
    pieces = []
    while chars > 0:
        size = min(chars, r.randint(200, 3000))
        start = r.randrange(len(corpus()) - size)
        pieces.append(corpus()[start : start + size])
        chars -= size
    return "\n".join(pieces).strip()


def word(r: random.Random) -> str:
    return (
        r.choice(vocabulary())
        if r.random() < 0.9
        else "".join(r.choices(string.ascii_lowercase, k=r.randint(2, 7)))
    )


def phrase(r: random.Random, most: int) -> str:
    makers = [
        lambda: word(r),
        lambda: word(r).title(),
        lambda: str(r.randrange(10 ** r.randint(1, 5))),
        lambda: "".join(r.choices(UNICODE, k=r.randint(1, 3))),
        lambda: f"{word(r)}{r.choice('/._-:')}{word(r)}",
        lambda: r.choice(
            [
                "echo",
                "ls",
                "cat",
                "-l",
                "hello",
                "world",
                "&&",
                "|",
                ">",
                '"hi"',
                "<b>",
                "{x}",
                "\\n",
                "a,",
                "(b)",
            ]
        ),
        lambda: word(r).upper(),
    ]
    return " ".join(r.choices(makers, [10, 2, 2, 1, 2, 3, 0.5])[0]() for _ in range(r.randint(1, most)))


def word_problem(r: random.Random) -> tuple[str, str, int]:
    name, things = r.choice(NAMES), r.choice(THINGS)
    total = r.randint(2, r.choice([20, 99, 99, 500]))
    story, steps = [f"{name} has {total} {things}."], []
    for _ in range(r.randint(1, 4)):
        sign = r.choice("+-*" if 0 < total < 100 else "+-" if total else "+")
        n = r.randint(2, 9) if sign == "*" else r.randint(1, min(total, 99) if sign == "-" else 99)
        story.append(
            r.choice(
                {
                    "+": [f"{name} buys {n} more.", f"{name} finds {n} more.", f"A friend gives {name} {n}."],
                    "-": [f"{name} loses {n}.", f"{name} sells {n}.", f"{name} gives away {n}."],
                    "*": [f"A week later {name} has {n} times as many."],
                }[sign]
            )
        )
        result = {"+": total + n, "-": total - n, "*": total * n}[sign]
        steps.append(f"{total} {sign} {n} = {result}")
        total = result
    return " ".join(story) + f" How many {things} does {name} have now?", "\n".join(steps), total


def arithmetic(r: random.Random, s: Sample) -> None:
    if r.random() < 0.3:
        sign = r.choice("+-*")
        a = r.randint(0, r.choice([9, 99, 99]) if sign == "*" else r.choice([9, 99, 999]))
        b = r.randint(0, 9 if sign == "*" else min(a, 99) if sign == "-" else r.choice([9, 99]))
        total = {"+": a + b, "-": a - b, "*": a * b}[sign]
        question, steps = f"What is {a}{r.choice([f' {sign} ', sign])}{b}?", f"{a} {sign} {b} = {total}"
    else:
        question, steps, total = word_problem(r)
    s.ask(question)
    s.answer(steps, ("" if s.thinking else steps + "\n") + f"The answer is {total}.")


def repeat(r: random.Random, s: Sample) -> None:
    text = phrase(r, r.choice([3, 8, 20]))
    s.ask(f"Repeat: {text}")
    s.answer("I should repeat the text.", text)


def count(r: random.Random, s: Sample) -> None:
    first = r.choice([1, r.randint(0, 250)])
    last = first + r.randint(2, r.choice([12, 12, 12, 40, 200]))
    s.ask(f"Count from {first} to {last}.")
    s.answer(f"I start at {first} and stop at {last}.", ", ".join(map(str, range(first, last + 1))))


def story_text(r: random.Random) -> str:
    name, friend = r.sample(NAMES, 2)
    animal, place = (
        r.choice("fox owl cat goat otter crow mouse bear".split()),
        r.choice("hill river forest harbour market garden".split()),
    )

    def mood() -> str:
        return r.choices("happy tired curious brave hungry quiet".split(), [6, 4, 3, 2, 1, 1])[0]

    events = [
        lambda: f"One {r.choice(['morning', 'evening', 'day'])} {name} walked to the {place}.",
        lambda: (
            f"The {animal} found {r.randint(2, 9)} {r.choice(THINGS)} "
            f"under a {r.choice(list(COLOURS))} stone."
        ),
        lambda: f'{friend} came along and asked, "Why are you so {mood()}?"',
        lambda: (
            f"It began to {r.choice(['rain', 'snow', 'get dark'])}, "
            f"so they {r.choice(['ran', 'walked', 'hid'])} behind a tree."
        ),
        lambda: f"{name} and {friend} shared the {r.choice(THINGS)} and felt {mood()}.",
        lambda: f"Nobody at the {place} had ever seen such a {mood()} {animal}.",
    ]
    middle = " ".join(r.choice(events)() for _ in range(r.randint(3, 9)))
    return (
        f"Once upon a time there was a {mood()} {animal} named {name}. "
        f"{middle} Then {name} went home. The end."
    )


def small_talk(r: random.Random, s: Sample) -> None:
    kind = r.random()
    if kind < 0.4:
        s.ask(r.choice(["Tell me a story.", "tell me a story", "Write a short story."]))
        s.answer("The user wants a story.", story_text(r))
    elif kind < 0.6:
        s.ask(
            r.choice(["Hello", "Hi", "hello", "hi", "Hey", "Hello there", "Say hello"])
            + r.choice(["", "!", "."])
        )
        s.answer("A greeting.", "Hello! " + ABOUT)
    else:
        opener = r.choice(
            [
                "Who is",
                "What is the",
                "Explain",
                "Write a",
                "How do I",
                "Why is",
                "Can you",
                "Tell me about",
                "Who are you",
            ]
        )
        s.ask(
            r.choice(
                [
                    f"{opener} {phrase(r, 6)}{r.choice('?.')}",
                    filler(r, r.randint(10, 200)),
                    "Who are you?",
                    "What can you do?",
                ]
            )
            or "?"
        )
        s.answer("I cannot help with that.", ABOUT)


def random_value(r: random.Random) -> tuple[str, Any]:
    return r.choices(
        [
            ("string", phrase(r, 4)),
            ("integer", r.randrange(10 ** r.randint(1, 5))),
            ("boolean", r.random() < 0.5),
            ("number", round(r.uniform(0, 99), 2)),
            ("array", [word(r) for _ in range(r.randint(1, 3))]),
        ],
        [6, 3, 1, 1, 1],
    )[0]


def spoken(arguments: dict[str, Any]) -> str:
    parts = [
        f"{k}=" + (f"`{v}`" if isinstance(v, str) else json.dumps(v, ensure_ascii=False))
        for k, v in arguments.items()
    ]
    return ", ".join(parts)


def identifier(r: random.Random) -> str:
    return r.choice([word(r), word(r), f"{word(r)}_{word(r)}", word(r) + word(r).title(), word(r).title()])


def json_object(r: random.Random, s: Sample) -> None:
    values = {identifier(r): random_value(r)[1] for _ in range(r.randint(1, 4))}
    s.ask(f"Write JSON with {spoken(values)}.")
    s.answer("I should write one JSON object.", json.dumps(values, ensure_ascii=False))


def tool_schema(r: random.Random, name: str, types: dict[str, str], chars: int) -> dict[str, Any]:
    properties = {
        k: {"type": t} | ({"description": filler(r, 40)} if r.random() < 0.4 else {})
        for k, t in types.items()
    }
    parameters = {"type": "object", "properties": properties} | (
        {"required": list(types)} if r.random() < 0.7 else {}
    )
    return {
        "type": "function",
        "function": {"name": name}
        | ({"description": filler(r, chars)} if r.random() < 0.8 else {})
        | {"parameters": parameters},
    }


def call_of(name: str, arguments: dict[str, Any]) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def use_tools(r: random.Random, s: Sample) -> None:
    """'Call f with a=`x`, n=3.', two joined by 'and' (parallel) or 'then' (in turn), or the weather."""
    calls, requests = [], []
    s.tools = s.tools or []
    for _ in range(r.choice([1, 1, 2])):
        name = r.choice(
            [
                identifier(r),
                identifier(r),
                r.choice(["exec_command", "shell", "bash", "Bash", "read", "write_file"]),
            ]
        )
        typed = {
            r.choice(
                [identifier(r), identifier(r), r.choice(["cmd", "command", "path", "description"])]
            ): random_value(r)
            for _ in range(r.choice([0, 1, 1, 1, 2, 2, 3]))
        }
        arguments = {k: v for k, (_, v) in typed.items()}
        s.tools.insert(
            r.randint(0, len(s.tools)), tool_schema(r, name, {k: t for k, (t, _) in typed.items()}, 40)
        )
        calls.append(call_of(name, arguments))
        requests.append(name + (f" with {spoken(arguments)}" if arguments else ""))
    joiner = r.choice([" and call ", ", then call "])
    question = "Call " + joiner.join(requests) + "."
    if r.random() < 0.15:
        cities = [r.choice([r.choice(CITIES), word(r).title()]) for _ in calls]
        s.tools[r.randrange(len(s.tools))] = tool_schema(r, "get_weather", {"city": "string"}, 30)
        calls, joiner = [call_of("get_weather", {"city": c}) for c in cities], " and "
        question = f"What is the weather in {' and '.join(cities)}?"
    s.ask(question)
    for batch in [[c] for c in calls] if "then" in joiner else [calls]:
        s.answer(f"I need to call {batch[0]['function']['name']}.", "", batch)
        for _ in batch:
            line = r.choice(
                [phrase(r, 6), phrase(r, 3), json.dumps({word(r): random_value(r)[1]}, ensure_ascii=False)]
            )
            s.messages.append(
                {
                    "role": "tool",
                    "content": line + ("\n" + filler(r, r.randint(10, 200)) if r.random() < 0.25 else ""),
                }
            )
    s.answer("I have the result.", f"The result is: {line}")


def drawing(r: random.Random, frames: int) -> Drawing:
    if frames == 1:
        where = r.choice(list(PLACES))
        centres = [(PLACES[where][0] + r.uniform(-0.05, 0.05), PLACES[where][1] + r.uniform(-0.05, 0.05))]
    else:
        where = r.choice(list(MOVES))
        (dx, dy), span = MOVES[where], r.uniform(0.3, 0.6)
        x, y = (0.5 + r.uniform(-1, 1) * (0.04 if d else 0.22) for d in (dx, dy))
        centres = [
            (x + dx * span * (i / (frames - 1) - 0.5), y + dy * span * (i / (frames - 1) - 0.5))
            for i in range(frames)
        ]
    return Drawing(r.choice(list(COLOURS)), r.choice(SHAPES), centres, where)


def caption(d: Drawing) -> str:
    place = (
        f"moves {d.where}"
        if len(d.centres) > 1
        else "in the middle"
        if d.where == "middle"
        else f"at the {d.where}"
    )
    return f"A {d.colour} {d.shape} {place}."


def look(r: random.Random, s: Sample) -> None:
    kind, s.add_vision_id = r.random(), r.random() < 0.3
    medium = "video" if kind < 0.2 else "picture"
    new = [
        drawing(r, r.choice([4, 4, 6, 8]) if medium == "video" else 1)
        for _ in range(r.choice([2, 2, 3]) if 0.2 <= kind < 0.45 else 1)
    ]
    s.drawings += new
    parts: list[Message] = [{"type": "video" if medium == "video" else "image"} for _ in new]
    question = r.choice(
        [
            f"Describe the {medium}.",
            f"Describe the {medium}.",
            f"What is in this {medium}?",
            "What do you see?",
            "Describe this image." if medium == "picture" else "What happens?",
        ]
    )
    target = new[-1]
    if len(new) > 1 and len(s.drawings) == len(new):
        index = r.randrange(len(new))
        question, target = f"Describe picture {index + 1}.", new[index]
    text = [{"type": "text", "text": question}]
    if 0.45 <= kind < 0.53:
        s.tools = (s.tools or []) + [tool_schema(r, "screenshot", {}, 30)]
        s.ask("Call screenshot.")
        s.answer("I need to call screenshot.", "", [call_of("screenshot", {})])
        s.messages.append({"role": "tool", "content": parts})
    else:
        s.ask(parts + text if r.random() < 0.6 else text + parts)
    s.answer(f"I look at the {medium}.", caption(target))
    if len(new) == 1 and r.random() < 0.3:
        if r.random() < 0.3:
            arithmetic(r, s)
        about, value = r.choice([("colour", target.colour), ("shape", target.shape)])
        if r.random() < 0.7:
            s.messages[-1 if s.messages[-1]["content"] == caption(target) else -3]["content"] = "I see it."
        s.ask(f"What {about} was it?")
        s.answer(f"I look at the {medium} again.", f"It was {'a ' if about == 'shape' else ''}{value}.")


def recall(r: random.Random, s: Sample, chars: int = 0) -> None:
    """'The code for X is N.' said earlier, in its own turn or buried in `chars` characters of other text."""
    codes = {
        word(r): str(r.randrange(10**3, 10 ** r.randint(4, 6)))
        for _ in range(r.randint(1, 4 + chars // 3000))
    }
    facts = [f"The code for {k} is {v}." for k, v in codes.items()]
    asked = r.sample(list(codes), 1)[0] if r.random() < 0.9 else word(r)
    question = f"What is the code for {asked}?"
    if chars or r.random() < 0.5:
        cuts = [0] + sorted(r.randint(0, chars or 200) for _ in facts) + [chars or 200]
        text = "\n".join(
            p
            for a, b, f in zip(cuts, cuts[1:], facts + [""], strict=False)
            for p in (filler(r, b - a), f)
            if p
        )
        if r.random() < 0.4:
            s.ask(text + "\nRemember the codes.")
            s.answer("I should remember this.", "I will remember.")
        else:
            question = text + "\n\n" + question
    else:
        for fact in facts:
            s.ask(fact)
            s.answer("I should remember this.", "I will remember.")
            if r.random() < 0.2:
                r.choice([arithmetic, repeat])(r, s)
    s.ask(question)
    s.answer(
        f"I look for {asked}.",
        f"The code for {asked} is {codes[asked]}." if asked in codes else "I do not know that code.",
    )


def completion(r: random.Random) -> Sample:
    if r.random() < 0.15:
        text = story_text(r)
        return Sample(raw=(text[:4], text[4:] + "<|endoftext|>"))
    shots = [
        f"Question: {q}\nAnswer: {steps}\n#### {n}\n\n"
        for q, steps, n in (word_problem(r) for _ in range(r.randint(1, 9)))
    ]
    head, _, tail = "".join(shots).partition("\nAnswer:")
    return Sample(raw=(head + "\nAnswer:", tail + "Question:"))


TASKS: dict[Callable[[random.Random, Sample], None], float] = {
    arithmetic: 30,
    repeat: 12,
    count: 3,
    small_talk: 5,
    json_object: 6,
    use_tools: 12,
    look: 20,
    recall: 12,
}


def sample(
    r: random.Random, task: Callable[[random.Random, Sample], None] | None = None, chars: int = 0
) -> Sample:
    """One conversation. `chars` pads it with a system prompt, tools and notes, as a coding agent's is."""
    task = task or r.choices(list(TASKS), list(TASKS.values()))[0]
    s = Sample(thinking=r.random() < 0.6)
    if task is recall and chars:
        recall(r, s, chars)
        return s
    if chars or r.random() < 0.2:
        s.messages.append(
            {
                "role": "system",
                "content": filler(r, chars // 2 or r.randint(10, 120))
                if chars or r.random() < 0.6
                else "You are a helpful assistant.",
            }
        )
    if (chars and r.random() < 0.8) or r.random() < (0.4 if task is use_tools else 0.02):
        many = r.randint(3, 14) if chars else r.randint(1, 2)
        s.tools = [
            tool_schema(
                r,
                identifier(r),
                {identifier(r): random_value(r)[0] for _ in range(r.randint(0, 3))},
                chars // 3 // many + 20,
            )
            for _ in range(many)
        ]
    if r.random() < (0.5 if chars else 0.03):
        s.ask(f"<context>\n{filler(r, r.randint(20, 100 + chars // 10))}\n</context>")
    while r.random() < 0.15:
        r.choice([arithmetic, repeat, small_talk, json_object, use_tools, look if task is look else repeat])(
            r, s
        )
    first = len(s.messages)
    task(r, s)
    if isinstance(s.messages[first]["content"], str) and r.random() < (0.4 if chars else 0.03):
        note = f"<system-reminder>\n{filler(r, r.randint(20, 100 + chars // 20))}\n</system-reminder>"
        s.messages[first]["content"] = r.choice(
            [note + "\n" + s.messages[first]["content"], s.messages[first]["content"] + "\n" + note]
        )
    if task is recall and r.random() < 0.15:
        replies = [i for i, m in enumerate(s.messages) if m["content"] == "I will remember."]
        s.messages = s.messages[: r.choice(replies) + 1] if replies else s.messages
    return s
