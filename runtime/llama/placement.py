"""Where a model's layers are asked to go."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import llama_cpp

from spectune.runtime.errors import ConfigError
from spectune.runtime.llama import rpc
from spectune.runtime.llama.devices import Device, handles, local_gpus
from spectune.runtime.llama.library import ggml

ALL_LAYERS = -1
NO_DEVICE = ("none",)
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
"""The tensors that llama-server's --cpu-moe moves."""


@dataclass(frozen=True, slots=True)
class Placement:
    gpu_layers: int | None = None
    """By default all of them, where there is a device."""
    device_names: tuple[str, ...] = ()
    """By default the workers, and then this machine's GPUs."""
    tensor_split: tuple[float, ...] = ()
    cpu_moe: bool = False
    workers: tuple[str, ...] = ()

    def devices(self) -> list[Device]:
        """The devices that share the layers. Asking for one that is not there is an error."""
        known = [each for worker in self.workers for each in rpc.connect(worker)] + local_gpus()
        devices = _pick(known, self.device_names) if self.device_names else known
        if self.gpu_layers and not known:
            raise ConfigError(
                "GPU layers were asked for, but llama.cpp sees no GPU. Leave out -ngl and -ngld, "
                "or rebuild with SPECTUNE_BACKEND=cuda or metal."
            )
        if len(self.tensor_split) > len(devices):
            raise ConfigError(
                f"--tensor-split has {len(self.tensor_split)} shares, but the devices to share "
                f"between are: {_names(devices)}. Give at most one share for each."
            )
        return devices

    @property
    def is_offloaded(self) -> bool:
        return bool(self.devices()) and self.gpu_layers != 0

    @contextmanager
    def params(self) -> Iterator[llama_cpp.llama_model_params]:
        """They point into arrays that live only as long as this block."""
        params, devices = llama_cpp.llama_model_default_params(), handles(self.devices())
        params.n_gpu_layers = ALL_LAYERS if self.gpu_layers is None else self.gpu_layers
        # Left to choose, llama.cpp drops an integrated GPU that stands beside a dedicated one.
        if self.device_names or self.workers:
            params.devices = ctypes.addressof(devices)
        params.tensor_split = (ctypes.c_float * max(len(devices), llama_cpp.llama_max_devices()))(
            *self.tensor_split
        )
        pattern = ctypes.create_string_buffer(EXPERT_TENSORS.encode())
        host_memory = ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), host_memory)
        if self.cpu_moe:
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        yield params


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
