"""structlog on stderr: readable on a terminal, JSON elsewhere. No prompt or answer is logged."""

import io
import logging
import os
import sys
from contextlib import suppress

import structlog
from structlog.typing import Processor


class _Stderr(io.StringIO):
    """Drops what cannot be written: a log on a full disk must not end the thread that logs."""

    def write(self, text: str) -> int:
        with suppress(OSError):  # Unbuffered, or the failure would come back at exit.
            os.write(2, text.encode(errors="backslashreplace"))
        return len(text)


def configure(level: str = "info", style: str = "auto") -> None:
    is_console = style == "console" or (style == "auto" and sys.stderr.isatty())
    shared: list[Processor] = [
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
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(_Stderr()),
    )
    libraries = logging.StreamHandler(_Stderr())
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared)
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
