"""The fuzzers' harnesses, on their seeds and on each input that once broke a parser."""

import subprocess
from pathlib import Path

import pytest
from seeds import SEEDS, write_seeds
from support.program import QWICK, ROOT

FOUND = Path(__file__).parent / "found"
# What each must come to, by its harness and its name.
VERDICTS = {}


def replay(harness, paths):
    command = [QWICK.with_name("fuzz_replay"), harness, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [line.decode(errors="replace") for line in done.stdout.split(b"\n")[:-1]]


@pytest.mark.parametrize("harness", SEEDS)
def test_the_seeds_are_sound(harness, tmp_path):
    paths = write_seeds(harness, tmp_path)
    assert paths and replay(harness, paths) == ["accepted"] * len(paths)


@pytest.mark.parametrize("name", sorted(str(path.relative_to(FOUND)) for path in FOUND.glob("*/*")))
def test_what_was_found(name):
    (verdict,) = replay(name.split("/")[0], [FOUND / name])
    assert VERDICTS[name] in verdict
