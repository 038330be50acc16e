"""Where llama.cpp has put each of a model's tensors. A dry run knows that too."""

import ctypes
import math
import re
from dataclasses import dataclass

from spectune.runtime.backends.llama import common
from spectune.runtime.backends.llama.devices.device import HOST
from spectune.runtime.backends.llama.library import ggml
from spectune.runtime.backends.llama.model.weights import Weights

_POINTER = ctypes.c_void_p
_Report = ctypes.CFUNCTYPE(None, _POINTER)
_EMBEDDING = "token_embd.weight"
_OUTPUT = "output.weight"
_NOT_MULTIPLIED = re.compile(
    r"(embd|embedding|embed_tokens|token_types|_ape|rel_b|tid2eid|time_mix_first|markov_w1"
    r"|selector_predecessor|selector_successor|conv|conv_base|conv1d(_[qkv])?)\.weight$"
)
"""Lookup tables and convolutions, which have two dimensions as a matrix does."""


class _Tensor(ctypes.Structure):
    """Mirrors the start of ggml_tensor."""

    _fields_ = (("type", ctypes.c_int), ("buffer", _POINTER), ("shape", ctypes.c_int64 * 4))


@dataclass(frozen=True, slots=True)
class PlacedTensor:
    name: str
    type_name: str
    shape: tuple[int, ...]
    """In ggml's order: columns, rows, and then the two dimensions of a stack."""
    size_bytes: int
    buffer_name: str
    device: str

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked_matrices(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def is_routed(self) -> bool:
        """Whether it is a stack of experts, of which a token meets only some."""
        return "exps." in self.name


def placed_tensors(weights: Weights) -> list[PlacedTensor]:
    """Returns every tensor that the model holds. One that is in two buffers comes twice."""
    addresses: list[int] = []
    list_tensors = common.function("spectune_list_tensors", None, _POINTER, _Report)
    list_tensors(weights.handle, _Report(addresses.append))
    return [_describe(address) for address in addresses]


def multiplied(tensors: list[PlacedTensor]) -> list[PlacedTensor]:
    """Returns the matrices that a pass multiplies by."""
    matrices = [tensor for tensor in tensors if _is_matrix(tensor)]
    embeddings = [tensor for tensor in tensors if tensor.name == _EMBEDDING]
    if embeddings and not any(tensor.name == _OUTPUT for tensor in tensors):
        # The embedding is the output layer too. Of two copies, the plainer one is for lookups.
        matrices.append(max(embeddings, key=_specialisation))
    return matrices


def _is_matrix(tensor: PlacedTensor) -> bool:
    has_rows = min(tensor.shape[:2]) > 1
    return has_rows and tensor.name.endswith(".weight") and not _NOT_MULTIPLIED.search(tensor.name)


def _specialisation(tensor: PlacedTensor) -> tuple[bool, bool]:
    return tensor.device != HOST, tensor.buffer_name not in ("CPU", "CPU_Mapped")


def _describe(address: int) -> PlacedTensor:
    tensor = _Tensor.from_address(address)
    name = ggml("ggml_get_name", ctypes.c_char_p, _POINTER)(address)
    type_name = ggml("ggml_type_name", ctypes.c_char_p, ctypes.c_int)(tensor.type)
    buffer_type = ggml("ggml_backend_buffer_get_type", _POINTER, _POINTER)(tensor.buffer)
    buffer_name = ggml("ggml_backend_buft_name", ctypes.c_char_p, _POINTER)(buffer_type)
    return PlacedTensor(
        name=name.decode(errors="replace"),
        type_name=type_name.decode(),
        shape=tuple(tensor.shape),
        size_bytes=ggml("ggml_nbytes", ctypes.c_size_t, _POINTER)(address),
        buffer_name=buffer_name.decode(),
        device=_device_of(buffer_type),
    )


def _device_of(buffer_type: int) -> str:
    """A GPU's pinned memory is the host's, though it is listed under the GPU."""
    if ggml("ggml_backend_buft_is_host", ctypes.c_bool, _POINTER)(buffer_type):
        return HOST
    device = ggml("ggml_backend_buft_get_device", _POINTER, _POINTER)(buffer_type)
    name = ggml("ggml_backend_dev_name", ctypes.c_char_p, _POINTER)
    return str(name(device).decode()) if device else HOST
