"""Our native library, which gives ggml's CPU backend kernels of our own. Its source is native/."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.errors import SpectuneError

LIBRARY = Path(os.environ.get("SPECTUNE_NATIVE_LIBRARY") or Path(__file__).with_name("_native.so"))
BUFFER_NAME = "CPU_SPECTUNE"
TYPES = (
    *("q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q2_0", "q1_0"),
    *("q6_K", "q5_K", "q4_K", "q3_K", "q2_K", "tq2_0", "tq1_0"),
    *("iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
    *("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"),
    *("f16", "bf16", "f8_e4m3"),
)
"""The types of weights that our buffer takes. Our kernels also multiply f32, wherever it lies."""

_selected: str | None = None
_log = structlog.get_logger()


class KernelsError(SpectuneError):
    """Says why our own kernels cannot run."""


@cache
def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU can run, fastest first.

    Call it before the process loads any model.
    """
    name_at = _load().spectune_isa_name
    name_at.restype = ctypes.c_char_p
    names: list[str] = []
    while name := name_at(len(names)):
        names.append(name.decode())
    return names


def select(instructions: str | None) -> None:
    """Selects the kernels for all models that load and passes that run from now on.

    The choice is process-wide. None selects stock ggml's.
    """
    global _selected
    if instructions != _selected:
        index = instruction_sets().index(instructions) if instructions else -1
        _load().spectune_select(index)
        _selected = instructions


def function(name: str, result: Any, *arguments: Any) -> Any:
    """Returns one of native/api.cpp's functions, given its C types."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"spectune_{name}", _load()))


@contextmanager
def locking_weights() -> Iterator[None]:
    """Weights that are packed within the block stay in RAM."""
    native = _load()
    native.spectune_unlocked_bytes.restype = ctypes.c_size_t
    native.spectune_lock_weights(True)
    try:
        yield
        if refused_bytes := native.spectune_unlocked_bytes():
            advice = "raise the limit: ulimit -l, or LimitMEMLOCK"
            _log.warning("could not lock the weights", bytes=refused_bytes, advice=advice)
    finally:
        native.spectune_lock_weights(False)


@cache
def _load() -> ctypes.CDLL:
    library.initialise()
    if not LIBRARY.exists():
        raise KernelsError(
            "the native library was not built (install with pip's -v to see why; it needs GCC 11 "
            "or Clang 12, on x86-64 or 64-bit Arm)"
        )
    try:
        library.export_symbols()
        native = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise KernelsError(f"the native library does not load here ({error})") from error
    native.spectune_built_for.restype = ctypes.c_char_p
    built_for = native.spectune_built_for().decode()
    if built_for != library.version():
        raise KernelsError(
            f"the native library is for llama-cpp-python {built_for}, and {library.version()} "
            "is installed"
        )
    native.spectune_register()
    return native
