"""llama.cpp's common library, which is C++, through the shims in native/common/."""

import ctypes
from functools import cache
from importlib.metadata import files
from pathlib import Path
from typing import Any

from spectune.runtime.backends.llama import library
from spectune.runtime.errors import ConfigError

SHIMS = Path(__file__).with_name("_common.so")


def function(name: str, result: Any, *arguments: Any) -> Any:
    """Returns one of the shims, given its C types."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _load()))


def last_error() -> str:
    """Returns why this thread's last call of a shim failed."""
    return str(function("spectune_last_error", ctypes.c_char_p)().decode(errors="replace"))


def libraries() -> list[str]:
    """Returns the files that another process loads, in this order, to call the shims."""
    return [*library.loaded_paths(), _common(), _load()._name]


@cache
def _common() -> str:
    for bundled in library.FOLDER.glob("libllama-common.*"):
        return str(bundled)
    installed = files("llama-cpp-python") or ()
    for file in installed:
        if file.name.startswith("libllama-common."):
            return str(file.locate())
    raise ConfigError("llama-cpp-python lacks libllama-common: install it from its source.")


@cache
def _load() -> ctypes.CDLL:
    library.initialise()
    try:
        library.export_symbols()
        # It links to the libllama that is loaded already, and not to the copy beside it.
        ctypes.CDLL(_common(), ctypes.RTLD_GLOBAL)
        shims = ctypes.CDLL(str(SHIMS))
    except OSError as error:
        raise ConfigError(f"Install spectune again: its native part fails ({error}).") from error
    shims.spectune_built_for.restype = ctypes.c_char_p
    built_for = shims.spectune_built_for().decode()
    if built_for != library.version():
        raise ConfigError(
            f"spectune was built for llama-cpp-python {built_for}, and {library.version()} is "
            "installed: install spectune again."
        )
    return shims
