"""What a model's layers can be put on."""

import ctypes
from dataclasses import dataclass, field

from spectune.runtime.backends.llama.library import ggml

HOST = "CPU"
MIB = 2**20

_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: dedicated and integrated.


@dataclass(frozen=True, slots=True)
class Device:
    """A device's repr is part of the key of saved state."""

    name: str
    description: str
    is_gpu: bool
    handle: int = field(repr=False)
    is_remote: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, handle: int, *, is_remote: bool = False) -> "Device":
        name = ggml("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)(handle)
        about = ggml("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)(handle)
        kind = ggml("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(handle)
        return cls(
            name=name.decode(),
            description=about.decode().strip(),
            is_gpu=kind in _GPU_TYPES,
            handle=handle,
            is_remote=is_remote,
        )

    @property
    def buffer_type(self) -> int:
        kind = ggml("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p)
        return int(kind(self.handle))

    @property
    def buffer_name(self) -> str:
        """What llama-server's --override-tensor calls the device's memory."""
        name = ggml("ggml_backend_buft_name", ctypes.c_char_p, ctypes.c_void_p)
        return str(name(self.buffer_type).decode())

    def summary(self) -> str:
        free_bytes, total_bytes = self.memory_bytes()
        free_mib = free_bytes // MIB
        total_mib = total_bytes // MIB
        return f"{self.name}: {self.description}, {free_mib} of {total_mib} MiB free"

    def memory_bytes(self) -> tuple[int, int]:
        """Returns the free and the total memory. A CPU calls all of its memory free."""
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        read = ggml("ggml_backend_dev_memory", None, *[ctypes.c_void_p] * 3)
        read(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


def local_devices() -> list[Device]:
    count = ggml("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    return [Device.of(get(index)) for index in range(count())]


def local_gpus() -> list[Device]:
    return [device for device in local_devices() if device.is_gpu]


def handles(devices: list[Device]) -> ctypes.Array[ctypes.c_void_p]:
    """Returns the devices' handles as a C array, with NULL at the end."""
    return (ctypes.c_void_p * (len(devices) + 1))(*(device.handle for device in devices))
