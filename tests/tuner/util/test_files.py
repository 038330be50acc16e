"""Who may read the files that we write."""

import os
import stat

import pytest

from spectune.tuner.util.files import write_atomically
from support.daemon import spectune


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_new_file_is_private_unless_it_is_said_not_to_be(tmp_path):
    write_atomically(tmp_path / "text", "a")
    write_atomically(tmp_path / "numbers", "1", is_private=False)
    assert (mode_of(tmp_path / "text"), mode_of(tmp_path / "numbers")) == (0o600, 0o644)


@pytest.mark.parametrize("mode", [0o400, 0o640, 0o644])
@pytest.mark.parametrize("is_private", [True, False])
def test_a_rewrite_keeps_the_mode(tmp_path, mode, is_private):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    write_atomically(path, "a", is_private=is_private)
    assert (mode_of(path), path.read_text()) == (mode, "a")


def test_no_command_leaves_a_users_text_where_others_can_read_it(tmp_path, tiny_model):
    (text := tmp_path / "text.txt").write_text("w1 w2 w3\n")
    out, model = tmp_path / "out", ("-m", tiny_model)
    out.mkdir()
    asked = "--prompts", text, "--max-tokens", 4, "-c", 256
    commands = [
        ("datastore", "build", *model, "-o", out / "store", text),
        ("record", *model, "-md", tiny_model, *asked, "--traces", out / "traces.jsonl"),
        ("bench", *model, *asked, "-o", out / "race"),
    ]
    for command in commands:
        ended = spectune(*command, env={"SPECTUNE_STATE_DIR": tmp_path / "state"})
        assert ended.returncode == 0, ended.stderr
    holders = [each for each in out.rglob("*") if each.is_file() and b"w1 w2" in each.read_bytes()]
    assert out / "race" / "race.json" in holders
    for path in [out / "store", out / "traces.jsonl", *holders]:
        assert mode_of(path) == 0o600, path
