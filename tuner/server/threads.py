"""The daemon's own threads, and how it ends while one of them is busy."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn, TypeVar

from spectune.tuner.util.files import discard_scratch_files

_Result = TypeVar("_Result")


def start_thread(name: str, work: Callable[[], _Result]) -> Future[_Result]:
    """Runs the work on a new thread, which neither queues behind requests nor holds up the exit."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


def exit_now() -> NoReturn:
    """Exits without unwinding, which would free models that another thread is still using."""
    discard_scratch_files()
    os._exit(0)
