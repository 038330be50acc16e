"""SIGHUP asks for a reload, unless it comes because the daemon's terminal has closed."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import structlog

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.server.keyring import Keyring
from spectune.tuner.util import logs

_CLOSING_SECONDS = 1.0
"""Some terminals signal their shell first, and close a moment later."""

_log = structlog.get_logger()


class Terminal:
    def __init__(self) -> None:
        """Make it before SIGHUP has a handler: `nohup` starts a program with that one ignored."""
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._ends_the_daemon = not is_nohup and _has_terminal()

    async def closes(self) -> bool:
        """After a SIGHUP, says whether the daemon should stop."""
        if self._ends_the_daemon and _has_terminal():
            await asyncio.sleep(_CLOSING_SECONDS)
        return self._ends_the_daemon and not _has_terminal()


class Reloader(NamedTuple):
    config: Config
    keyring: Keyring
    read_config: Callable[[], Config]
    """Gathers the settings afresh. Only their keys are used."""

    def reload(self) -> bool:
        """Reopens the log and rereads the keys. Returns whether both worked."""
        is_whole = True
        try:
            if self.config.log_file:
                logs.copy_to(self.config.log_file)
        except ConfigError as error:
            _log.error("could not reopen the log, so it stays where it was", reason=str(error))
            is_whole = False
        try:
            self.keyring.reload(self.read_config())
        except ConfigError as error:
            _log.error("could not reload the keys, so the old ones stay", reason=str(error))
            return False
        _log.info("reloaded", keys=len(self.keyring))
        return is_whole


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
