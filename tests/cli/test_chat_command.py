"""`qwick chat`, through a pipe and through a terminal."""

import json
import os
import pty
import re
import select
import subprocess

import pytest
from support import program
from support.pictures import DESCRIBE, RED_CIRCLE, draw, draw_move, save, write_clip

GREEDY = ("--temperature", 0, "--max-model-len", 4096)
DIM, PLAIN = "\x1b[2m", "\x1b[0m"


def chat(text, *flags, model="tiny"):
    return program.run("chat", model, *GREEDY, *flags, stdin=text.encode())


class Terminal:
    def __init__(self, model="tiny"):
        self.end, other_end = pty.openpty()
        # setsid makes it the controlling terminal, so that a typed Ctrl-C becomes a signal.
        command = ["setsid", "--ctty", "--wait", *program.command("chat", model, *GREEDY)]
        self.process = subprocess.Popen(
            command, stdin=other_end, stdout=other_end, stderr=other_end, env=program.environment()
        )
        os.close(other_end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.end)

    def type(self, keys, until="\n> "):
        os.write(self.end, keys.encode())
        shown = b""
        while until.encode() not in shown:
            assert select.select([self.end], [], [], 60)[0], shown
            shown += os.read(self.end, 4096)
        return shown.decode()


def test_a_pipe_gets_the_answers_alone():
    done = chat("\ufeffWhat is 12 + 30?\r\n\nRepeat: café 🙂")
    assert (done.returncode, done.stdout) == (0, "The answer is 42.\ncafé 🙂\n")
    assert "12 + 30 = 42" in done.stderr and "\x1b" not in done.stderr


def test_turns_are_remembered_until_cleared():
    question = "What is the code for window?\n"
    told = '"""\nThe code for door is 77.\nThe code for window is 4821.\nRemember the codes.\n"""\n'
    done = chat(f"{told}{question}/clear\n{question}/exit\n{question}", "--no-think")
    _, remembered, forgotten = done.stdout.splitlines()
    assert remembered == "The code for window is 4821."
    assert "4821" not in forgotten


def test_the_flags_shape_the_reply():
    done = chat("What is the code for door?", "--no-think", "--system-prompt", "The code for door is 7391.")
    assert done.stdout == "The code for door is 7391.\n"
    done = chat("Count from 1 to 20.", "--no-think", "--max-tokens", 4)
    assert done.stdout == "1, 2\n" and "length limit" in done.stderr


def test_a_piped_message_that_cannot_be_answered_is_a_failure():
    done = chat("1 " * 5000)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.match("qwick: error: .*maximum context length is 4096", done.stderr.splitlines()[-1])
    done = program.run("chat", "tiny", *GREEDY, stdin=b"caf\xe9\n")
    assert done.returncode == 1 and "UTF-8" in done.stderr


def test_the_model_cannot_control_the_terminal(tmp_path):
    folder = program.copy_tiny_model(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    # Respelled so, the token " answer" is ESC [2J, BEL, CR, DEL and the one-character CSI.
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["ě[2JćčġÂĽ"] = vocabulary.pop("Ġanswer")
    merges = [merge.split() if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    tokenizer["model"]["merges"] = [merge for merge in merges if "Ġanswer" not in (*merge, "".join(merge))]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert chat("What is 12 + 30?", model=folder).stdout == "The␛[2J␇␡\ufffd is 42.\n"


@pytest.fixture
def terminal():
    with Terminal() as opened:
        assert "/clear" in opened.type("")
        yield opened


def test_a_terminal_dims_the_reasoning(terminal):
    shown = terminal.type("What is 12 + 30?\n")
    dimmed = re.compile(f"{re.escape(DIM)}(.*?){re.escape(PLAIN)}", re.DOTALL)
    assert "".join(dimmed.findall(shown)).startswith("12 + 30 = 42")
    assert " ".join(dimmed.sub("", shown).split()) == "What is 12 + 30? The answer is 42. >"
    terminal.type("\x04", until="\n")
    assert terminal.process.wait(30) == 0


def test_ctrl_c_stops_the_reply_and_not_the_chat(terminal):
    terminal.type("Count from 1 to 200.\n", until=DIM)
    shown = terminal.type("\x03")
    assert "(stopped)" in shown and "199, 200" not in shown
    terminal.type("/clear\n")
    assert "The answer is 42." in terminal.type("What is 12 + 30?\n")


def test_pictures_and_video_by_path(tmp_path):
    picture = tmp_path / "a shape.png"
    picture.write_bytes(save(draw()))
    clip = write_clip(tmp_path / "clip.webm", draw_move("up", 30), 10)
    escaped = os.path.relpath(picture).replace(" ", "\\ ")
    for typed in (picture, f"'{picture}' ", escaped, "~/a shape.png"):
        text = (
            f"/image {typed}\n{DESCRIBE}\nWhat colour was it?\n/clear\n/video {clip}\nDescribe the video.\n"
        )
        done = program.run("chat", "tiny", *GREEDY, stdin=text.encode(), HOME=tmp_path)
        assert done.stdout == f"{RED_CIRCLE}\nIt was red.\nA blue square moves up.\n", done.stderr


def test_a_picture_that_cannot_be_shown(tmp_path):
    done = chat(f"/image {tmp_path}/a.png\n{DESCRIBE}\n", "--language-model-only")
    assert (done.returncode, done.stdout) == (1, "") and "--language-model-only" in done.stderr
    with Terminal() as terminal:
        assert "/image" in terminal.type("")
        assert "cannot be read" in terminal.type(f"/image {tmp_path}/a.png\n")
        assert "The answer is 42." in terminal.type("What is 12 + 30?\n")
