"""The library as a whole: its log, its build and the devices that it can see."""

import ctypes
from collections import deque
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llama_cpp
from llama_cpp._ggml import libggml

from spectune.runtime.errors import ConfigError

_LOG_ERROR = 4
_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: dedicated and integrated.

_errors: deque[str] = deque(maxlen=8)


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    is_gpu: bool


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: object) -> None:
    # Only errors are kept: other levels can quote a prompt.
    if level == _LOG_ERROR and (line := text.decode(errors="replace").strip()):
        _errors.append(line)


@cache
def initialise() -> None:
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def take_error() -> str:
    """Why the last call failed. llama.cpp returns NULL and gives its reason only in the log."""
    reason = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return reason


def build() -> str:
    """The version and the compiled-in features, which between them decide what a pass costs."""
    initialise()
    features = " ".join(llama_cpp.llama_print_system_info().decode().split())
    return f"{llama_cpp.__version__} {features}"


def devices() -> list[Device]:
    initialise()
    pointer, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    count = ctypes.CFUNCTYPE(size)(("ggml_backend_dev_count", libggml))
    get = ctypes.CFUNCTYPE(pointer, size)(("ggml_backend_dev_get", libggml))
    name = ctypes.CFUNCTYPE(text, pointer)(("ggml_backend_dev_name", libggml))
    describe = ctypes.CFUNCTYPE(text, pointer)(("ggml_backend_dev_description", libggml))
    kind = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(("ggml_backend_dev_type", libggml))
    return [
        Device(name(each).decode(), describe(each).decode().strip(), kind(each) in _GPU_TYPES)
        for each in map(get, range(count()))
    ]


def quantisations() -> dict[str, int]:
    """The types that need no importance matrix, by the names that GGUF files carry."""
    names = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0"
    return {
        name: getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
        for name in [*names.split(), "IQ4_NL", "IQ4_XS", "F16", "BF16"]
    }


def quantise(source: Path, destination: Path, quantisation: str) -> None:
    initialise()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = quantisations()[quantisation]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(destination), ctypes.byref(params)):
        raise ConfigError(f"Could not quantise to {quantisation}: {take_error()}")
