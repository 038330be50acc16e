"""`status`, `freeze`, `unfreeze`, `reset` and `completion`."""

import json
import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest

from spectune.runtime.errors import SpectuneError
from spectune.tuner.cli import client
from spectune.tuner.cli.status_display import verdict
from spectune.tuner.config import Config
from spectune.tuner.telemetry.status import Speed, Status
from support.commands import invoke
from support.daemon import (
    HEAR_CTRL_C,
    SPECTUNE,
    Daemon,
    environment,
    eventually,
    free_port,
    spectune,
    spectune_after,
)

KEY = "open-sesame"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("control")
    (target := folder / "[red]target.gguf").write_bytes(tiny_model.read_bytes())
    started = Daemon(folder, "-m", target, "-md", tiny_model, "-t", 1, "--api-key", KEY)
    started.http.headers["Authorization"] = f"Bearer {KEY}"
    yield started
    started.kill()


@pytest.fixture
def run(daemon):
    daemon.complete("a", max_tokens=60, ignore_eos=True)

    def run(*words):
        ended = invoke(*words, "--url", daemon.url, SPECTUNE_API_KEY=KEY, COLUMNS="100")
        assert ended.exit_code == 0, ended.exception
        return ended.stdout

    return run


def test_status_shows_the_models_the_leader_and_the_gain(run):
    status, text = json.loads(run("status", "--json")), run("status")
    assert "[red]target.gguf" in text
    assert f"{status['regimes']['greedy']['leader']} for greedy requests" in text
    assert f"{status['speed']['speedup']:.2f}× target-only" in text
    assert all(each["name"] in text for each in status["drafters"])


def test_freeze_unfreeze_and_reset_reach_the_tuner(run, daemon):
    def status():
        return daemon.http.get("/status").json()

    assert status()["regimes"]["greedy"]["leader"] in run("freeze")
    assert (status()["is_frozen"], "frozen" in run("status")) == (True, True)
    run("unfreeze")
    assert (status()["is_frozen"], status()["regimes"]["greedy"]["steps"] > 0) == (False, True)
    run("reset")
    assert status()["regimes"]["greedy"]["steps"] == 0
    assert run("status").startswith("Nothing has been served yet. Try `spectune chat`")


@pytest.mark.parametrize(
    ("speedup", "finding", "step"),
    [
        (1.8, "is helping: 1.80×", "nothing to do"),
        (1.0, "makes little difference", "nothing to do"),
        (0.7, "is slowing this text down: 0.70×", "spectune reset"),
    ],
)
def test_status_begins_with_whether_it_helps_and_what_to_do(daemon, speedup, finding, step):
    status = Status.model_validate_json(daemon.http.get("/status").text)
    speed = Speed(speedup=speedup, tokens_per_second=10)
    said = verdict(status.model_copy(update={"recent_speed": speed, "head_advice": None}))
    assert said.startswith(f"Speculation {finding}")
    assert step in said


def test_reset_asks_a_person_first(run, daemon):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    ended = spectune("reset", "--url", daemon.url, "--api-key", KEY, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert (ended.returncode, "Forget all" in ended.stderr) == (1, True)
    assert json.loads(run("status", "--json"))["regimes"]["greedy"]["steps"] > 0


def test_a_watch_redraws_a_terminal_until_it_is_interrupted(daemon):
    screen, terminal = pty.openpty()
    flags = ["--watch", "--interval", "0.05", "--url", daemon.url]
    command = [*spectune_after(HEAR_CTRL_C), "status", *flags]
    variables = environment({"LLAMA_API_KEY": KEY, "TERM": "xterm", "TTY_INTERACTIVE": 1})
    drawn = bytearray()

    def read():
        while select.select([screen], [], [], 0)[0]:
            drawn.extend(os.read(screen, 2**16))
        return drawn

    watch = subprocess.Popen(command, stdout=terminal, env=variables)
    try:
        eventually(lambda: read().count(b"slots busy") > 2)
        watch.send_signal(signal.SIGINT)
        eventually(lambda: read() and watch.poll() is not None)
    finally:
        watch.kill()
        os.close(screen)
        os.close(terminal)
    assert (watch.returncode, b"\x1b[2K" in drawn) == (0, True)


def test_a_watch_outlives_the_daemon(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-t", 1)
    command = [*SPECTUNE, "status", "-w", "--json", "--interval", "0.05", "--url", daemon.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as watch:
        try:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
            daemon.kill()
            assert all("Could not reach" in watch.stderr.readline() for _ in range(2))
        finally:
            watch.kill()
    assert first["uptime_seconds"] < second["uptime_seconds"]


@pytest.mark.parametrize("command", ["status", "freeze", "unfreeze", "reset", "best"])
def test_each_says_what_stands_between_it_and_the_daemon(daemon, command):
    for words, message in [
        (["--url", daemon.url], "needs an API key"),
        (["--url", daemon.url, "--api-key", "hunter2"], "does not know that API key"),
        (["--url", f"{daemon.url}/elsewhere", "--api-key", KEY], "Is it a spectune daemon"),
        (["--url", f"me:hunter2@127.0.0.1:{free_port()}"], "Could not reach a daemon at 127"),
        (["--url", "127.0.0.1:port"], "Could not reach"),
    ]:
        error = invoke(command, *words).exception
        assert isinstance(error, SpectuneError)
        assert (message in str(error), "hunter2" in str(error)) == (True, False), error


def test_the_daemons_own_file_is_enough_to_reach_it(daemon, tmp_path):
    (tmp_path / "keys").write_text(f"{KEY}\n")
    settings = f"port = {daemon.http.base_url.port}\napi_key_file = 'keys'"
    (tmp_path / "config.toml").write_text(settings)
    proxy = f"http://127.0.0.1:{free_port()}"
    ended = invoke("status", "--config", tmp_path / "config.toml", http_proxy=proxy, no_proxy="")
    assert "slots busy" in ended.stdout


def test_a_person_beside_the_service_needs_no_flags(run, daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "SERVICE_DIR", tmp_path)
    (tmp_path / "config.toml").write_text(f"port = {daemon.http.base_url.port}")
    home = {"STATE_DIRECTORY": str(tmp_path)}
    assert "needs an API key" in str(invoke("best", **home).exception)
    assert "Best fixed setting" in invoke("best", SPECTUNE_API_KEY=KEY, **home).stdout
    (tmp_path / "api-key").write_text(KEY)
    assert "slots busy" in invoke("status").stdout
    assert client.Client.find(daemon.url, Config()).key is None


@pytest.mark.parametrize(
    ("host", "url"),
    [("0.0.0.0", "http://127.0.0.1:7"), ("::", "http://[::1]:7"), ("box", "http://box:7")],
)
def test_a_listening_address_becomes_one_to_call(host, url):
    assert client.Client.find(None, Config(host=host, port=7)).url == url


def complete(line):
    words = {"COMP_WORDS": line, "COMP_CWORD": line.count(" ")}
    return spectune(env={"_SPECTUNE_COMPLETE": "bash_complete", **words}).stdout.split()


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("spectune unf", ["plain,unfreeze"]),
        ("spectune serve --ctx-size-", ["plain,--ctx-size-draft"]),
        ("spectune serve -md mod", ["file,mod"]),
        ("spectune serve --state-dir s", ["dir,s"]),
        ("spectune -m x.gguf -fa o", ["plain,on", "plain,off"]),
        ("spectune best --format t", ["plain,table", "plain,toml"]),
    ],
)
def test_commands_flags_files_and_choices_are_completed(line, offers):
    assert complete(line) == offers


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_a_script(shell):
    assert f"_SPECTUNE_COMPLETE={shell}_complete" in invoke("completion", shell).stdout


def test_bash_completes_with_the_script(program):
    script = """
        eval "$(spectune completion bash)"
        COMP_WORDS=(spectune serve --log-format j) COMP_CWORD=3
        _spectune_completion spectune
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(SPECTUNE[0]).parent}{os.pathsep}{os.environ['PATH']}"
    command = [program("bash"), "-c", script]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment({"PATH": path}))
    assert ended.stdout == "json\n"
