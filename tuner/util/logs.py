"""structlog on stderr: readable on a terminal, JSON elsewhere. No prompt or answer is logged."""

import io
import logging
import os
import select
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import structlog
from structlog.typing import Processor

from spectune.runtime.errors import ConfigError

_STDERR_DESCRIPTOR = 2


class _Stderr(io.StringIO):
    """Drops what cannot be written at once. A full disk or an unread pipe must hold up nobody."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped_lines = 0
        self._copy: BinaryIO | None = None
        self._lock = threading.RLock()

    def copy_to(self, file: BinaryIO) -> None:
        with self._lock:
            if self._copy:
                self._copy.close()
            self._copy = file

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._lock:
            if self._copy:
                with suppress(OSError):
                    self._copy.write(data)
            # Unbuffered, or a failure would come back at exit. A pipe with any room takes PIPE_BUF.
            with suppress(OSError):
                while data and _stderr_has_room():
                    written_bytes = os.write(_STDERR_DESCRIPTOR, data[: select.PIPE_BUF])
                    data = data[written_bytes:]
            if data:
                self.dropped_lines += 1
        return len(text)


def _stderr_has_room() -> bool:
    _, writable, _ = select.select([], [_STDERR_DESCRIPTOR], [], 0)
    return bool(writable)


_stderr = _Stderr()


def dropped_lines() -> int:
    return _stderr.dropped_lines


def copy_to(path: Path) -> None:
    """Appends each later log line to that file too, and no more to an earlier one.

    As on stderr, no write waits.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags, 0o644)
    except OSError as error:
        raise ConfigError(f"Could not use {path} for --log-file: {error.strerror}.") from error
    _stderr.copy_to(os.fdopen(descriptor, "ab", buffering=0))


def configure(level: str = "info", style: str = "auto") -> None:
    is_console = style == "console" or (style == "auto" and sys.stderr.isatty())
    shared_processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if is_console else "iso", utc=not is_console),
        # Plain tracebacks: the richer ones print local variables, which can hold a prompt.
        structlog.processors.format_exc_info,
    ]
    renderer: Processor = structlog.processors.JSONRenderer()
    if is_console:
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,
        )
    structlog.configure(
        processors=[*shared_processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(_stderr),
    )
    library_handler = logging.StreamHandler(_stderr)
    library_handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared_processors)
    )
    logging.basicConfig(handlers=[library_handler], level=logging.WARNING, force=True)
