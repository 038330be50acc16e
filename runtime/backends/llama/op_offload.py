"""Whether llama.cpp would send weights that are in RAM to a device, for one wide pass."""

import ctypes

import numpy as np

from spectune.runtime.backends.llama.devices.device import Device
from spectune.runtime.backends.llama.ggml.graph import Graph
from spectune.runtime.backends.llama.library import ggml

_COLUMNS = 32


def takes_batch(device: Device, tokens: int) -> bool:
    """Asks the device, as llama.cpp's scheduler does. A worker takes none."""
    wants = ggml("ggml_backend_dev_offload_op", ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
    with Graph(None) as graph:
        matrix = graph.tensor(np.zeros((_COLUMNS, _COLUMNS), np.float32))
        batch = graph.tensor(np.zeros((tokens, _COLUMNS), np.float32))
        return bool(wants(device.handle, graph.call("mul_mat", matrix, batch)))
