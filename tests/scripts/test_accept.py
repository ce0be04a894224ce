"""The acceptance checks, rehearsed with two ranks on the tiny model's own word problems."""

import json
import re
import subprocess
import sys

from support import program
from support.problems import read_lines, write_word_problems
from support.ranks import WITH_OWN_HOSTS, needs_mpi

pytestmark = needs_mpi


def accept(check, test, *flags):
    """The exit status, and whether each figure passed."""
    train = write_word_problems(test.with_name("train.jsonl"), 20)
    small = ["--device", program.DEVICE, "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"]
    done = subprocess.run(
        [
            sys.executable,
            program.ROOT / "scripts" / "accept.py",
            check,
            test,
            train,
            "-tp",
            "2",
            *small,
            *flags,
        ],
        env=program.environment(**WITH_OWN_HOSTS),
        stdout=subprocess.PIPE,
        text=True,
        timeout=300,
    )
    verdicts = re.findall(r"(?m)^(passed|FAILED)  (.{20})", done.stdout)
    return done.returncode, {name.strip(): verdict == "passed" for verdict, name in verdicts}


def test_the_check_of_coder_next_passes(tmp_path):
    status, passed = accept(
        "coder-next", write_word_problems(tmp_path / "test.jsonl", 200), "--model", "tiny"
    )
    is_fast = passed.pop("One request, tok/s")  # which depends on the machine
    assert passed == {"Problems": True, "Flexible score": True, "Drafts accepted": True}
    assert status == (0 if is_fast else 1)


def test_the_check_of_the_35b_has_a_bound_for_each_score_and_wants_all_problems(tmp_path):
    test = write_word_problems(tmp_path / "test.jsonl", 23)
    problems = read_lines(test)
    for problem in problems[:6]:  # 17 of 23 is 0.739
        problem["answer"] += "0"
    test.write_text(json.dumps(problems))
    wanted = {"Problems": False, "Flexible score": False, "Strict score": True}
    assert accept("qwen3.5", test, "--model", "tiny") == (1, wanted)


def test_a_server_that_does_not_start_fails_the_check(tmp_path):
    assert accept("qwen3.5", write_word_problems(tmp_path / "test.jsonl", 1), "--model", tmp_path) == (1, {})
