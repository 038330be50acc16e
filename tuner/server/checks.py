"""What can refuse a start before any model is loaded. `serve` and `doctor` both run it."""

from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.loading.drafters import open_datastore
from spectune.tuner.server.keyring import Keyring
from spectune.tuner.util.files import check_writable
from spectune.tuner.util.reading import read_text


def check_settings(config: Config) -> Keyring:
    """It writes nothing, since `doctor` may run as another user than the service."""
    if config.log_file:
        _check_place(config.log_file, "--log-file", is_folder=False)
    if config.slot_save_path:
        _check_place(config.slot_save_path, "--slot-save-path", is_folder=True)
    if config.media_path and not config.media_path.is_dir():
        raise ConfigError(f"--media-path {config.media_path} is not a folder.")
    if config.chat_template_file and not config.chat_template_file.is_fifo():
        read_text(config.chat_template_file)
    open_datastore(config)
    return Keyring(config)


def _check_place(path: Path, flag: str, *, is_folder: bool) -> None:
    try:
        check_writable(path, is_folder=is_folder)
    except OSError as error:
        raise ConfigError(f"Could not use {path} for {flag}: {error.strerror}.") from error
