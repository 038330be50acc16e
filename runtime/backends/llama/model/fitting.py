"""What a context needs on each device, and llama.cpp's own search for a placement that fits."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import llama_cpp

from spectune.runtime.backends.llama import common, library
from spectune.runtime.backends.llama.devices.device import HOST
from spectune.runtime.backends.llama.devices.placement import Placement, TensorOverride
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import SpectuneError

_ERROR = 2  # common_params_fit_status. Falling short is 1, and still leaves the best attempt.
_POINTER = ctypes.c_void_p
_Report = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_bool, *[ctypes.c_size_t] * 2, *[ctypes.c_int64] * 2
)


class Use(NamedTuple):
    device: str
    weight_bytes: int
    context_bytes: int
    """The size of the context's caches and scratch space."""
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True, slots=True)
class Layout:
    """An open context, which may be a dry run's."""

    weights: Weights
    params: llama_cpp.llama_context_params
    handle: llama_cpp.llama_context_p

    def uses(self) -> list[Use]:
        """Returns the memory use on the model's devices in order, then in each host memory kind."""
        uses: list[Use] = []

        def report(
            name: bytes,
            is_device: bool,
            weight_bytes: int,
            context_bytes: int,
            free_bytes: int,
            total_bytes: int,
        ) -> None:
            use = Use(
                device=name.decode() if is_device else HOST,
                weight_bytes=weight_bytes,
                context_bytes=context_bytes,
                free_bytes=free_bytes,
                total_bytes=total_bytes,
            )
            uses.append(use)

        measure = common.function("spectune_memory", ctypes.c_bool, _POINTER, _Report)
        if not measure(self.handle, _Report(report)):
            raise SpectuneError(f"Could not measure {self.weights.path}: {common.last_error()}.")
        return uses


class _Layout(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("model", ctypes.POINTER(llama_cpp.llama_model_params)),
        ("context", ctypes.POINTER(llama_cpp.llama_context_params)),
    )


def fit(
    target: Layout,
    drafter: Layout | None,
    placement: Placement,
    margin_bytes: Sequence[int],
    least_context: int | None,
) -> tuple[Placement, int]:
    """Fills in what `placement` leaves open. Returns it and the context size (0 if none is chosen).

    With no `least_context`, the size stays as it is. The drafter's follows the target's.
    """
    model, context = _copies(target)
    asked = placement.params()
    for name in "n_gpu_layers", "tensor_split", "tensor_buft_overrides":
        setattr(model, name, getattr(asked, name))
    if least_context:
        context.n_ctx = 0
    devices = placement.devices()
    max_devices = max(len(devices), llama_cpp.llama_max_devices())
    split = (ctypes.c_float * max_devices)()
    margins = (ctypes.c_size_t * max_devices)(*margin_bytes)
    overrides = (TensorOverride * llama_cpp.llama_max_tensor_buft_overrides())()
    types = (_POINTER, _POINTER, ctypes.c_bool, _POINTER, _POINTER, _POINTER, ctypes.c_uint32)
    library.take_error()
    status = common.function("spectune_fit", ctypes.c_int, *types)(
        _reference(target, model, context),
        drafter and _reference(drafter, *_copies(drafter)),
        bool(drafter and drafter.weights is target.weights),
        split,
        overrides,
        margins,
        least_context or 0,
    )
    if status == _ERROR:
        raise SpectuneError(
            f"Could not fit {target.weights.path}: {library.take_error()}. Try --fit off."
        )
    if model.n_gpu_layers != asked.n_gpu_layers:
        names = {device.buffer_type: device.name for device in devices}
        moved = []
        for override in overrides:
            if not override.pattern:
                break
            moved.append((override.pattern.decode(), names.get(override.buffer_type, HOST)))
        placement = replace(
            placement,
            gpu_layers=model.n_gpu_layers,
            tensor_split=tuple(split[: len(devices)]) if any(split) else (),
            overrides=tuple(moved),
        )
    return placement, context.n_ctx


@cache
def performance_cores() -> int:
    """Returns the number of physical cores, without Intel's and Apple's efficiency cores."""
    return int(common.function("spectune_performance_cores", ctypes.c_int)())


def _copies(layout: Layout) -> tuple[Any, Any]:
    context = llama_cpp.llama_context_params.from_buffer_copy(layout.params)
    context.n_samplers = 0  # A sampler serves one context only.
    model = llama_cpp.llama_model_params.from_buffer_copy(layout.weights.params)
    return model, context


def _reference(layout: Layout, model: Any, context: Any) -> Any:
    path = bytes(layout.weights.path)
    return ctypes.byref(_Layout(path, ctypes.pointer(model), ctypes.pointer(context)))
