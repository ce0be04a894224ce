"""A model's text files, as editors and shells on Windows save them."""

import pytest
from support import program
from support.apis import function_tool
from support.server import CHAT, Server, user

NAMES = sorted(path.name for path in program.TINY_MODEL.iterdir() if path.suffix in (".json", ".jinja"))
SMALL = ("--max-model-len", 1024)


def save(path, encoding):
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")


def describe(folder):
    with Server(folder, *SMALL) as server:
        prompt = server.prompt(user("é"), tools=[function_tool("read", path="string")])
        reply = server.post(CHAT, {"messages": user("What is 12 + 30?"), "temperature": 0})["choices"]
    return (
        prompt,
        reply,
        [line[9:] for line in server.log.splitlines() if "Sampling" in line or "warning" in line],
    )


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    folder = program.copy_tiny_model(tmp_path)
    for name in NAMES:
        save(folder / name, "utf-8-sig")
    assert describe(folder) == describe(program.TINY_MODEL)
    with Server(folder, *SMALL) as server:
        assert "Pictures: scaled down to 144 tokens" in server.log


@pytest.mark.parametrize("name", NAMES)
def test_utf_16_is_named(tmp_path, name):
    folder = program.copy_tiny_model(tmp_path)
    save(folder / name, "utf-16")
    if "preprocessor" in name or "template" in name:  # these cost only the pictures, or the chats
        with Server(folder, *SMALL) as server:
            log = server.log
    else:
        done = program.run("serve", folder, "--port", 0, *SMALL)
        assert done.returncode == 1
        log = done.stderr
    assert f"{name} is in UTF-16" in log
