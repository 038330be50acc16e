"""Finds the daemon to talk to, or starts one that ends with the chat. This is its program too."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.cli.client import Client, NoDaemonError, NotReadyError
from spectune.tuner.config import DEFAULT_TARGET, Config
from spectune.tuner.util import logs

_POLL_SECONDS = 0.05


class _Models(BaseModel):
    class Entry(BaseModel):
        id: str

    data: list[Entry]


def model_name(client: Client) -> str:
    return ", ".join(entry.id for entry in client.ask("GET", "/v1/models", _Models).data)


@contextmanager
def daemon_for(url: str | None, config: Config) -> Iterator[Client]:
    """With no model and no address named, it is the running daemon, or else the default pair."""
    names_model = config.model or config.hf_repo
    if url or not names_model:
        client = Client.find(url, config)
        if url or config.model_fields_set & {"host", "port"} or _is_running(client):
            yield client
            return
        print(f"No daemon is running, so this chat serves {DEFAULT_TARGET}.", file=sys.stderr)
    if not config.model or config.hf_repo_draft:
        _fetch(config)
    with tempfile.TemporaryDirectory() as folder, _serving(config, Path(folder)) as client:
        yield client


def _is_running(client: Client) -> bool:
    try:
        model_name(client)
    except NoDaemonError:
        return False
    return True


def _fetch(config: Config) -> None:
    """It is done here, where the user sees its progress."""
    from spectune.tuner.loading.finding import find_models, find_projector

    target, _ = find_models(config)
    find_projector(config, target)


@contextmanager
def _serving(config: Config, folder: Path) -> Iterator[Client]:
    """The daemon listens in a private folder, and is out of reach of the terminal's Ctrl-C."""
    socket = folder / "daemon.sock"
    private = {"host": str(socket), "api_key": None, "api_key_file": None, "protect_metrics": False}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin
        pickle.dump(config.model_copy(update=private), process.stdin)
        process.stdin.flush()
        client = Client(f"unix://{socket}", key=None)
        while not _is_ready(client):
            if process.poll() is not None:
                last_line = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                error_class = ConfigError if process.returncode == os.EX_CONFIG else SpectuneError
                raise error_class(last_line or f"The daemon ended with {process.returncode}.")
            time.sleep(_POLL_SECONDS)
        yield client


def _is_ready(client: Client) -> bool:
    with suppress(NotReadyError):
        return _is_running(client)
    return False


def _serve_until_the_input_ends() -> None:
    """The chat holds the other end of stdin, which closes however the chat ends."""
    from spectune.tuner.server.launch import launch

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    config: Config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=watch, daemon=True).start()
    logs.configure(config.log_level, config.log_format)
    try:
        if config.log_file:
            logs.copy_to(config.log_file)
        launch(config, lambda: config)
    except SpectuneError as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_CONFIG if isinstance(error, ConfigError) else 1)


if __name__ == "__main__":
    _serve_until_the_input_ends()
