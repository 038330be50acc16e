"""What a start does, and does not do, before it reads the weights."""

import os
import subprocess
import sys

from spectune.runtime.backends.llama.model import tensors
from spectune.tuner.config import Config
from spectune.tuner.config.keys import UNNAMED
from spectune.tuner.server.keyring import Keyring
from support import families


def imported_by(module):
    code = f"import sys, spectune.tuner.cli, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())


def test_the_load_begins_before_the_http_stack_is_imported():
    early = imported_by("spectune.tuner.server.launch")
    assert "spectune.tuner.loading.models" in early
    assert not early & {"uvicorn", "starlette", "prometheus_client", "llguidance"}


def test_serving_a_local_file_imports_neither_the_hub_nor_the_converter():
    assert not imported_by("spectune.tuner.server.daemon") & {"huggingface_hub", "gguf", "tqdm"}


def test_keys_from_a_pipe_can_be_asked_for_again():
    reading, writing = os.pipe()
    os.write(writing, b"second\n")
    os.close(writing)
    config = Config(api_key="first", api_key_file=f"/dev/fd/{reading}")
    keyring = Keyring(config)
    os.close(reading)
    keyring.reload(config)
    assert [keyring.name_of(key) for key in ("first", "second", "third")] == [UNNAMED] * 2 + [None]


def test_a_header_is_parsed_again_once_its_file_changes(tmp_path):
    path = families.write_deep(tmp_path / "model.gguf")
    assert next(tensors.stored_tensors(path)) is next(tensors.stored_tensors(path))
    families.write_sliding(path)
    assert tensors.architecture(path) == "gemma3"
