"""Turns conversations into packed token batches, and their drawings into patches."""

import json
import pathlib
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tasks
import torch
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

IMAGE_GRIDS = [
    (8, 8),
    (8, 8),
    (8, 8),
    (7, 10),
    (10, 7),
    (9, 9),
    (10, 10),
    (6, 11),
    (11, 6),
    (9, 12),
    (12, 9),
    (8, 15),
    (15, 8),
    (12, 12),
]
VIDEO_GRIDS = [(4, 4), (4, 4), (5, 5), (4, 6), (6, 4), (6, 6), (5, 8), (8, 8), (3, 4)]
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


@dataclass
class Encoded:
    ids: np.ndarray
    targets: np.ndarray  # true where the model should write the token
    positions: np.ndarray  # [3, tokens]
    drawings: list[tasks.Drawing]


class Encoder:
    def __init__(self, folder: pathlib.Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        self.template = jinja.from_string((folder / "chat_template.jinja").read_text())
        self.think, self.end, self.image, self.video = map(
            self.tokenizer.token_to_id, ["<think>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>"]
        )

    def text(self, s: tasks.Sample) -> str:
        return (
            "".join(s.raw)
            if s.raw
            else self.template.render(messages=s.messages, tools=s.tools, add_vision_id=s.add_vision_id)
        )

    def encode(
        self, r: random.Random, s: tasks.Sample, image_grid: tuple[int, int], video_grid: tuple[int, int]
    ) -> Encoded:
        first, *rest = self.text(s).split(VIDEO)
        for d, after in zip((d for d in s.drawings if len(d.centres) > 1), rest, strict=False):
            gap = r.uniform(0.1, 0.8)
            series = "".join(f"<{(i + 0.5) * gap:.1f} seconds>{VIDEO}" for i in range(0, len(d.centres), 2))
            first += (
                series if r.random() < 0.6 else f"<|vision_start|>{series}<|vision_end|>"
            ) + after  # both references' forms
        ids = np.array(self.tokenizer.encode(first).ids)
        targets = np.zeros(len(ids), bool)
        if s.raw:
            targets[len(self.tokenizer.encode(s.raw[0]).ids) :] = True
        for start in np.flatnonzero(ids == self.think):
            targets[start + 2 : start + np.argmax(ids[start:] == self.end) + 1] = True
        sizes = np.where(
            ids == self.image,
            image_grid[0] * image_grid[1],
            np.where(ids == self.video, video_grid[0] * video_grid[1], 1),
        )
        steps = np.where(ids == self.image, max(image_grid), np.where(ids == self.video, max(video_grid), 1))
        positions = np.tile(np.repeat(np.cumsum(steps) - steps, sizes), (3, 1))
        ends = np.cumsum(sizes)
        for i in np.flatnonzero(sizes > 1):
            columns = (image_grid if ids[i] == self.image else video_grid)[1]
            positions[1:, ends[i] - sizes[i] : ends[i]] += np.divmod(np.arange(sizes[i]), columns)
        return Encoded(np.repeat(ids, sizes), np.repeat(targets, sizes), positions, s.drawings)


def frame_pairs(drawings: list[tasks.Drawing]) -> torch.Tensor:
    """A row for each frame pair: colour, shape, place or direction, then x and y in both frames."""
    wheres = list(tasks.PLACES) + list(tasks.MOVES)
    rows = [
        [
            list(tasks.COLOURS).index(d.colour),
            tasks.SHAPES.index(d.shape),
            wheres.index(d.where),
            *d.centres[i],
            *d.centres[min(i + 1, len(d.centres) - 1)],
        ]
        for d in drawings
        for i in range(0, len(d.centres), 2)
    ]
    return torch.tensor(rows).reshape(-1, 7)


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, folder: pathlib.Path, tokens: int, seed: int, long_share: float) -> None:
        self.folder, self.tokens, self.seed, self.long_share = folder, tokens, seed, long_share

    def __iter__(self) -> Iterator[dict]:
        worker = torch.utils.data.get_worker_info()
        r, encoder = random.Random(self.seed * 1000 + (worker.id if worker else 0)), Encoder(self.folder)
        while True:
            yield self.batch(r, encoder)

    def batch(self, r: random.Random, encoder: Encoder) -> dict:
        grids = r.choice(IMAGE_GRIDS), r.choice(VIDEO_GRIDS)
        long = r.random() < self.long_share
        width = min(self.tokens, r.choice([8192, 8192, 24576]) if long else 2048)
        docs: list[Encoded] = []
        for _ in range(self.tokens // width):
            room, misses = width, 0
            while misses < 3 and room > 40:
                if long and room > width * 0.3:
                    task = r.choice([tasks.recall, tasks.recall, tasks.use_tools, tasks.use_tools, None])
                    s = tasks.sample(r, task, int(room * 2.3 * r.random() ** 1.5) + 300)
                elif room < 300:
                    s = tasks.sample(r, r.choice([tasks.arithmetic, tasks.repeat]))
                else:
                    s = (
                        tasks.completion(r)
                        if r.random() < 0.04
                        else tasks.sample(r, chars=r.randint(200, 2000) if r.random() < 0.02 else 0)
                    )
                doc = encoder.encode(r, s, *grids)
                if len(doc.ids) > room:
                    misses += 1
                    continue
                docs.append(doc)
                room -= len(doc.ids)
            if room:
                docs.append(Encoded(np.zeros(room, int), np.zeros(room, bool), np.zeros((3, room), int), []))
        lengths = [len(d.ids) for d in docs]
        ids = torch.tensor(np.concatenate([d.ids for d in docs]))
        drawings = [x for d in docs for x in d.drawings]
        return {
            "ids": ids,
            "width": width,
            "longest": max(lengths),
            "grids": grids,
            "targets": torch.tensor(np.concatenate([d.targets for d in docs])),
            "positions": torch.tensor(np.concatenate([d.positions for d in docs], 1)),
            "offsets": torch.tensor(np.concatenate([np.arange(n) for n in lengths])),
            "bounds": torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
            "slots": [(ids == pad).nonzero()[:, 0] for pad in (encoder.image, encoder.video)],
            "pairs": [
                frame_pairs([d for d in drawings if (len(d.centres) > 1) == moving])
                for moving in (False, True)
            ],
        }


def draw_patches(pairs: torch.Tensor, grid: tuple[int, int], palette: torch.Tensor) -> torch.Tensor:
    """Normalised [pairs, patches, 1536] in the tower's order, with varied size, tint, blur and noise."""
    n, (height, width) = len(pairs), (grid[0] * 32, grid[1] * 32)

    def between(low: float, high: float, channels: int = 1) -> torch.Tensor:
        return torch.rand(n, channels, 1, 1, 1, device=pairs.device) * (high - low) + low

    centres = pairs[:, 3:].reshape(n, 1, 2, 2, 1, 1)
    radius = between(0.11, 0.22) * min(height, width)
    x = (torch.arange(width, device=pairs.device) - centres[:, :, :, 0] * width) / radius
    y = (torch.arange(height, device=pairs.device)[:, None] - centres[:, :, :, 1] * height) / radius
    outer, inner = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    shape = pairs[:, 1].reshape(n, 1, 1, 1, 1)
    distance = torch.where(
        shape == 0,
        torch.hypot(x, y) - 1,
        torch.where(
            shape == 1,
            outer - 1,
            torch.where(
                shape == 2,
                torch.maximum((2 * x.abs() - y - 1) * 0.447, y - 1),
                torch.maximum(outer - 1, inner - between(0.22, 0.4)),
            ),
        ),
    )
    cover = (0.5 - distance * radius / (0.5 + 4 * between(0, 1) ** 3)).clamp(0, 1)
    ink = palette[pairs[:, 0].long()].reshape(n, 3, 1, 1, 1) + between(-40, 40, 3)
    paper = 255 - (between(0, 1) < 0.6) * (between(0, 45) + between(0, 15, 3))
    pixels = torch.lerp(paper, ink, cover)
    pixels = (pixels + torch.randn_like(pixels) * between(-8, 8).clamp(min=0)).clamp(0, 255) / 127.5 - 1
    return (
        pixels.reshape(n, 3, 2, grid[0], 2, 16, grid[1], 2, 16)
        .permute(0, 3, 6, 4, 7, 1, 2, 5, 8)
        .reshape(n, -1, 1536)
    )
