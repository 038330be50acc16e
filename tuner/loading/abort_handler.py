"""Ends the process when llama.cpp gives up, as it does on losing a worker."""

import os

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices import rpc
from spectune.tuner.util.files import discard_scratch_files

_log = structlog.get_logger()


def exit_on_losing(workers: tuple[str, ...]) -> None:
    """Makes an abort in llama.cpp exit the process instead of dumping core.

    It logs a line that names the lost worker, and exits with a code that systemd retries.
    The call that failed cannot return, so nothing is unwound. The kernel closes each client's
    stream, and saved state is only ever replaced whole.
    """

    def abort_handler(reason: str) -> None:
        try:
            if "RPC" in reason:
                lost = [worker for worker in workers if not rpc.is_connected(worker)]
                _log.error("lost a worker", worker=" or ".join(lost or workers), reason=reason)
            else:
                _log.error("llama.cpp gave up", reason=reason)
            discard_scratch_files()
        finally:
            os._exit(1)

    library.on_abort(abort_handler)
