"""Several ranks on this machine."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from support.program import DEVICE, QWICK
from support.server import Server

MODULES = ["libqwick_mpi.so", *(["libqwick_nccl.so"] if DEVICE == "cuda" else [])]
needs_mpi = pytest.mark.skipif(
    shutil.which("mpirun") is None or not all((QWICK.parent / name).exists() for name in MODULES),
    reason="it needs mpirun, and a build with MPI and, for a GPU, NCCL",
)
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none"]
ON_LOOPBACK = ["env", f"LD_PRELOAD={QWICK.parent}/libqwick_loopback.so"]
OWN_HOST = str(Path(__file__).with_name("own_host.sh"))
WITH_OWN_HOSTS = {"OMPI_MCA_orte_fork_agent": OWN_HOST}  # for an mpirun that qwick starts
ON_THIS_MACHINE = {"plm_rsh_agent": "false", "btl": "self,vader"}


def mca(settings: dict[str, object]) -> list[str]:
    always = {"pml": "ob1", "mpi_yield_when_idle": 1, "orte_fork_agent": OWN_HOST}
    return [word for name, value in (always | settings).items() for word in ("--mca", name, str(value))]


def under_mpirun(command: list[str], count: int) -> list[str]:
    return [*ON_LOOPBACK, *MPIRUN, *mca(ON_THIS_MACHINE), "-np", str(count), *command]


def serve_ranks(count: int, *arguments: object, **variables: object) -> Server:
    return Server(*arguments, "--tensor-parallel-size", count, **WITH_OWN_HOSTS, **variables)


def descendants(pid: int) -> list[int]:
    """Parents before their children."""
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(_stat(int(folder.name))[1]) == pid:
                children.append(int(folder.name))
    return [each for child in children for each in (child, *descendants(child))]


def ranks_of(pid: int) -> list[int]:
    """The processes of the ranks that `pid` has started, in their order."""
    found = {}
    for each in descendants(pid):
        for entry in Path(f"/proc/{each}/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"OMPI_COMM_WORLD_RANK="):
                found[int(entry.partition(b"=")[2])] = each
    return [found[rank] for rank in range(len(found))]


def is_running(pid: int) -> bool:
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
