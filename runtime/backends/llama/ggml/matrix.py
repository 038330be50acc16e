"""Matrices outside any model's graph: rows read from a GGUF file, and products on ggml."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.ggml.graph import Graph, quantise, row_bytes
from spectune.runtime.backends.llama.model.tensors import Stored, stored_tensors
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError

Floats = NDArray[np.float32]

_BLOCK = 32
_ROUGH_TYPE = "q4_0"
_CHUNK_ROWS = 512


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_size", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantised", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class Rows:
    """A tensor with a row for each token. Only the rows that are asked for are read."""

    def __init__(self, stored: Stored, count: int) -> None:
        find = library.ggml("ggml_get_type_traits", ctypes.POINTER(TypeTraits), ctypes.c_int)
        traits = find(library.tensor_type(stored.type_name)).contents
        self.type_name = stored.type_name
        shape = (count, stored.size // count)
        mapped = np.memmap(stored.path, np.uint8, mode="r", offset=stored.offset, shape=shape)
        self.blocks = np.asarray(mapped)
        self.width: int = self.blocks.shape[1] // traits.block_bytes * traits.block_size
        self._to_float = traits.to_float

    def __getitem__(self, tokens: NDArray[np.integer[Any]]) -> Floats:
        blocks: NDArray[np.uint8] = self.blocks[tokens]
        if self.type_name == "f32":
            return blocks.view(np.float32)
        values = np.empty((len(tokens), self.width), np.float32)
        self._to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values

    def roughly(self, tokens: NDArray[np.integer[Any]]) -> tuple[NDArray[np.uint8], str]:
        """Returns those rows' blocks at about four bits a weight, and the name of their type."""
        if self.width % _BLOCK or self.blocks.shape[1] <= row_bytes(_ROUGH_TYPE, self.width):
            return self.blocks[tokens], self.type_name
        chunks = np.array_split(tokens, len(tokens) // _CHUNK_ROWS + 1)
        return np.vstack([quantise(self[chunk], _ROUGH_TYPE) for chunk in chunks]), _ROUGH_TYPE


class TokenRows(NamedTuple):
    """What a model knows of each token."""

    embeddings: Rows
    outputs: Rows

    @classmethod
    def of(cls, weights: Weights) -> "TokenRows":
        stored = {tensor.name: tensor for tensor in stored_tensors(weights.path)}
        embeddings = stored.get("token_embd.weight")
        if not embeddings:
            raise ConfigError(f"{weights.path} has no token embeddings that a head could borrow.")
        outputs = stored.get("output.weight", embeddings)
        size = weights.vocabulary.size
        return cls(embeddings=Rows(embeddings, size), outputs=Rows(outputs, size))


def product(
    graph: Graph, values: NDArray[Any], type_name: str | None = None
) -> Callable[[Floats], Floats]:
    """Returns a function that gives `inputs @ values.T`, valid until its next call.

    With a type's name, `values` are its blocks. Otherwise they are quantised, if they can be.
    """
    if not type_name and values.shape[1] % _BLOCK == 0:
        type_name = "q8_0"
        values = quantise(values, type_name)
    weights = graph.weights(values, type_name)
    plans: dict[int, tuple[int, Floats, Floats]] = {}

    def multiply(inputs: Floats) -> Floats:
        count = len(inputs)
        if count > 4:  # Wider batches share the plan of the next power of two.
            count = 1 << (count - 1).bit_length()
        if count not in plans:
            source = graph.tensor(np.zeros((count, inputs.shape[1]), np.float32))
            result = graph.call("mul_mat", weights, source)
            plan = graph.build(result)
            plans[count] = (
                plan,
                graph.view(source).reshape(count, -1),
                graph.view(result).reshape(count, -1),
            )
        plan, sources, results = plans[count]
        sources[: len(inputs)] = inputs
        graph.run(plan)
        return results[: len(inputs)]

    return multiply
