"""SmolLM2 from the real hub, or whatever HF_ENDPOINT names."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest
from support.program import QWICK

PROBE = QWICK.with_name("checkpoint_probe")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def test_a_real_download_is_resumed_and_whole(tmp_path):
    def find():
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
        return subprocess.run([PROBE, "find", MODEL], env=environment, capture_output=True, text=True)

    first = find()
    if first.returncode == 2 and ("config.json" in first.stderr or "HF_HUB_OFFLINE" in first.stderr):
        pytest.skip(first.stderr)
    assert first.returncode == 0, first.stderr
    weights = Path(first.stdout.splitlines()[-1], "model.safetensors")
    blob = weights.resolve()
    os.truncate(blob, blob.stat().st_size - 1_000_000)
    blob.rename(f"{blob}.incomplete")
    assert "Downloading 1.0 MB" in find().stdout
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == blob.name
    blob.unlink()
