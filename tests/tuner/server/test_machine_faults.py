"""The machine around a real daemon misbehaves."""

import fcntl
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from support import families, tiny
from support.daemon import SPECTUNE, eventually


def work(daemon):
    return daemon.complete("w1 w2", ignore_eos=True, max_tokens=20)["choices"][0]["text"]


@pytest.mark.skipif(sys.platform != "linux", reason="it shrinks a pipe")
def test_it_serves_on_and_counts_the_lines_when_nobody_reads_its_log(serve, tiny_model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    unread = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 8192)
    command = ["sh", "-c", 'exec "$@" 2>pipe', "sh", *SPECTUNE]
    daemon = serve("-m", tiny_model, "-t", 1, command=command)
    assert len({work(daemon) for _ in range(60)}) == 1
    assert daemon.metric("log_lines_dropped_total") > 10
    assert os.read(unread, 10**5).endswith(b"}\n")
    work(daemon)
    assert eventually(lambda: os.read(unread, 10**5)).startswith(b"{")
    assert daemon.stop() == 0
    os.close(unread)


@pytest.mark.parametrize("other", ["empty", "longer", "as long"])
def test_writing_over_the_model_ends_it_with_the_files_name(serve, tmp_path, other):
    model = tiny.write_llama(tmp_path / "served.gguf")
    daemon = serve("-m", model, "-t", 1, "--load-mode", "mmap")
    work(daemon)
    data = model.read_bytes()
    longer = families.write_deep(tmp_path / "deep.gguf").read_bytes()
    model.write_bytes({"empty": b"", "longer": longer, "as long": bytes(len(data))}[other])
    with pytest.raises(httpx.TransportError):
        work(daemon)
    assert daemon.process.wait(60) == 1
    assert str(model) in daemon.log.splitlines()[-1]


def test_touching_the_model_or_moving_another_into_its_place_does_no_harm(serve, tmp_path):
    model = tiny.write_llama(tmp_path / "served.gguf")
    daemon = serve("-m", model, "-t", 1, "--load-mode", "mmap")
    text = work(daemon)
    subprocess.run(["touch", model], check=True)
    assert work(daemon) == text
    shutil.move(families.write_deep(tmp_path / "deep.gguf"), model)
    assert work(daemon) == text
