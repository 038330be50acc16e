"""Single ggml operations on the CPU, outside any model."""

import ctypes
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama import library, native
from spectune.runtime.backends.llama.library import ggml

Tensor = int
"""The address of a ggml_tensor."""

_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_size_t
_INDEX = ctypes.c_int64
_INT = ctypes.c_int
_C_TYPES = {float: ctypes.c_float, int: _POINTER, type(None): _POINTER}
_NUMPY_TYPES = {"float32": "f32", "float16": "f16", "int32": "i32"}
_CONTEXT_BYTES = 2**22
_MOST_NODES = 512
_WEIGHTS_USAGE = 1


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", _SIZE), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


def can_quantise(type_name: str) -> bool:
    """Some types need an importance matrix, and some are not for weights."""
    number = library.tensor_type(type_name)
    is_quantised = ggml("ggml_is_quantized", ctypes.c_bool, _INT)(number)
    return type_name in ("f32", "f16", "bf16") or (is_quantised and not _needs_importance(number))


def row_bytes(type_name: str, columns: int) -> int:
    return int(ggml("ggml_row_size", _SIZE, _INT, _INDEX)(library.tensor_type(type_name), columns))


def quantise(values: NDArray[np.float32], type_name: str) -> NDArray[np.uint8]:
    """Returns each row as ggml's blocks, made by ggml's own quantiser."""
    number = library.tensor_type(type_name)
    columns = values.shape[-1]
    values = np.ascontiguousarray(values)
    blocks = np.empty((*values.shape[:-1], row_bytes(type_name, columns)), np.uint8)
    equal_importance = np.ones(columns, np.float32)
    importance = equal_importance.ctypes.data if _needs_importance(number) else None
    write = ggml("ggml_quantize_chunk", _SIZE, _INT, _POINTER, _POINTER, *[_INDEX] * 3, _POINTER)
    rows = values.size // columns
    write(number, values.ctypes.data, blocks.ctypes.data, 0, rows, columns, importance)
    return blocks


def _needs_importance(type_number: int) -> bool:
    return bool(ggml("ggml_quantize_requires_imatrix", ctypes.c_bool, _INT)(type_number))


class Graph(ExitStack):
    """Owns its tensors until it is closed. Shapes are numpy's, the reverse of ggml's."""

    def __init__(self, instructions: str | None, threads: int = 1) -> None:
        """`instructions` picks our kernels, and None picks stock."""
        super().__init__()
        self.instructions = instructions
        self._backend = ggml("ggml_backend_cpu_init", _POINTER)()
        self.callback(ggml("ggml_backend_free", None, _POINTER), self._backend)
        ggml("ggml_backend_cpu_set_n_threads", None, _POINTER, _INT)(self._backend, threads)
        new_context = ggml("ggml_init", _POINTER, _InitParams)
        self._context = new_context(_InitParams(_CONTEXT_BYTES, None, True))
        self.callback(ggml("ggml_free", None, _POINTER), self._context)
        self._plain = ggml("ggml_backend_cpu_buffer_type", _POINTER)()
        self._compute = ggml("ggml_backend_graph_compute", _INT, _POINTER, _POINTER)
        self.buffer_names: set[str] = set()
        """The names of the buffer types that hold the graph's weights."""

    def tensor(self, values: NDArray[Any], type_name: str | None = None) -> Tensor:
        """Returns a new tensor of the values. With a type's name, they are that type's blocks."""
        tensor = self._new(values, type_name)
        self._allocate(tensor, self._plain)
        return self._write(tensor, values)

    def weights(self, values: NDArray[Any], type_name: str | None = None, name: str = "") -> Tensor:
        """Returns a tensor of weights, placed as llama.cpp would place it.

        That is in the first extra buffer type that can multiply by them.
        """
        native.select(self.instructions)
        tensor = self._new(values, type_name)
        ggml("ggml_set_name", _POINTER, _POINTER, ctypes.c_char_p)(tensor, name.encode())
        buffer_type = self._plain
        for extra_type in _extra_buffer_types():
            if self._takes(extra_type, values, type_name):
                buffer_type = extra_type
                break
        self.buffer_names.add(
            ggml("ggml_backend_buft_name", ctypes.c_char_p, _POINTER)(buffer_type).decode()
        )
        buffer = self._allocate(tensor, buffer_type)
        ggml("ggml_backend_buffer_set_usage", None, _POINTER, _INT)(buffer, _WEIGHTS_USAGE)
        return self._write(tensor, values)

    def call(self, operation: str, *arguments: Tensor | float | None) -> Tensor:
        """Returns the result of ggml_<operation>, not yet computed."""
        types = [_C_TYPES[type(argument)] for argument in arguments]
        function = ggml(f"ggml_{operation}", _POINTER, _POINTER, *types)
        result: Tensor = function(self._context, *arguments)
        return result

    def build(self, *results: Tensor) -> int:
        """Returns a plan for `run`, of operations whose inputs are all ready."""
        new_graph = ggml("ggml_new_graph_custom", _POINTER, _POINTER, _SIZE, ctypes.c_bool)
        plan: int = new_graph(self._context, _MOST_NODES, False)
        for result in results:
            self._allocate(result, self._plain)
            ggml("ggml_build_forward_expand", None, _POINTER, _POINTER)(plan, result)
        return plan

    def run(self, plan: int) -> None:
        native.select(self.instructions)
        self._compute(self._backend, plan)

    def evaluate(self, result: Tensor) -> NDArray[np.float32]:
        """Computes the tensor, and returns a flat copy of its values."""
        self.run(self.build(result))
        return self.view(result).copy()

    def view(self, tensor: Tensor) -> NDArray[np.float32]:
        """Returns a flat view of the tensor, which is valid until the graph is closed."""
        count = ggml("ggml_nelements", _INDEX, _POINTER)(tensor)
        first = ggml("ggml_get_data", ctypes.POINTER(ctypes.c_float), _POINTER)(tensor)
        return np.ctypeslib.as_array(first, (count,))

    def _new(self, values: NDArray[Any], type_name: str | None) -> Tensor:
        number = library.tensor_type(type_name or _NUMPY_TYPES[values.dtype.name])
        shape = [*values.shape[:-1], _columns(values, number)][::-1]
        new = ggml("ggml_new_tensor", _POINTER, _POINTER, _INT, _INT, _POINTER)
        tensor: Tensor = new(self._context, number, len(shape), (_INDEX * len(shape))(*shape))
        return tensor

    def _allocate(self, tensor: Tensor, buffer_type: int) -> int:
        size = ggml("ggml_backend_buft_get_alloc_size", _SIZE, _POINTER, _POINTER)
        buffer = self._buffer(buffer_type, size(buffer_type, tensor))
        start = ggml("ggml_backend_buffer_get_base", _POINTER, _POINTER)(buffer)
        ggml("ggml_backend_tensor_alloc", _INT, *[_POINTER] * 3)(buffer, tensor, start)
        return buffer

    def _buffer(self, buffer_type: int, size: int) -> int:
        allocate = ggml("ggml_backend_buft_alloc_buffer", _POINTER, _POINTER, _SIZE)
        buffer = allocate(buffer_type, size)
        if not buffer:
            raise MemoryError(f"ggml could not allocate {size} bytes")
        self.callback(ggml("ggml_backend_buffer_free", None, _POINTER), buffer)
        return int(buffer)

    def _write(self, tensor: Tensor, values: NDArray[Any]) -> Tensor:
        values = np.ascontiguousarray(values)
        write = ggml("ggml_backend_tensor_set", None, _POINTER, _POINTER, _SIZE, _SIZE)
        write(tensor, values.ctypes.data, 0, values.nbytes)
        return tensor

    def _takes(self, buffer_type: int, values: NDArray[Any], type_name: str | None) -> bool:
        """Says whether the buffer type can multiply by such weights.

        It asks as the loader does, with a tensor that has an empty buffer and no data.
        """
        weights = self._new(values, type_name)
        buffer_field = _POINTER.from_address(weights + ctypes.sizeof(_POINTER))  # After the type.
        buffer_field.value = self._buffer(buffer_type, 0)
        number = library.tensor_type(type_name or _NUMPY_TYPES[values.dtype.name])
        tokens = self._new(np.empty((1, _columns(values, number)), np.float32), None)
        if values.ndim == 2:
            product = self.call("mul_mat", weights, tokens)
        else:
            experts = self._new(np.empty((1, 1), np.int32), None)
            product = self.call("mul_mat_id", weights, tokens, experts)
        supports = ggml("ggml_backend_supports_op", ctypes.c_bool, _POINTER, _POINTER)
        return bool(supports(self._backend, product))


def _columns(values: NDArray[Any], type_number: int) -> int:
    block_bytes = ggml("ggml_type_size", _SIZE, _INT)(type_number)
    block_size = ggml("ggml_blck_size", _INDEX, _INT)(type_number)
    return int(values.shape[-1] * values.itemsize // block_bytes * block_size)


def _extra_buffer_types() -> list[int]:
    backend = ggml("ggml_backend_cpu_reg", _POINTER)()
    find = ggml("ggml_backend_reg_get_proc_address", _POINTER, _POINTER, ctypes.c_char_p)
    address = find(backend, b"ggml_backend_dev_get_extra_bufts")
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(address)(None)
    types: list[int] = []
    while listed[len(types)]:
        types.append(listed[len(types)])
    return types
