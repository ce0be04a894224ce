"""Times the CPU back end beside a peer's llama-bench, on the same random GGUF files, and prints tables.

    python bench/cpu_comparison.py models types --peer PATH/llama-bench --peer-flags="-rtr 1"

A shared machine's speed drifts, so the two take turns in short rounds, the limits are measured in each, and
every figure is a median over the rounds. Given several --peer-flags, the peer runs with each, and the one
with the best median counts. Run nothing else meanwhile.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import random_gguf

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "tests" / "data" / "models"
STEPS = 8  # in one timing
TIMINGS = 3  # of decoding, in one round


@dataclass
class Case:
    model: str
    type: str
    layers: int | None = None
    prompt: int = 512

    def folder(self) -> Path:
        return MODELS / f"Qwen3.5-{self.model}"

    def __str__(self) -> str:
        layers = f", {self.layers} layers" if self.layers else ""
        return f"{self.model} {self.type}{layers}" + (
            f", prompt of {self.prompt}" if self.prompt != 512 else ""
        )


class Timing(NamedTuple):
    rate: float  # tokens a second
    share: float  # of the limit, in percent


MAIN_CASES = [
    Case("0.8B", "Q8_0"),
    Case("0.8B", "Q4_K_M"),
    Case("4B", "Q4_K_M"),
    Case("35B-A3B", "Q4_K_M", 12),
]
TABLES = {
    "models": MAIN_CASES,
    "batches": MAIN_CASES,
    "prompts": [Case("0.8B", "Q4_K_M", prompt=length) for length in (32, 8192)],
    "types": [Case("0.8B", name, 8) for name in random_gguf.TYPES[1:]],
}
FILE_HEADING = """
| File | Work | tok/s | Share of the limit | Peer | Ratio | Its range |
|---|---|--:|--:|--:|--:|--:|"""
BATCH_HEADING = """
| Model | Step, ms | MTP round of three drafts, in steps | Rate of 8 requests, over one's |
|---|--:|--:|--:|"""


def median_timing(timings: list[Timing]) -> Timing:
    return Timing(median(each.rate for each in timings), median(each.share for each in timings))


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def run_ours(args: argparse.Namespace, model: Path, *flags: object) -> str:
    common = ["--device", "cpu", "--threads", args.threads, "--repeats", 1, "--steps", STEPS, "--context", 1]
    common += ["--instruction-set", args.instruction_set] if args.instruction_set else []
    return output_of(args.decoder_bench, model, *common, *flags)


def our_round(args: argparse.Namespace, file: Path, case: Case) -> list[Timing]:
    """For the prompt, then for decoding."""
    text = run_ours(args, file, "--prompt", case.prompt, "--batch", *[1] * TIMINGS)
    prefill, *decodes = (Timing(*map(float, row)) for row in re.findall(r"([\d.]+) tok/s, +([\d.]+)%", text))
    return [prefill, median_timing(decodes)]


def peer_round(args: argparse.Namespace, file: Path, case: Case, set_up: str) -> list[float]:
    """Tokens a second, in the same order."""
    # Its own warm-up is one token, which leaves a prompt's buffers untouched. A long prompt hardly notices.
    repeats = 2 if case.prompt <= 2048 else 1
    flags = ["-m", file, "-t", args.threads, "-r", repeats, "-o", "json", *shlex.split(set_up)]
    text = output_of(args.peer, *flags, "-p", case.prompt, "-n", ",".join([str(STEPS)] * TIMINGS))
    prefill, *decodes = (json.loads(samples)[-1] for samples in re.findall(r'"samples_ts": (\[.*?\])', text))
    return [prefill, median(decodes)]


@contextmanager
def random_file(case: Case) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "random.gguf"
        random_gguf.write(case.folder(), file, case.type, case.layers)
        os.sync()
        yield file


def compare_on_file(args: argparse.Namespace, case: Case) -> None:
    ours = []
    peers: dict[str, list[list[float]]] = {flags: [] for flags in args.peer_flags or [""] if args.peer}
    with random_file(case) as file:
        for _ in range(args.rounds):
            ours.append(our_round(args, file, case))
            for set_up, rounds in peers.items():
                rounds.append(peer_round(args, file, case, set_up))
    for index, work in enumerate(["prefill", "decode"]):
        own = [each[index] for each in ours]
        beside = "| |"
        if peers:
            peer = max(([each[index] for each in rounds] for rounds in peers.values()), key=median)
            ratios = [timing.rate / rate for timing, rate in zip(own, peer, strict=True)]
            beside = f"{median(peer):.1f} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        rate, share = median_timing(own)
        print(f"| {case} | {work} | {rate:.1f} | {share:.0f}% | {beside} |", flush=True)


def time_pairs(args: argparse.Namespace, model: Path, *flags: object) -> tuple[float, float]:
    """The flags ask for two kinds of step in turn. Gives the first's time, and the ratio to it."""
    text = run_ours(args, model, "--prompt", 1, *flags)
    times = [float(ms) for ms in re.findall(r"decode .*: +([\d.]+) ms", text)]
    return median(times[::2]), median(
        second / first for first, second in zip(times[::2], times[1::2], strict=True)
    )


def time_batches(args: argparse.Namespace, case: Case) -> None:
    with random_file(case) as file:
        one, eight = time_pairs(args, file, "--batch", *[1, 8] * args.rounds)
    mtp = ""
    if case.layers is None:  # only the whole models' weights, made in memory, have an MTP layer
        flags = ["--quantization", case.type, "--drafts", *[0, 3] * args.rounds]
        mtp = f"{time_pairs(args, case.folder(), *flags)[1]:.2f}"
    print(f"| {case} | {one:.1f} | {mtp} | {8 / eight:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to time")
    parser.add_argument("--peer", type=Path, help="llama-bench, of llama.cpp or ik_llama.cpp")
    parser.add_argument("--peer-flags", action="append")
    parser.add_argument("--decoder-bench", type=Path, default=ROOT / "build" / "decoder_bench")
    parser.add_argument("--instruction-set", help="ours; the fastest by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for table in args.tables:
        heading, time_case = (
            (BATCH_HEADING, time_batches) if table == "batches" else (FILE_HEADING, compare_on_file)
        )
        print(heading)
        for case in TABLES[table]:
            if re.search(args.only, str(case)):
                time_case(args, case)


if __name__ == "__main__":
    main()
