"""--slot-save-path on a real daemon: restarts, kills, and llama-server's actions on slots."""

import os

import pytest

from support import families, tiny
from support.daemon import Daemon, eventually, spectune
from support.exact import words

PROMPT = words(0, 600)
ANN = {"Authorization": "Bearer ann"}


@pytest.fixture
def flags(tmp_path):
    model = tiny.write_llama(tmp_path / "model.gguf")
    return ["-m", model, "-c", 2048, "-t", 1, "--slot-save-path", tmp_path / "slots"]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slots")
    model = families.write_qwen(folder / "model.gguf")
    started = Daemon(folder, "-m", model, "-c", 2048, "-t", 1, "--slot-save-path", folder / "saved")
    yield started
    started.kill()


def ask(daemon, prompt, headers=None, **body):
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "ignore_eos": True, **body}
    response = daemon.http.post("/completion", json=body | {"return_tokens": True}, headers=headers)
    return response.raise_for_status().json()


def act(daemon, slot, action, name=None, headers=None):
    url = f"/slots/{slot}?action={action}"
    return daemon.http.post(url, json={"filename": name}, headers=headers)


def saved(daemon):
    return daemon.state_dir.parent / "saved"


def block_files(folder):
    return set(folder.rglob("*.block*"))


def test_a_conversation_outlives_a_restart_and_a_kill_during_its_next_write(serve, flags, tmp_path):
    first = serve(*flags)
    history = PROMPT + ask(first, PROMPT)["tokens"] + words(1, 20)
    assert first.stop() == 0

    second = serve(*flags)
    answer = ask(second, history)
    assert answer["timings"]["prompt_n"] == 21
    assert answer["tokens"] == ask(second, history, cache_prompt=False)["tokens"]
    ask(second, history + words(2, 1300))
    blocks = block_files(tmp_path)
    second.process.terminate()
    while second.process.poll() is None and block_files(tmp_path) == blocks:
        pass
    second.kill()
    assert block_files(tmp_path) != blocks

    third = serve(*flags)
    again = ask(third, history)
    assert again["timings"]["prompt_n"] <= 21
    assert again["tokens"] == answer["tokens"]
    assert "could not" not in third.log


def test_nothing_is_written_without_the_flag(serve, flags, tmp_path):
    daemon = serve(*flags[:-2], "-np", 1, "-cram", 0)
    ask(daemon, PROMPT)
    ask(daemon, words(1, 600))
    assert act(daemon, 0, "save", "chat").status_code == 501
    assert daemon.stop() == 0
    written = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert all(name.endswith((".gguf", ".log", ".json", ".lock")) for name in written), written


def test_a_folder_that_cannot_be_made_is_a_fault_of_the_settings(flags, tmp_path):
    (tmp_path / "slots").write_text("")
    result = spectune("serve", "--port", 0, "--state-dir", tmp_path, *flags)
    assert result.returncode == os.EX_CONFIG
    assert "--slot-save-path" in result.stderr


def test_a_slot_is_saved_erased_and_restored_into_another(daemon):
    first = ask(daemon, PROMPT, id_slot=2)
    history = PROMPT + first["tokens"] + words(1, 20)
    assert first["id_slot"] == 2

    written = act(daemon, 2, "save", "my chat.bin").json()
    path = saved(daemon) / "my chat.bin"
    assert (written["n_saved"], written["n_written"]) == (607, path.stat().st_size)
    assert not path.stat().st_mode & 0o077
    assert act(daemon, 2, "erase").json() == {"id_slot": 2, "n_erased": 607}
    afresh = ask(daemon, history, id_slot=2)
    assert afresh["timings"]["prompt_n"] == len(history)
    act(daemon, 2, "erase")

    read = act(daemon, 0, "restore", "my chat.bin").json()
    assert (read["n_restored"], read["n_read"]) == (607, path.stat().st_size)
    restored = ask(daemon, history)
    assert restored["timings"]["prompt_n"] == 21
    assert restored["tokens"] == afresh["tokens"]


def test_a_key_reaches_only_its_own_slots_and_files(daemon):
    ask(daemon, words(2, 300), ANN, id_slot=1, cache_salt="pepper")
    assert act(daemon, 1, "save", "anns").status_code == 400
    assert act(daemon, 1, "erase").json()["n_erased"] == 0
    assert act(daemon, 1, "save", "anns", ANN).json()["n_saved"] == 307
    assert act(daemon, 1, "restore", "anns").status_code == 400
    act(daemon, 1, "erase", headers=ANN)
    assert act(daemon, 3, "restore", "anns", ANN).status_code == 200
    assert ask(daemon, words(2, 300), ANN, cache_salt="pepper")["timings"]["prompt_n"] < 64


def test_an_action_waits_for_the_slots_request(daemon):
    body = {"prompt": words(3, 50), "n_predict": 300, "ignore_eos": True, "id_slot": 0}
    with daemon.http.stream("POST", "/completion", json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        next(lines)
        assert act(daemon, 0, "save", "busy").json()["n_saved"] == 349


@pytest.mark.parametrize(
    "name",
    ["", "..", "../out", "/tmp/out", "a/b", "a\\b", ".part", "a\0", "a" * 300, "spectune-1", 7],
)
def test_a_name_cannot_leave_the_folder(daemon, name):
    ask(daemon, words(4, 50), id_slot=0)
    for action in "save", "restore":
        response = act(daemon, 0, action, name)
        assert response.status_code == 400
        assert "filename" in response.text


@pytest.mark.parametrize("path", ["4?action=erase", "-1?action=erase", "x?action=erase", "0"])
def test_a_wrong_slot_or_action_is_named(daemon, path):
    response = daemon.http.post(f"/slots/{path}")
    assert (response.status_code, "Invalid" in response.text) == (400, True)


def test_a_missing_damaged_or_foreign_file_is_refused_and_the_daemon_goes_on(daemon, serve, flags):
    expected = ask(daemon, words(5, 600), id_slot=0)["tokens"]
    act(daemon, 0, "save", "whole")
    act(daemon, 0, "erase")
    data = (saved(daemon) / "whole").read_bytes()
    (saved(daemon) / "cut").write_bytes(data[:-100])
    (saved(daemon) / "flipped").write_bytes(data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    for name in "missing", "cut", "flipped":
        response = act(daemon, 0, "restore", name)
        assert (response.status_code, name in response.text) == (400, True)
        assert str(saved(daemon)) not in response.text
    assert ask(daemon, words(5, 600))["tokens"] == expected

    other = serve(*flags[:-1], saved(daemon))
    assert "another model" in act(other, 0, "restore", "whole").text


def test_a_save_that_does_not_fit_is_refused_and_deletes_no_named_file(serve, flags, tmp_path):
    daemon = serve(*flags, "--cache-disk", 1)
    ask(daemon, PROMPT, id_slot=0)
    responses = [act(daemon, 0, "save", f"copy {number}") for number in range(12)]
    kept = [response for response in responses if response.is_success]
    assert "--cache-disk" in responses[-1].text
    assert len(list((tmp_path / "slots").glob("copy*"))) == len(kept) > 0
    eventually(lambda: not list((tmp_path / "slots").glob(".*")))
