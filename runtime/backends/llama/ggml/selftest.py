"""Holds our kernels to stock's answers, before any model depends on them."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import Graph, Tensor, row_bytes
from spectune.runtime.backends.llama.native import KernelsError

_TOLERANCE = 0.03
"""A share of the results' norm. Ours and stock's round activations differently, by under 1%."""
_THREADS = 2
_ROWS = 24
_COLUMNS = 512
_TAME_BYTES = (0x20, 0x40)
"""In this range, any bytes are finite weights of any type. Some types are slow to quantise."""


@cache
def best_instruction_set() -> str:
    """Returns the fastest instruction set that this CPU can run, once it has passed the check."""
    runnable = native.instruction_sets()
    if not runnable:
        raise KernelsError("this CPU has neither AVX2 nor Arm's dot product")
    check(runnable[0])
    return runnable[0]


def check(instructions: str) -> None:
    with Graph(instructions, _THREADS) as ours, Graph(None, _THREADS) as stock:
        for name, operation in _operations():
            result = np.float64(ours.evaluate(operation(ours)))
            if ours.buffer_names != {native.BUFFER_NAME}:
                raise KernelsError("this build of llama.cpp does not offer them any weights")
            expected = np.float64(stock.evaluate(operation(stock)))
            error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            if not error <= _TOLERANCE:
                raise KernelsError(
                    f"the self-test failed: the {instructions} {name} is {error:.0%} away from "
                    "stock's"
                )


def _operations() -> Iterator[tuple[str, Callable[[Graph], Tensor]]]:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    tokens = noise(7, _COLUMNS)
    for type_name in native.TYPES:
        shape = (_ROWS, row_bytes(type_name, _COLUMNS))
        blocks = random.integers(*_TAME_BYTES, shape, np.uint8)
        yield f"{type_name} product", partial(_product, blocks, type_name, tokens)

    mask = np.triu(np.full((5, 64), -np.inf, np.float16), 40)
    inputs = [noise(4, 5, 64), *noise(2, 2, 64, 64).astype(np.float16), mask]
    yield "attention", partial(_attention, inputs)


def _product(blocks: np.ndarray, type_name: str, tokens: np.ndarray, graph: Graph) -> Tensor:
    weights = (graph.weights if graph.instructions else graph.tensor)(blocks, type_name)
    return graph.call("mul_mat", weights, graph.tensor(tokens))


def _attention(inputs: list[np.ndarray], graph: Graph) -> Tensor:
    return graph.call("flash_attn_ext", *map(graph.tensor, inputs), 0.125, 0.0, 0.0)
