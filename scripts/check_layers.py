"""Checks that each folder of src/ includes only those before it, and that devices stay in their back ends."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

BACK_ENDS = ("backend/cpu/", "backend/cuda/")
KERNELS = (*BACK_ENDS, "media/filter_kernels.cc")
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
DEVICE_HEADER = re.compile(
    r"hwy/|\w*intrin\.h|arm_(neon|sve)|cuda|cublas|cudnn|cub/|cute/|cutlass/|thrust/|flashinfer/"
    r"|cooperative_groups|mma\.h|nccl"
)


def fault(folders: list[str], source: str, header: str, is_quoted: bool) -> str | None:
    own, other = source.split("/")[0], header.split("/")[0]
    if DEVICE_HEADER.match(header):
        return None if source.startswith(KERNELS) else "only kernels may use SIMD or CUDA"
    if ".." in header or (is_quoted and other not in folders):
        return "name it by its path in src/"
    if other in folders[folders.index(own) + 1 :]:
        return f"{other} comes after {own}"
    if header.startswith(BACK_ENDS) and own != "backend":
        return "use backend/backend.h"
    return None


def find_faults(root: Path) -> Iterator[str]:
    (listed,) = re.findall(r"set\(QWICK_FOLDERS ([^)]*)\)", (root / "CMakeLists.txt").read_text())
    folders = listed.split()
    for path in sorted((root / "src").rglob("*")):
        if path.suffix not in (".h", ".cc", ".cuh", ".cu"):
            continue
        source = path.relative_to(root / "src").as_posix()
        if source.split("/")[0] not in folders:
            yield f"src/{source}: its folder is not in QWICK_FOLDERS"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            found = INCLUDE.match(line)
            if found and (reason := fault(folders, source, found[2], found[1] == '"')):
                yield f"src/{source}:{number}: includes {found[2]}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]))) or None)
