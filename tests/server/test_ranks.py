"""`qwick serve` as several ranks. On a GPU, two ranks share the card."""

import http.client
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import program
from support.program import DEVICE, QWICK, ROOT, SANITIZER_OPTIONS, TINY_MODEL, tiny_cases
from support.ranks import (
    ON_LOOPBACK,
    WITH_OWN_HOSTS,
    cpu_seconds,
    descendants,
    is_running,
    needs_mpi,
    ranks_of,
    serve_ranks,
    under_mpirun,
)
from support.server import CHAT, COMPLETIONS, Server, user

pytestmark = needs_mpi
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")

GGUF = ROOT / "tiny-model/gguf/tiny-IQ2_M.gguf"
SMALL = ["--max-num-seqs", 96, "--max-num-batched-tokens", 2048, "--max-model-len", 32768]
SMALL += ["--kv-cache-memory-bytes", "512M", "--max-picture-tokens", 144]
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
PLAIN = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


def wrong_cases(server):
    """All at once. The prompts are cached first, as running replies would make their chunks very short."""

    def is_right(case):
        reply = server.post(CHAT, case["request"] | {"return_token_ids": True})
        return reply["choices"][0]["token_ids"] == case["output_ids"]

    cases = tiny_cases()
    assert len(cases) == 87
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: server.post(CHAT, case["request"] | {"max_tokens": 1}), cases))
        return [index for index, right in enumerate(pool.map(is_right, cases)) if not right]


def ask(server, messages, **fields):
    reply = server.post(CHAT, PLAIN | {"messages": messages} | fields)
    return reply["choices"][0]["message"]["content"], reply["usage"]


@pytest.fixture(scope="module")
def pair():
    with serve_ranks(2, TINY_MODEL, *SMALL, *DRAFTS) as running:
        yield running


def test_every_case_with_its_tools_and_pictures(pair):
    assert "Ranks: 2, with a slice of every expert" in pair.log
    assert wrong_cases(pair) == []


def test_drafts_are_accepted(pair):
    text, usage = ask(pair, user("Count from 1 to 12."))
    assert text == ", ".join(map(str, range(1, 13)))
    drafts = usage["completion_tokens_details"]
    assert drafts["accepted_prediction_tokens"] > 3 * drafts["rejected_prediction_tokens"]


def test_a_second_turn_is_resumed(pair):
    messages = user("The code for window is 4821.")
    reply, first = ask(pair, messages)
    messages += [{"role": "assistant", "content": reply}, *user("What is the code for window?")]
    reply, second = ask(pair, messages)
    assert reply == "The code for window is 4821."
    assert second["prompt_tokens_details"]["cached_tokens"] > first["prompt_tokens"] / 2


def test_all_ranks_go_on_from_what_a_grammar_or_a_bias_made_rank_0_draw(pair):
    """A prompt gives every rank the same tokens, so its scores show whether they had them in the reply."""
    prompt = pair.post("/tokenize", PLAIN | {"messages": user("What is 12 + 30?")})["tokens"]
    common = {"logprobs": 0, "return_token_ids": True}
    for fields in (
        {"structured_outputs": {"regex": "Count: 7, 8, [0-9]"}},
        {
            "logit_bias": {"500": 40},
            "frequency_penalty": 2,
            "temperature": 1.5,
            "seed": 1,
            "ignore_eos": True,
        },
    ):
        (drawn,) = pair.post(COMPLETIONS, common | {"prompt": prompt, "max_tokens": 8} | fields)["choices"]
        echo = {"prompt": prompt + drawn["token_ids"], "echo": True, "max_tokens": 1}
        (scored,) = pair.post(COMPLETIONS, common | echo)["choices"]
        logprobs = drawn["logprobs"]["token_logprobs"]
        assert min(logprobs) < -5
        assert logprobs == pytest.approx(scored["logprobs"]["token_logprobs"][len(prompt) : -1], abs=0.56)


@pytest.mark.skipif(shutil.which("ss") is None, reason="it needs iproute2")
def test_no_port_is_open_to_other_machines(pair):
    ours = [f"pid={pid}," for pid in descendants(pair.process.pid)]
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    hosts = [line.split()[3].rpartition(":")[0] for line in lines if any(mark in line for mark in ours)]
    assert len(hosts) > 1
    assert set(hosts) <= {"127.0.0.1", "[::1]"}


@on_cpu
@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.2"])
def test_the_launcher_gets_loopback_whichever_address_it_asks_for(address):
    """Open MPI 4 asks for all interfaces at once, and 5 for each by its address."""
    script = f"import socket; s = socket.socket(); s.bind(('{address}', 0)); print(s.getsockname()[0])"
    assert run([*ON_LOOPBACK, sys.executable, "-c", script]).stdout == "127.0.0.1\n"


def test_idle_ranks_leave_their_cores_alone(pair):
    ranks = ranks_of(pair.process.pid)
    before = sum(map(cpu_seconds, ranks))
    time.sleep(1)
    assert sum(map(cpu_seconds, ranks)) - before < 0.3


def test_whole_experts_with_an_fp8_cache():
    with serve_ranks(2, TINY_MODEL, *SMALL, "--enable-expert-parallel", "--kv-cache-dtype", "fp8") as server:
        assert "Ranks: 2, with whole experts" in server.log
        assert wrong_cases(server) == []


def test_a_gguf_file():
    with serve_ranks(2, GGUF, *SMALL) as server:
        assert wrong_cases(server) == [55]  # as with one rank


@on_cpu
def test_a_rank_holds_only_its_share():
    sizes = {"num_hidden_layers": 4, "num_experts": 16, "vocab_size": 4096}
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--hf-overrides", json.dumps(sizes)]
    flags = [ROOT / "tests/data/models/Qwen3-Coder-Next", *flags, "--max-num-seqs", 1, "--max-model-len", 64]

    def most_resident(pid):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024

    # Four layers of experts and mixers, and the head; then the embedding, the routers and one KV head.
    shared = 2 * 2048 * (4 * 17 * 3 * 512 + 3 * (12352 + 4096) + 8192 + 4096 + 4096)
    replicated = 2 * 2048 * (4096 + 4 * 17 + 512)
    program_bytes = math.inf if SANITIZER_OPTIONS else 80e6
    with serve_ranks(4, *flags) as server:
        server.post(COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": 2})
        for pid in ranks_of(server.process.pid):
            assert shared / 4 < most_resident(pid) < shared / 4 + replicated + program_bytes


def open_endless_reply(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
    body = {"prompt": "Once", "max_tokens": 30000, "ignore_eos": True, "stream": True}
    connection.request("POST", COMPLETIONS, json.dumps(body))
    response = connection.getresponse()
    assert response.readline().startswith(b"data: ")
    return response


@pytest.mark.parametrize("victim", ["rank 1", "rank 0", "mpirun", "parent"])
def test_killing_any_process_ends_them_all(victim, tmp_path):
    leftovers = {"OMPI_MCA_btl_vader_backing_directory": tmp_path, "OMPI_MCA_orte_tmpdir_base": tmp_path}
    server = serve_ranks(2, TINY_MODEL, *SMALL, "--no-speculation", **leftovers)
    try:
        ranks, everyone = ranks_of(server.process.pid), descendants(server.process.pid)
        pids = {"rank 0": ranks[0], "rank 1": ranks[1], "mpirun": everyone[0], "parent": server.process.pid}
        with open_endless_reply(server) as response:
            deadline = time.monotonic() + 10
            os.kill(pids[victim], signal.SIGKILL)
            if victim in ("rank 0", "mpirun"):
                with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                    response.read()
            else:
                assert b'data: {"error"' in response.read()
        assert server.process.wait(10) != 0
        while any(map(is_running, everyone)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert time.monotonic() < deadline
    finally:
        server.process.kill()
        server.wait()
    assert ("a rank was ended by signal 9" in server.log) == victim.startswith("rank")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signals_stop_it_as_they_do_one_rank(stop):
    server = serve_ranks(2, TINY_MODEL, *SMALL, "--shutdown-timeout", 1)
    with server, open_endless_reply(server) as response:
        server.process.send_signal(stop)
        assert b"shutting down" in response.read()
        assert server.process.wait(10) == 0
    assert ("Draining" in server.log) == (stop == signal.SIGTERM)


@on_cpu
@pytest.mark.parametrize("seconds", [0.01, 0.05, 0.15])
def test_sigterm_is_not_lost_while_the_ranks_start(seconds):
    command = program.command("serve", TINY_MODEL, "--port", 0, "-tp", 2)
    variables = program.environment(**WITH_OWN_HOSTS)
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        time.sleep(seconds)
        process.terminate()
        try:
            process.communicate(timeout=10)  # until no process holds the pipe
        finally:
            process.kill()


def test_sigusr1_drains_the_ranks_of_another_launcher():
    server = Server(TINY_MODEL, *SMALL, launcher=under_mpirun([], 2))
    server.process.send_signal(signal.SIGUSR1)
    assert server.wait() == 0


def only_error(done):
    assert done.returncode == 1, done.stderr
    (error,) = re.findall("qwick: error: (.*)", done.stderr)
    return error


@on_cpu
@pytest.mark.parametrize(
    ("size", "cause"), [(4, "its 2 attention heads cannot be shared evenly"), (3, "must be 1, 2, 4 or 8")]
)
def test_a_size_that_does_not_fit_the_model_is_refused(size, cause):
    error = only_error(program.run("serve", TINY_MODEL, "--port", 0, "-tp", size, **WITH_OWN_HOSTS))
    assert cause in error
    assert error.endswith("Use 1 or 2")


@pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
def test_more_ranks_than_cards_are_refused():
    done = program.run("serve", TINY_MODEL, "--port", 0, "--tensor-parallel-size", 2, CUDA_VISIBLE_DEVICES=0)
    assert only_error(done).endswith("they have 1 in all. Use 1")


def run(command):
    return subprocess.run(command, env=program.environment(), capture_output=True, text=True, timeout=60)


@on_cpu
def test_a_size_other_than_that_of_mpirun_is_refused():
    command = program.command("serve", TINY_MODEL, "--port", 0, "--tensor-parallel-size", 4)
    assert only_error(run(under_mpirun(command, 2))) == "--tensor-parallel-size is 4, but MPI has 2 ranks"


@on_cpu
@pytest.mark.parametrize("flags", [["--yarn-factor", "2"], ["--quantization", "w8a8"]])
def test_ranks_with_different_models_are_refused(flags):
    command = program.command("serve", TINY_MODEL, "--port", 0)
    done = run([*under_mpirun(command, 1), ":", "-np", "1", *command, *flags])
    assert only_error(done).startswith("rank 1 has another model than rank 0")


@on_cpu
def test_a_failure_of_mpirun_itself_is_not_taken_for_a_signal(tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\nexit 213\n")
    (tmp_path / "mpirun").chmod(0o700)
    done = program.run("serve", TINY_MODEL, "-tp", 2, PATH=tmp_path)
    assert only_error(done) == "mpirun failed with status 213"


@on_cpu
def test_one_rank_needs_no_mpi(tmp_path):
    """The copy of the program has no module beside it."""
    with Server(TINY_MODEL) as server:
        assert not re.search(
            r"(lib|_)(mpi|nccl)\.so",
            Path(f"/proc/{server.process.pid}/maps").read_text().replace(str(ROOT), ""),
        )
    alone = shutil.copy(QWICK, tmp_path)
    shutil.copy(QWICK.with_name("libqwick.so"), tmp_path)
    assert "libopenmpi-dev" in only_error(run([alone, "serve", TINY_MODEL, "--tensor-parallel-size", "2"]))


@on_cpu
def test_two_network_namespaces(tmp_path):
    unshare = ["unshare", "--net", "--uts"]
    if not shutil.which("ip") or run([*unshare, "ip", "link", "add", "type", "veth"]).returncode != 0:
        pytest.skip("it needs iproute2, and the right to make network namespaces")
    script = Path(__file__).with_name("two_machines.py")
    variables = program.environment(PYTHONPATH=ROOT / "tests")
    subprocess.run([*unshare, sys.executable, script, tmp_path], env=variables, check=True, timeout=180)
