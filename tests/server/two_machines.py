"""Serves the tiny model from two network namespaces. test_ranks.py runs this in the first, which is new."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.program import TINY_MODEL, tiny_cases
from support.ranks import MPIRUN, is_running, mca, ranks_of
from support.server import CHAT, Server

ADDRESSES = "10.77.0.1", "10.77.0.2"
SUBNET = "10.77.0.0/24"


def namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def connect(second):
    """Joins the namespaces by a cable, and gives each a host name."""
    while namespace(second) == namespace("self"):
        time.sleep(0.01)
    subprocess.run(f"ip link add one type veth peer name two netns {second}".split(), check=True)
    for pid, name, address in zip((os.getpid(), second), ("one", "two"), ADDRESSES, strict=True):
        script = f"hostname {name}; ip address add {address}/24 dev {name}; ip link set {name} up"
        script += "; ip link set lo up"
        subprocess.run(["nsenter", "--target", str(pid), "--net", "--uts", "sh", "-ec", script], check=True)


def serve(second, folder):
    agent = folder / "enter"  # stands in for ssh
    agent.write_text(f'#!/bin/sh\nshift\nexec nsenter --target {second} --net --uts sh -c "$*"\n')
    agent.chmod(0o700)
    settings = {"plm_rsh_agent": agent, "btl": "self,tcp"}
    settings |= {"btl_tcp_if_include": SUBNET, "oob_tcp_if_include": SUBNET}
    launcher = [
        *MPIRUN,
        *mca(settings),
        "--leave-session-attached",
        "--host",
        ",".join(ADDRESSES),
        "-np",
        "2",
    ]
    return Server(TINY_MODEL, "--threads", 1, launcher=launcher)


def check(second, folder):
    connect(second)
    server = serve(second, folder)
    try:
        ranks = ranks_of(server.process.pid)
        assert [namespace(pid) for pid in ranks] == [namespace("self"), namespace(second)]
        for case in {case["kind"]: case for case in tiny_cases()}.values():
            reply = server.post(CHAT, case["request"] | {"return_token_ids": True})
            assert reply["choices"][0]["token_ids"] == case["output_ids"], case["kind"]
        os.kill(ranks[1], signal.SIGKILL)
        assert server.process.wait(10) != 0
        assert not is_running(ranks[0])
    finally:
        server.process.terminate()
        server.wait()


if __name__ == "__main__":
    with subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE) as holder:
        check(holder.pid, Path(sys.argv[1]))
