"""Ends the process when a file that it has mapped is written over, since its pages then change."""

import os
from pathlib import Path
from typing import NoReturn

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.step import Step
from spectune.tuner.loading.fingerprint import fingerprint
from spectune.tuner.util.files import discard_scratch_files

_log = structlog.get_logger()


class _MappedFile:
    """Watches the file that was opened. Another file that takes its name does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self._stamp = self._read_stamp()
        self._fingerprint = self._read_fingerprint()

    def has_changed(self) -> bool:
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return False
        if self._read_fingerprint() != self._fingerprint:
            return True
        self._stamp = stamp  # It was only touched.
        return False

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_fingerprint(self) -> str:
        return fingerprint(Path(f"/dev/fd/{self._descriptor}"))


class MappedFiles:
    def __init__(self, paths: list[Path]) -> None:
        self._files = [_MappedFile(path) for path in paths]
        if paths:
            library.on_bus_error(self._exit)

    def observe(self, step: Step) -> None:
        for file in self._files:
            if file.has_changed():
                self._exit()

    def _exit(self) -> NoReturn:
        try:
            changed = [file for file in self._files if file.has_changed()] or self._files
            _log.error(
                "a file was written over while it was served, or can no longer be read: "
                "replace it with mv, and not with cp",
                path=" or ".join(str(file.path) for file in changed),
            )
            discard_scratch_files()
        finally:
            os._exit(1)
