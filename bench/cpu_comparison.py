"""Times the CPU back end beside a peer's llama-bench, on the same random GGUF files, and prints tables.

    python bench/cpu_comparison.py models types --peer PATH/llama-bench --peer-flags="-rtr 1"

Given several --peer-flags, the peer runs with each, and its best counts. Run nothing else meanwhile.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import random_gguf

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "tests" / "data" / "models"
STEPS = 32


@dataclass
class Case:
    model: str
    type: str
    layers: int | None = None
    prompts: tuple[int, ...] = (512,)

    def __str__(self) -> str:
        return f"{self.model} {self.type}" + (f", {self.layers} layers" if self.layers else "")


FILE_CASES = {
    "models": [
        Case("0.8B", "Q8_0"),
        Case("0.8B", "Q4_K_M"),
        Case("4B", "Q4_K_M"),
        Case("35B-A3B", "Q4_K_M", 12),
    ],
    "prompts": [Case("0.8B", "Q4_K_M", prompts=(32, 8192))],
    "types": [Case("0.8B", name) for name in random_gguf.TYPES[1:]],
}
BATCH_CASES = [Case("0.8B", "Q8_0"), Case("0.8B", "Q4_K_M"), Case("4B", "Q4_K_M")]


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def run_ours(args: argparse.Namespace, model: Path, *flags: object) -> str:
    common = ["--device", "cpu", "--threads", args.threads, "--repeats", args.repeats, "--steps", STEPS]
    common += ["--instruction-set", args.instruction_set] if args.instruction_set else []
    return output_of(args.decoder_bench, model, *common, "--context", 1, *flags)


def peer_rates(args: argparse.Namespace, file: Path, case: Case) -> dict[int, float]:
    """Tokens a second by the prompt's length, which is 0 for decoding."""
    if not args.peer:
        return {}
    flags = ["-m", file, "-t", args.threads, "-r", args.repeats, "-p", ",".join(map(str, case.prompts))]
    rates: dict[int, float] = {}
    for set_up in args.peer_flags or [""]:
        text = output_of(args.peer, *flags, "-n", STEPS, "-o", "json", *shlex.split(set_up))
        for length, samples in re.findall(r'"n_prompt": (\d+).*?"samples_ts": (\[.*?\])', text, re.DOTALL):
            rates[int(length)] = max(rates.get(int(length), 0), statistics.median(json.loads(samples)))
    return rates


def compare_on_files(args: argparse.Namespace, cases: list[Case]) -> None:
    print("\n| File | Work | tok/s | Share of the limit | Peer | Ratio |\n|---|---|--:|--:|--:|--:|")
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "random.gguf"
            random_gguf.write(MODELS / f"Qwen3.5-{case.model}", file, case.type, case.layers)
            ours = run_ours(args, file, "--prompt", *case.prompts)
            peer = peer_rates(args, file, case)
        rows = re.findall(r"([\d.]+) tok/s, +([\d.]+)%", ours)
        for length, (rate, share) in zip([*case.prompts, 0], rows, strict=True):
            work = f"prefill {length}" if length else "decode"
            beside = f"{peer[length]:.1f} | {float(rate) / peer[length]:.2f}" if peer else "|"
            print(f"| {case} | {work} | {rate} | {share}% | {beside} |", flush=True)


def time_batches(args: argparse.Namespace) -> None:
    """On random weights made in memory, since those have an MTP layer."""
    print("\n| Model | Step, ms | MTP round of three drafts, in steps | Rate of 8 requests, over one's |")
    print("|---|--:|--:|--:|")
    for case in BATCH_CASES:
        flags = ["--quantization", case.type, "--prompt", 16]
        model = MODELS / f"Qwen3.5-{case.model}"
        text = run_ours(args, model, *flags, "--batch", 1, 8) + run_ours(
            args, model, *flags, "--drafts", 0, 3
        )
        one, eight, plain, round_ = map(float, re.findall(r"decode .*: +([\d.]+) ms", text))
        print(f"| {case} | {one:.1f} | {round_ / plain:.2f} | {8 * one / eight:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=[*FILE_CASES, "batches"])
    parser.add_argument("--peer", type=Path, help="llama-bench, of llama.cpp or ik_llama.cpp")
    parser.add_argument("--peer-flags", action="append")
    parser.add_argument("--decoder-bench", type=Path, default=ROOT / "build" / "decoder_bench")
    parser.add_argument("--instruction-set", help="ours; the fastest by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for table in args.tables:
        time_batches(args) if table == "batches" else compare_on_files(args, FILE_CASES[table])


if __name__ == "__main__":
    main()
