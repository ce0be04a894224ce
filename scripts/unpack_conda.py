"""Unpacks a pinned conda-forge package: unpack_conda.py FOLDER PLATFORM/NAME-VERSION-BUILD SHA256"""

import asyncio
import hashlib
import sys
import tempfile
from pathlib import Path

from rattler import Client, Gateway, Subdir
from rattler.package_streaming import download_bytes, extract


async def download(package: str, sha256: str) -> bytes:
    platform, stem = package.split("/")
    name, version, build = stem.rsplit("-", 2)
    found = await Gateway().query(
        ["conda-forge"], [Subdir(platform)], [f"{name} =={version} {build}"], recursive=False
    )
    urls = [record.url for records in found for record in records if record.file_name == f"{stem}.conda"]
    if not urls:
        sys.exit(f"conda-forge has no {package}")
    archive = await download_bytes(Client(), urls[0])
    # Rattler's own check lets a wrong hash through.
    if (actual := hashlib.sha256(archive).hexdigest()) != sha256:
        sys.exit(f"{package} has the SHA-256 {actual}, not the pinned {sha256}")
    return archive


def main() -> None:
    folder, package, sha256 = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only once it is whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive, unpacked = Path(scratch, "package.conda"), Path(scratch, "unpacked")
        archive.write_bytes(asyncio.run(download(package, sha256)))
        extract(archive, unpacked)
        if not folder.exists():
            unpacked.rename(folder)


if __name__ == "__main__":
    main()
