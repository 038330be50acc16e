"""The library as a whole: its log, its build, and the C functions that its bindings leave out."""

import ctypes
import logging
import os
import re
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ggml import libggml

from spectune.runtime.errors import ConfigError

_LOG_WARNING = 3
_LOG_ERROR = 4
_MAX_WARNINGS = 200
_NUMA_STRATEGIES = {"distribute": 1, "isolate": 2, "numactl": 3}
FOLDER = Path(llama_cpp.__file__).with_name("lib")
_POINTER = ctypes.c_void_p

_errors: deque[str] = deque(maxlen=8)
_listeners: list[list[str]] = []
_warned: set[str] = set()
_is_warning = ContextVar("is_warning", default=True)
_abort_callbacks: list[object] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, _: object) -> None:
    # The lower levels can quote a prompt.
    if level == _LOG_WARNING and _is_warning.get():
        _warn(text.decode(errors="replace").strip())
    if level == _LOG_ERROR:
        line = text.decode(errors="replace").strip()
        if line:
            _errors.append(line)
    for lines in _listeners:
        lines.append(text.decode(errors="replace"))


def _warn(line: str) -> None:
    """Logs a warning once for each wording, since one may come with every layer or every pass."""
    wording = re.sub(r"0x[0-9a-f]+|[\d ]+", "", line)
    message = line.partition(":")[2] if ":" in line else line
    has_words = re.search(r"[A-Za-z]", message)
    if has_words and wording not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(wording)
        logging.getLogger("llama.cpp").warning("llama.cpp: %s", line)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences llama.cpp's warnings. Those of a dry run are about set-ups that may never be."""
    token = _is_warning.set(False)
    try:
        yield
    finally:
        _is_warning.reset(token)


@cache
def initialise() -> None:
    llama_cpp.llama_log_set(on_log, ctypes.c_void_p())
    if not _function(libggml, "ggml_backend_reg_count", ctypes.c_size_t)():
        # In our wheel each backend is a file. llama.cpp would look in the working folder for them.
        load_all = _function(libggml, "ggml_backend_load_all_from_path", None, ctypes.c_char_p)
        load_all(bytes(FOLDER))
    llama_cpp.llama_backend_init()


@cache
def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Returns one of ggml's functions, or of its CPU backend's, given its C types."""
    initialise()
    holder = libggml if hasattr(libggml, name) else ctypes.CDLL(_cpu_backend_path())
    return _function(holder, name, result, *arguments)


def _function(holder: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, holder))


def use_numa(strategy: str) -> None:
    initialise()
    llama_cpp.llama_numa_init(_NUMA_STRATEGIES[strategy])


class _SymbolInfo(ctypes.Structure):
    """Mirrors C's Dl_info."""

    _fields_ = (("path", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def loaded_paths() -> list[str]:
    """Returns the loaded files of ggml and libllama. The package holds several copies of each."""
    linked = llama_cpp.llama_cpp._lib
    paths = [
        _path_of(linked.ggml_init),
        _cpu_backend_path(),
        _path_of(linked.ggml_backend_reg_count),
        _path_of(linked.llama_backend_init),
    ]
    return list(dict.fromkeys(paths))


def backend_function(backend: str, name: str) -> int:
    """Returns the address of a function that a backend offers, wherever that was loaded from."""
    registry = ggml("ggml_backend_reg_by_name", _POINTER, ctypes.c_char_p)(backend.encode())
    if not registry:
        raise ConfigError(f"No {backend} backend in {FOLDER} loads: install spectune again.")
    find = ggml("ggml_backend_reg_get_proc_address", _POINTER, _POINTER, ctypes.c_char_p)
    return int(find(registry, name.encode()))


def _cpu_backend_path() -> str:
    """Our wheel has one for each instruction set, of which ggml has loaded the best."""
    return _path_of(_POINTER(backend_function("CPU", "ggml_backend_get_features")))


def _path_of(function: object) -> str:
    found = _SymbolInfo()
    ctypes.CDLL(None).dladdr(function, ctypes.byref(found))
    return os.fsdecode(found.path)


def export_symbols() -> None:
    """Lets our native libraries link to ggml and libllama, when they are loaded.

    The bindings load them privately. Linux exports what an exported library needs; macOS does not.
    """
    for path in loaded_paths():
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, which is tens of megabytes, unless it is asked not to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def take_error() -> str:
    """Returns why the last call failed. llama.cpp returns NULL, and tells only its log why."""
    reason = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return reason


@contextmanager
def listening() -> Iterator[list[str]]:
    """Collects the whole log. Where layers went is told nowhere else in C."""
    initialise()
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def on_abort(abort_handler: Callable[[str], None]) -> None:
    """The handler is told why llama.cpp is about to abort, on whichever thread it gave up."""
    callback_type = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    callback = callback_type(lambda reason: abort_handler(reason.decode(errors="replace")))
    _abort_callbacks.append(callback)  # C holds only its address.
    ggml("ggml_set_abort_callback", ctypes.c_void_p, callback_type)(callback)


def on_bus_error(handler: Callable[[], None]) -> None:
    """The handler runs on the thread that read past a mapped file's end, and must not return.

    Python's own handlers run only once the C code is done, which that never is.
    """
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: handler())
    _abort_callbacks.append(callback)
    ctypes.CDLL(None).signal(signal.SIGBUS, callback)


def version() -> str:
    return str(llama_cpp.__version__)


def state_version() -> int:
    """Returns the version of the bytes in which llama.cpp saves a sequence."""
    return int(llama_cpp.LLAMA_STATE_SEQ_VERSION)


def build() -> str:
    """Returns the version and the compiled-in features, which together decide what a pass costs."""
    initialise()
    features = " ".join(llama_cpp.llama_print_system_info().decode().split())
    return f"{version()} {features}"


def backends() -> list[str]:
    count = ggml("ggml_backend_reg_count", ctypes.c_size_t)
    get = ggml("ggml_backend_reg_get", ctypes.c_void_p, ctypes.c_size_t)
    name = ggml("ggml_backend_reg_name", ctypes.c_char_p, ctypes.c_void_p)
    return [name(get(index)).decode() for index in range(count())]


def cpu_features() -> list[str]:
    """Returns the features that the CPU backend was compiled to use, such as AVX2."""
    from_cpu = build().partition("CPU : ")[2]
    entries = from_cpu.partition(" : ")[0].split("|")
    return [entry.partition("=")[0].strip() for entry in entries if "=" in entry]


@cache
def tensor_type(name: str) -> int:
    """Returns ggml's number for a type such as q8_0."""
    type_name = ggml("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    numbers = range(llama_cpp.GGML_TYPE_COUNT + 1)  # The bindings are one type behind.
    return next(number for number in numbers if type_name(number) == name.encode())


def quantisations() -> dict[str, int]:
    """Returns the types that need no importance matrix, by the names that GGUF files carry."""
    names = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0"
    return {
        name: getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
        for name in [*names.split(), "IQ4_NL", "IQ4_XS", "F16", "BF16"]
    }


def quantise(source: Path, destination: Path, quantisation: str, *, is_pure: bool = False) -> None:
    """Unless it `is_pure`, the matrices that matter most get more bits than the rest."""
    initialise()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = quantisations()[quantisation]
    params.pure = is_pure
    params.allow_requantize = True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(destination), ctypes.byref(params)):
        raise ConfigError(f"Could not quantise to {quantisation}: {take_error()}")
