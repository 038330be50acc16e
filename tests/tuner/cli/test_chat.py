"""`spectune chat`, through a pipe and on a terminal."""

import os
import pty
import re
import select
import subprocess

import psutil
import pytest
from rich.console import Console

from spectune.tuner.cli.chat.display import AnswerDisplay
from spectune.tuner.cli.chat.session import Answer
from support import chat, vision
from support.daemon import (
    HEAR_CTRL_C,
    SPECTUNE,
    TAKE_TERMINAL,
    environment,
    eventually,
    spectune,
    spectune_after,
)
from support.faults import FAULTY
from support.scripted import ScriptedModel

SCRIPT = ["<think>", "Let me see.", "</think>", "It is ", "**bold** <b>", "\x1b[2J."]
SAID = "It is **bold** <b>\x1b[2J."


class Terminal:
    def __init__(self, folder, *flags):
        self._ours, theirs = pty.openpty()
        self._shown = ""
        command = spectune_after(TAKE_TERMINAL, HEAR_CTRL_C)
        self.process = subprocess.Popen(
            [*command, "chat", "--state-dir", folder, *map(str, flags)],
            stdin=theirs,
            env=environment({"TERM": "xterm", "COLUMNS": 200, "PROMPT_TOOLKIT_NO_CPR": 1}),
        )

    def type(self, text):
        os.write(self._ours, text.encode())

    def read_until(self, words):
        """Returns what was shown up to those words, since the last call."""

        def has_come():
            if select.select([self._ours], [], [], 0)[0]:
                self._shown += os.read(self._ours, 2**16).decode(errors="replace")
            return words in self._shown

        eventually(has_come)
        before, _, self._shown = self._shown.partition(words)
        return before

    def send(self, text):
        self.read_until("\x1b[?2004h")  # The prompt has begun to take keys.
        self.type(text)


@pytest.fixture
def terminal(tmp_path):
    opened = []

    def open_one(*flags):
        opened.append(Terminal(tmp_path, *flags))
        return opened[-1]

    yield open_one
    for each in opened:
        each.process.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model.gguf"
    return ScriptedModel(path, {"text": SCRIPT}, chat.THINKING).path


def test_piped_input_gives_only_the_answer(model, tmp_path):
    ended = spectune("chat", "-m", model, "--state-dir", tmp_path, input="w1\n")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, f"{SAID}\n", "")


def test_it_sends_its_flags_and_its_key_to_a_running_daemon(serve, tiny_model):
    daemon = serve("-m", tiny_model, "--api-key", "k")
    daemon.http.headers["X-Api-Key"] = "k"
    flags = ["--url", daemon.url, "--temp", 0, "-n", 7, "--system", "w2", "-p", "w3"]
    assert "needs an API key" in spectune("chat", *flags, input="w1").stderr
    messages = [{"role": "system", "content": "w2"}, {"role": "user", "content": "w3\n\nw1"}]
    wanted = daemon.chat(messages, max_tokens=7)["choices"][0]["message"]["content"]
    ended = subprocess.run(
        [*SPECTUNE, "chat", *map(str, flags), "--api-key", "k"], input=b"w1", capture_output=True
    )
    assert ended.stdout.decode() == f"{wanted}\n"


@pytest.mark.parametrize(
    ("flags", "text", "code", "words"),
    [
        (["-m", "/no/such.gguf"], "w1", 78, "Could not read the model"),
        (["--url", "127.0.0.1:1"], "w1", 1, "Could not reach"),
        (["--url", "127.0.0.1:1"], " \n", 78, "nothing to ask"),
    ],
)
def test_a_fault_is_one_plain_line(flags, text, code, words):
    ended = spectune("chat", *flags, input=text)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (code, "", 1)
    assert words in ended.stderr


def test_a_conversation_shows_thinking_markdown_and_speed_and_remembers(
    terminal, serve, model, tmp_path
):
    daemon = serve("-m", model)
    screen = terminal("--url", daemon.url)
    screen.send("w1\x1b\rw2\r")
    shown = screen.read_until("the speed with no draft")
    assert re.search(r"Thinking.*Let me see\..*It is \x1b\[1mbold\x1b\[0m <b>\[2J", shown, re.S)
    assert "\x1b[2J" not in shown
    screen.send("\x1b[A\r")
    screen.read_until("the speed with no draft")
    screen.send("/clear\r")
    screen.send("w1\x1b\rw2\r")
    screen.read_until("the speed with no draft")
    screen.send("\x04")
    assert screen.process.wait(60) == 0
    first, second, cleared = (line["prompt_tokens"] for line in daemon.events("request finished"))
    assert first == cleared < second / 2
    assert (tmp_path / "chat-history").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_stops_the_answer_and_not_the_chat(terminal, serve, tiny_model, tmp_path):
    daemon = serve("-m", tiny_model, command=FAULTY)
    (tmp_path / "slow-steps").touch()
    screen = terminal("--url", daemon.url, "--ignore-eos")
    screen.send("w1\r")
    eventually(lambda: daemon.metric("generation_tokens_total") > 5)
    screen.type("\x03")
    screen.read_until("Stopped.")
    eventually(lambda: daemon.metric("requests_total", outcome="cancelled"))
    screen.send("/exit\r")
    assert screen.process.wait(60) == 0


def test_its_own_daemon_sees_a_picture_and_ends_even_if_the_chat_is_killed(terminal, tmp_path):
    model, projector = vision.write_pair(tmp_path)
    vision.picture(0).save(tmp_path / "my cat.png")
    screen = terminal("-m", model, "-mm", projector, "-n", 3)
    screen.send(f"/image {model}\r")
    screen.send("w1\r")
    screen.read_until("none of the formats")
    screen.send(f"/image '{tmp_path}/my cat.png'\r")
    screen.send("w1\r")
    screen.read_until("cut short")
    (daemon,) = psutil.Process(screen.process.pid).children()
    screen.process.kill()
    eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)


def test_markdown_looks_the_same_however_it_is_cut_up():
    text = "# Title\n\nOne\ntwo\n\n1. a\n\n2. b\n\n```py\nx\n\ny\n```\n\n|a|b|\n|-|-|\n|1|2|\n\nEnd"

    def words_shown(piece_size):
        console = Console(width=40)
        answer = Answer()
        with console.capture() as capture, AnswerDisplay(console, answer) as display:
            for start in range(0, len(text), piece_size):
                answer.text += text[start : start + piece_size]
                display.update()
        return capture.get().split()

    assert words_shown(1) == words_shown(7) == words_shown(len(text))
    assert "|a|b|" not in words_shown(1)
