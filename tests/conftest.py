"""Fixtures for any test folder. This file also puts tests/ on the path, for `support`."""

from collections.abc import Iterator
from typing import Any

import pytest
from support.apis import API_NAMES, Api
from support.server import Server


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    """The tiny model, with a cache small enough to share a GPU with the servers that single tests start."""
    with Server("tiny", "--max-num-seqs", 32, "--kv-cache-memory-bytes", "512M") as running:
        yield running


@pytest.fixture(scope="session")
def client(server: Server) -> Iterator[Any]:
    """The `openai` client for `server`."""
    with server.client() as opened:
        yield opened


@pytest.fixture(
    scope="session",
    params=[(name, streams) for name in API_NAMES for streams in (False, True)],
    ids=lambda way: way[0] + ("-streamed" if way[1] else ""),
)
def api(server: Server, request: pytest.FixtureRequest) -> Iterator[Api]:
    """Each chat API of `server`, whole and streamed."""
    with Api(server, *request.param) as opened:
        yield opened
