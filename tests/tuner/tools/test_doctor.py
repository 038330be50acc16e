"""`doctor` and `serve` agree on each configuration, in the same words."""

import json
import socket

import pytest

from support import tiny, vision
from support.daemon import spectune

BAD = {
    "a missing key file": 'api_key_file = "missing"',
    "an empty key file": 'api_key_file = "empty"',
    "metrics with no key": "protect_metrics = true",
    "a missing template": 'chat_template_file = "missing"',
    "a broken template": 'chat_template_file = "broken"',
    "two templates": 'chat_template_file = "broken"\nchat_template = "chatml"',
    "a missing datastore": 'datastore = "missing"',
    "a damaged datastore": 'datastore = "broken"',
    "another vocabulary's datastore": 'datastore = "other.store"',
    "a log in no folder": 'log_file = "missing/log"',
    "a log that is a folder": 'log_file = "."',
    "slots in a file": 'slot_save_path = "empty/slots"',
    "media in no folder": 'media_path = "missing"',
    "a draft of another vocabulary": 'model_draft = "other.gguf"',
    "a damaged head": 'head = "broken"',
    "no such head in the model": 'spec_type = "draft-mtp"',
    "no projector": 'mmproj = "other.gguf"',
    "a bias beyond the vocabulary": 'logit_bias = "99999+1"',
    "a host that is no name": 'host = "no such host"',
    "a socket in no folder": 'host = "missing/daemon.sock"',
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "broken").write_text("{% if %}")
    tiny.write_llama(tmp_path / "other.gguf", words=[f"▁x{number}" for number in range(61)])
    return tmp_path


def run(command, folder, model, settings, *flags):
    (folder / "config.toml").write_text(settings)
    common = ["-m", model, "--config", "config.toml", "--state-dir", "state", "--port", 0]
    return spectune(command, *common, *flags, cwd=folder)


@pytest.mark.parametrize("fault", BAD)
def test_both_refuse(folder, tiny_model, fault):
    if "other.store" in BAD[fault]:
        (folder / "text").write_text("x1 x2 x3 " * 50)
        spectune(
            "datastore",
            "build",
            "text",
            "-m",
            "other.gguf",
            "-o",
            "other.store",
            cwd=folder,
            check=True,
        )
    served = run("serve", folder, tiny_model, BAD[fault])
    examined = run("doctor", folder, tiny_model, BAD[fault], "--json")
    assert (served.returncode, examined.returncode) == (78, 1)
    error = json.loads(examined.stdout)["findings"][-1]
    assert error["level"] == "error"
    assert error["text"] in served.stderr


def test_doctor_passes_what_serves_and_leaves_no_file_behind(folder, serve):
    model, projector = vision.write_pair(folder, "m-rope-hybrid")
    settings = f'log_file = "log"\nslot_save_path = "new/slots"\nmmproj = "{projector.name}"'
    before = {*folder.iterdir(), folder / "config.toml"}
    examined = run("doctor", folder, model, settings)
    assert examined.returncode == 0, examined.stdout + examined.stderr
    assert set(folder.iterdir()) == before
    assert serve("-m", model, "--config", "config.toml").stop() == 0


def test_a_port_that_is_taken_is_only_a_warning(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        examined = spectune("doctor", "-m", tiny_model, "--port", taken.getsockname()[1])
    assert examined.returncode == 0
    assert "Address already in use" in examined.stdout
