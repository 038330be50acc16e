"""SIGHUP on a real daemon: keys, the log, and a terminal that closes."""

import os
import pty
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from spectune.runtime.errors import ConfigError
from spectune.tuner.config.keys import UNNAMED, read_keys
from support.daemon import (
    ROOT,
    SPECTUNE,
    TAKE_TERMINAL,
    environment,
    eventually,
    free_port,
    spectune_after,
)
from support.supervisor import supervising


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys"
    path.write_text("old name=desk\nstays\n")
    return path


def status_with(daemon, key):
    return daemon.http.get("/props", headers={"X-Api-Key": key}).status_code


def reload(daemon, event="reloaded"):
    before = len(daemon.events(event))
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: len(daemon.events(event)) > before)


@pytest.mark.parametrize(
    "line",
    ["k-2 name=laptop", "k-2\tName = 'laptop'  # Ann's", " k-2, name: laptop", "k-2;NAME=laptop"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_reads_the_same_however_it_was_typed(keys, line, encoding):
    keys.write_text(f"# Keys\r\n\r\na#b c= # laptop\r\n{line}", encoding)
    assert read_keys(keys) == {"a#b c=": UNNAMED, "k-2": "laptop"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name=laptop secret", "line 1: the key comes first"),
        ("secret name=", "line 1: a name has"),
        ("secret name=a\nsecret name=b", "line 2: an earlier line"),
        ("other name=secret\nsecret", "a key for a name"),
    ],
)
def test_a_doubtful_line_is_refused_without_its_key(keys, text, words):
    keys.write_text(text)
    with pytest.raises(ConfigError, match=words) as refusal:
        read_keys(keys)
    assert "secret" not in str(refusal.value)


def test_a_hundred_reloads_cut_no_stream_and_each_takes_effect(serve, tiny_model, keys):
    daemon = serve("-m", tiny_model, "-t", 1, "--api-key-file", keys)
    daemon.http.headers["Authorization"] = "Bearer stays"
    body = {"prompt": "w1", "max_tokens": 300, "ignore_eos": True, "grammar": "root ::= [a-z]{400}"}
    done = threading.Event()

    def stream_on():
        counts = []
        while not done.is_set():
            counts.append(
                daemon.stream("/v1/completions", **body)[-1]["usage"]["completion_tokens"]
            )
        return counts

    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(stream_on) for _ in range(3)]
        try:
            for number in range(100):
                keys.write_text(f"stays\nkey-{number}")
                reload(daemon)
                answers = [
                    daemon.http.get("/slots", headers={"Authorization": f"Bearer key-{which}"})
                    for which in (number - 1, number)
                ]
                assert [answer.status_code for answer in answers] == [401, 200]
        finally:
            done.set()
    assert {count for stream in streams for count in stream.result()} == {300}


@pytest.mark.parametrize("text", [None, "", "# nobody", "naïve"])
def test_a_bad_file_keeps_the_old_keys_and_says_so(serve, tiny_model, keys, text):
    daemon = serve("-m", tiny_model, "--api-key-file", keys)
    keys.unlink() if text is None else keys.write_text(text)
    reload(daemon, "could not reload the keys, so the old ones stay")
    assert [status_with(daemon, key) for key in ("old", "other")] == [200, 401]
    assert eventually(lambda: daemon.metric("reload_failures_total")) == 1


def test_keys_in_the_settings_file_can_come_and_change_but_not_all_go(serve, tiny_model, tmp_path):
    (settings := tmp_path / "config.toml").touch()
    daemon = serve("-m", tiny_model, "--config", settings)
    for key in "first", "second":
        settings.write_text(f'api_key = "{key}"')
        reload(daemon)
    settings.write_text("")
    reload(daemon, "could not reload the keys, so the old ones stay")
    assert [status_with(daemon, key) for key in ("", "first", "second")] == [401, 401, 200]


def test_a_log_that_was_moved_is_begun_again(serve, tiny_model, tmp_path):
    log = tmp_path / "daemon.log"
    daemon = serve("-m", tiny_model, "--log-file", log)
    moved = log.rename(tmp_path / "daemon.log.1")
    reload(daemon)
    assert "reloaded" in log.read_text()
    assert "reloaded" not in moved.read_text()


def test_the_units_reload_hands_over_the_new_credential(serve, tiny_model, tmp_path, keys):
    folders = {"CREDENTIALS_DIRECTORY": tmp_path / "given", "RUNTIME_DIRECTORY": tmp_path / "run"}
    for folder in folders.values():
        folder.mkdir()
    (tmp_path / "given" / "api-key").write_text("at-the-start")
    (victim := tmp_path / "victim").write_text("mine")
    daemon = serve("-m", tiny_model, env=folders)
    (tmp_path / "run" / "api-key").symlink_to(victim)
    unit = (ROOT / "deploy" / "spectune.service").read_text()
    command = re.search(r"^ExecReload=\+(.*)", unit, re.M)[1]
    variables = environment(folders | {"MAINPID": daemon.process.pid})
    subprocess.run(command.replace("/etc/spectune/api-key", str(keys)), shell=True, env=variables)
    eventually(lambda: daemon.events("reloaded"))
    assert [status_with(daemon, key) for key in ("at-the-start", "old")] == [401, 200]
    assert victim.read_text() == "mine"


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_closed_terminal_stops_the_daemon_well_unless_under_nohup(
    tiny_model, tmp_path, under_nohup
):
    log = tmp_path / "log"
    log.touch()
    port = free_port()
    flags = ["-m", tiny_model, "--port", port, "--state-dir", tmp_path, "--log-file", log]
    terminal, theirs = pty.openpty()
    handler = "SIG_IGN" if under_nohup else "SIG_DFL"  # The tests may be under nohup themselves.
    set_handler = f"signal.signal(signal.SIGHUP, signal.{handler})"
    command = [*spectune_after(TAKE_TERMINAL, set_handler), *map(str, flags)]
    daemon = subprocess.Popen(command, stdin=theirs, env=environment())
    try:
        eventually(lambda: "ready" in log.read_text())
        body = {"prompt": "w1", "n_predict": 9, "ignore_eos": True}
        httpx.post(f"http://127.0.0.1:{port}/completion", json=body, timeout=120, trust_env=False)
        daemon.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded" in log.read_text())
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.wait(2)
        os.close(terminal)
        if under_nohup:
            with pytest.raises(subprocess.TimeoutExpired):
                daemon.wait(2)
            daemon.terminate()
        assert daemon.wait(120) == 0
        assert ("the terminal has closed" in log.read_text()) == (not under_nohup)
        assert list(tmp_path.glob("tuner-*.json"))
    finally:
        daemon.kill()
        os.close(theirs)


def test_a_long_drain_extends_systemds_patience(serve, tiny_model):
    with supervising() as supervisor:
        daemon = serve("-m", tiny_model, "--drain-seconds", 300, env=supervisor.env)
        assert daemon.stop() == 0
        (stopping,) = [message for message in supervisor.unread() if "STOPPING=1" in message]
    assert int(stopping.partition("EXTEND_TIMEOUT_USEC=")[2]) > 300 * 10**6


def test_it_serves_with_stderr_closed(serve, tiny_model):
    daemon = serve(
        "-m", tiny_model, command=["sh", "-c", 'exec "$@" 2>&- >&- <&-', "sh", *SPECTUNE]
    )
    assert daemon.chat("w1", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert daemon.stop() == 0
