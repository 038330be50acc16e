"""Holds our kernels to stock's answers, before any model depends on them."""

from collections.abc import Callable
from functools import cache

import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import Graph, Tensor, quantise
from spectune.runtime.backends.llama.native import KernelsError

_TOLERANCE = 0.03
"""A share of the results' norm. Ours and stock's round activations differently, by under 1%."""
_THREADS = 2


@cache
def best_instruction_set() -> str:
    """Returns the fastest instruction set that this CPU can run, once it has passed the check."""
    runnable = native.instruction_sets()
    if not runnable:
        raise KernelsError("this CPU has neither AVX2 nor Arm's dot product")
    check(runnable[0])
    return runnable[0]


def check(instructions: str) -> None:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    tokens = noise(7, 512)
    for type_name in native.TYPES:
        blocks = quantise(noise(24, 512), type_name)

        def product(graph: Graph, blocks: np.ndarray = blocks, name: str = type_name) -> Tensor:
            weights = graph.weights(blocks, name)
            if graph.instructions and graph.buffer_names != {native.BUFFER_NAME}:
                raise KernelsError("this build of llama.cpp does not offer them any weights")
            return graph.call("mul_mat", weights, graph.tensor(tokens))

        _compare(instructions, f"{type_name} product", product)

    mask = np.triu(np.full((5, 64), -np.inf, np.float16), 40)
    inputs = [noise(4, 5, 64), *noise(2, 2, 64, 64).astype(np.float16), mask]
    _compare(
        instructions,
        "attention",
        lambda graph: graph.call("flash_attn_ext", *map(graph.tensor, inputs), 0.125, 0.0, 0.0),
    )


def _compare(instructions: str, name: str, operation: Callable[[Graph], Tensor]) -> None:
    with Graph(instructions, _THREADS) as ours, Graph(None, _THREADS) as stock:
        result = ours.evaluate(operation(ours))
        expected = stock.evaluate(operation(stock))
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCE:
        raise KernelsError(
            f"the self-test failed: the {instructions} {name} is {error:.0%} away from stock's"
        )
