"""A fuzzer gets far only from seeds that its parser accepts."""

import subprocess

import pytest
from seeds import SEEDS, write_seeds
from support.program import QWICK, ROOT


@pytest.mark.parametrize("harness", SEEDS)
def test_the_seeds_are_accepted(harness, tmp_path):
    paths = write_seeds(harness, tmp_path)
    command = [QWICK.with_name("fuzz_replay"), harness, *paths]
    verdicts = subprocess.check_output(command, cwd=ROOT, timeout=120, text=True).splitlines()
    assert paths and verdicts == ["accepted"] * len(paths)
