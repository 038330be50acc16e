"""Where a model's layers are asked to go."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import llama_cpp

from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.devices.device import HOST, Device, handles, local_gpus
from spectune.runtime.backends.llama.library import ggml
from spectune.runtime.errors import ConfigError

FITTED_LAYERS = -1
ALL_LAYERS = -2
NO_DEVICE = ("none",)

_SPLIT_MODES = ("none", "layer", "row", "tensor")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE = r"\.ffn_(up|down|gate)\."
_MAX_LAYERS = 512


class TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@dataclass(frozen=True, slots=True)
class Placement:
    gpu_layers: int | None = None
    """By default all layers are offloaded, if there is a device. Only ALL_LAYERS insists on one."""
    device_names: tuple[str, ...] = ()
    """By default the devices are the workers, and then this machine's GPUs."""
    tensor_split: tuple[float, ...] = ()
    cpu_moe: bool = False
    workers: tuple[str, ...] = ()
    split_mode: str = "layer"
    main_gpu: int = 0
    overrides: tuple[tuple[str, str], ...] = ()
    """Patterns of tensors' names, each with its device. The first that matches wins."""

    def devices(self) -> list[Device]:
        """Returns the devices that share the layers. Naming one that is not there is an error."""
        known = self._known()
        if self.gpu_layers == ALL_LAYERS and not known:
            raise ConfigError(
                "All layers were asked for on a GPU, but llama.cpp sees no GPU. Leave out -ngl all "
                "and -ngld all, or rebuild with SPECTUNE_BACKEND=cuda, vulkan or metal."
            )
        if not (known or self.device_names):
            return []
        devices = _pick(known, self.device_names) if self.device_names else known
        if len(self.tensor_split) > len(devices):
            raise ConfigError(
                f"--tensor-split has {len(self.tensor_split)} shares, but the devices to share "
                f"between are: {_names(devices)}. Give at most one share for each."
            )
        if devices and self.main_gpu >= len(devices) and self.split_mode in ("none", "row"):
            raise ConfigError(
                f"--main-gpu {self.main_gpu} is none of the devices, which are counted from 0: "
                f"{_names(devices)}."
            )
        if self.split_mode == "none":
            return devices[self.main_gpu : self.main_gpu + 1]
        return devices

    @property
    def is_offloaded(self) -> bool:
        return bool(self.devices()) and self.gpu_layers != 0

    @property
    def lacks_gpu(self) -> bool:
        """Whether the placement asks for GPUs where there are none."""
        wants_gpu = (self.gpu_layers or 0) > 0 or self.tensor_split or self.split_mode != "layer"
        return bool(wants_gpu) and not self._known()

    @property
    def keeps_tensors_on_cpu(self) -> bool:
        return self.cpu_moe or any(device == HOST for _, device in self.overrides)

    def left_open(self) -> "Placement":
        """Returns a placement on the same devices, with all that fitting can choose unset."""
        return replace(self, gpu_layers=None, tensor_split=(), cpu_moe=False, overrides=())

    def params(self) -> Any:
        """Returns a `llama_model_params`, which points into arrays that live as long as it does."""
        params: Any = llama_cpp.llama_model_default_params()
        devices = self.devices()
        params.n_gpu_layers = FITTED_LAYERS if self.gpu_layers is None else self.gpu_layers
        params.device_array = handles(devices)
        # Left to choose, llama.cpp drops an integrated GPU that stands beside a dedicated one.
        if self.device_names or self.workers or self.split_mode == "none":
            params.devices = ctypes.addressof(params.device_array)
        if devices:
            params.split_mode = _SPLIT_MODES.index(self.split_mode)
            params.main_gpu = max(self.main_gpu, 0) if self.split_mode == "row" else 0
            shares = () if self.split_mode == "none" else self.tensor_split
            array_type = ctypes.c_float * max(len(devices), llama_cpp.llama_max_devices())
            params.tensor_split = array_type(*shares)
        if overrides := self._tensor_overrides():
            params.override_array = (TensorOverride * (len(overrides) + 1))(*overrides)
            params.tensor_buft_overrides = ctypes.addressof(params.override_array)
        return params

    def _tensor_overrides(self) -> list[TensorOverride]:
        overrides = list(self.overrides)
        if self.cpu_moe:
            overrides.append((_EXPERTS, HOST))
        return [
            TensorOverride(pattern.encode(), self._buffer_type(device_name))
            for pattern, device_name in overrides
        ]

    def _known(self) -> list[Device]:
        remote = [device for worker in self.workers for device in rpc.connect(worker)]
        return remote + local_gpus()

    def _buffer_type(self, name: str) -> int:
        if name == HOST:
            return int(ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)())
        # llama.cpp aborts on a tensor whose device has none of the model's backends.
        devices = self.devices()
        for device in devices:
            if name in (device.name, device.buffer_name):
                return device.buffer_type
        raise ConfigError(
            f"--override-tensor names {name!r}, but this model's devices are: "
            f"{', '.join([HOST, *(device.name for device in devices)])}."
        )


def first_layers_on_cpu(*, experts: int = 0, dense: int = 0) -> tuple[tuple[str, str], ...]:
    """Returns overrides that keep the feed-forward weights of so many layers on the CPU."""
    overrides = []
    for layers, tensor_pattern in (experts, _EXPERTS), (dense, _DENSE):
        if layers:
            numbers = "|".join(map(str, range(min(layers, _MAX_LAYERS))))
            overrides.append((rf"blk\.({numbers}){tensor_pattern}", HOST))
    return tuple(overrides)


def _pick(known: list[Device], names: tuple[str, ...]) -> list[Device]:
    if names == NO_DEVICE:
        return []
    by_name = {device.name: device for device in known}
    for name in names:
        if name not in by_name:
            raise ConfigError(
                f"There is no device {name!r} to put layers on. llama.cpp sees: {_names(known)}. "
                "Say none for the CPU, or run `spectune doctor` to see why a GPU is missing."
            )
    return [by_name[name] for name in names]


def _names(devices: list[Device]) -> str:
    return ", ".join(device.name for device in devices) or "only the CPU"
