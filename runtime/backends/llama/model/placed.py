"""Where llama.cpp has put each of a model's tensors. A dry run knows that too."""

import ctypes
import math
import re
from dataclasses import dataclass
from typing import Any

import llama_cpp

from spectune.runtime.backends.llama.devices.device import HOST
from spectune.runtime.backends.llama.library import ggml
from spectune.runtime.backends.llama.model.weights import Weights

_POINTER = ctypes.c_void_p
_COUNT_SYMBOL = "_ZNK11llama_model9n_tensorsEv"
_LIST_SYMBOLS = (
    "_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model",  # With libstdc++.
    "_Z29llama_internal_get_tensor_mapPK11llama_model",  # With libc++.
)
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


def placed_tensors(weights: Weights) -> list[PlacedTensor]:
    """Returns every tensor that the model holds. One that is in two buffers comes twice."""
    return [_describe(address) for address in _addresses(weights)]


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


def _addresses(weights: Weights) -> list[int]:
    """Reads a std::vector of pairs, each of a std::string and a tensor's address."""
    libllama: Any = llama_cpp.llama_cpp._lib
    count = ctypes.CFUNCTYPE(ctypes.c_size_t, _POINTER)((_COUNT_SYMBOL, libllama))(weights.handle)
    if not count:
        return []
    symbol = next(symbol for symbol in _LIST_SYMBOLS if hasattr(libllama, symbol))
    get_vector = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)((symbol, libllama))
    start, end = get_vector(weights.handle)[:2]
    words = (ctypes.c_size_t * ((end - start) // ctypes.sizeof(_POINTER))).from_address(start)
    pair_words = len(words) // count
    return list(words[pair_words - 1 :: pair_words])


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
