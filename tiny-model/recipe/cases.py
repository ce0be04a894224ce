"""Scores the tiny model with transformers in FP32, and writes requests with their reference replies.

usage: cases.py MODEL_FOLDER OUT.jsonl [--seed N] [--each N]

A case is written only where greedy decoding gives the right answer, with a clear lead at every token.
Pictures are drawn with Pillow, not with the code that drew the training pictures.
"""

import argparse
import base64
import functools
import io
import json
import pathlib
import random
from typing import Any

import numpy as np
import tasks
import torch
from batches import Encoder
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

LEAD = 2.0  # least gap between the two best logits
KINDS = {
    "arithmetic": (tasks.arithmetic, 0),
    "repeat": (tasks.repeat, 0),
    "count": (tasks.count, 0),
    "json": (tasks.json_object, 0),
    "tools": (tasks.use_tools, 0),
    "recall": (tasks.recall, 0),
    "picture": (tasks.look, 0),
    "video": (tasks.look, 0),
    "long-recall": (tasks.recall, 20_000),
    "long-tools": (tasks.use_tools, 20_000),
}


def paint(d: tasks.Drawing, frame: int, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "white")
    pen, ink, r = ImageDraw.Draw(image), tasks.COLOURS[d.colour], 0.17 * min(size)
    x, y = d.centres[frame][0] * size[0], d.centres[frame][1] * size[1]
    if d.shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), ink)
    elif d.shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], ink)
    else:
        for dx, dy in [(r, r)] if d.shape == "square" else [(r, 0.3 * r), (0.3 * r, r)]:
            pen.rectangle((x - dx, y - dy, x + dx, y + dy), ink)
    return image


def data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def chat_messages(messages: list[tasks.Message], images: list[Image.Image]) -> list[tasks.Message]:
    """The messages as a Chat Completions client sends them."""
    result: list[tasks.Message] = []
    pending, pictures = [], iter(images)
    for message in messages:
        message = {k: v for k, v in message.items() if v or k == "content"}
        if isinstance(message["content"], list):
            message["content"] = [
                {"type": "image_url", "image_url": {"url": data_url(next(pictures))}}
                if part["type"] == "image"
                else part
                for part in message["content"]
            ]
        if "tool_calls" in message:
            pending = [f"call_{len(result)}_{i}" for i in range(len(message["tool_calls"]))]
            message["tool_calls"] = [
                {
                    "id": name,
                    "type": "function",
                    "function": call["function"]
                    | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)},
                }
                for name, call in zip(pending, message["tool_calls"], strict=True)
            ]
        if message["role"] == "tool":
            message["tool_call_id"] = pending.pop(0)
        result.append(message)
    return result


def draw_sample(r: random.Random, kind: str) -> tasks.Sample:
    while True:
        s = tasks.sample(r, *KINDS[kind])
        if "tools" in kind and r.random() < 0.7:
            query = max(i for i, m in enumerate(s.messages) if m["role"] == "user")
            del s.messages[
                r.choice([i for i, m in enumerate(s.messages) if i > query and m.get("tool_calls")]) + 1 :
            ]
        if all((len(d.centres) > 1) == (kind == "video") for d in s.drawings):
            return s


def score(
    model: Any, processor: Any, encoder: Encoder, r: random.Random, kind: str
) -> tuple[bool, dict[str, Any] | None]:
    s = draw_sample(r, kind)
    prompt = encoder.template.render(
        messages=s.messages[:-1],
        tools=s.tools,
        add_vision_id=s.add_vision_id,
        add_generation_prompt=True,
        enable_thinking=s.thinking,
    )
    output_ids = encoder.tokenizer.encode(encoder.text(s).removeprefix(prompt).removesuffix("\n")).ids
    size = r.choice([(256, 256), (320, 240), (200, 200), (640, 480), (300, 420), (1280, 720)])
    images = [paint(d, 0, size) for d in s.drawings if len(d.centres) == 1]
    clips = [
        np.stack([np.asarray(paint(d, i, size)) for i in range(len(d.centres))])
        for d in s.drawings
        if len(d.centres) > 1
    ]
    media = (
        {"images": images}
        if images
        else {
            "videos": clips,
            "do_sample_frames": False,
            "video_metadata": [
                VideoMetadata(len(c), fps=2, frames_indices=list(range(len(c)))) for c in clips
            ],
        }
        if clips
        else {}
    )
    inputs = processor(text=[prompt], return_tensors="pt", **media)
    prompt_ids = inputs.pop("input_ids")[0].tolist()
    ids = torch.tensor([prompt_ids + output_ids[:-1]])
    inputs = {k: v for k, v in inputs.items() if "pixel" in k or "grid" in k}
    model.model.rope_deltas = None
    logits = model(
        ids,
        mm_token_type_ids=(ids == encoder.image) + 2 * (ids == encoder.video),
        logits_to_keep=len(output_ids),
        **inputs,
    ).logits[0]
    best = logits.log_softmax(-1).topk(2)
    right = best.indices[:, 0].tolist() == output_ids
    if not right or clips or (best.values[:, 0] - best.values[:, 1]).min() < LEAD:
        return right, None
    reply = s.messages[-1]
    request = {
        "messages": chat_messages(s.messages[:-1], images),
        "temperature": 0,
        "presence_penalty": 0,
        "chat_template_kwargs": {"enable_thinking": s.thinking}
        | ({"add_vision_id": True} if s.add_vision_id else {}),
    }
    return right, {
        "kind": kind,
        "request": request | ({"tools": s.tools} if s.tools else {}),
        "reply": {
            "reasoning": reply["reasoning_content"],
            "content": reply["content"],
            "calls": [c["function"] for c in reply["tool_calls"]],
        },
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "second_logprobs": [round(v, 3) for v in best.values[:, 1].tolist()],
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=pathlib.Path)
    parser.add_argument("out", type=pathlib.Path)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument(
        "--each", type=int, default=16, help="cases of each kind; a quarter as many of the long kinds"
    )
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    processor, encoder, r = (
        AutoProcessor.from_pretrained(args.model),
        Encoder(args.model),
        random.Random(args.seed),
    )
    made_up = "".join(
        " ".join(tasks.word(r) for _ in range(r.randint(3, 14))).capitalize()
        + r.choice([". ", ". ", ".\n", ":\n\n"])
        for _ in range(20_000)
    )
    tasks.corpus = functools.cache(lambda: made_up)  # so that the cases quote nobody
    with args.out.open("w") as out:
        for kind in KINDS:
            results = [
                score(model, processor, encoder, r, kind)
                for _ in range(args.each // (4 if "long" in kind else 1))
            ]
            print(f"{kind}: {sum(right for right, _ in results)} of {len(results)} right", flush=True)
            out.writelines(json.dumps(case, ensure_ascii=False) + "\n" for _, case in results if case)


if __name__ == "__main__":
    main()
