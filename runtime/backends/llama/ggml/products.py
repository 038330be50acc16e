"""Matrix products like those of a pass, to time without loading a model."""

import math
import time

import numpy as np

from spectune.runtime.backends.llama.ggml.graph import Graph, quantise

_COLUMNS = 2048
_ROWS = 4096
_DISTINCT_ROWS = 16


class Products(Graph):
    """Holds at least `size_bytes` of weights of one type. Below the CPU's cache, RAM is untimed."""

    def __init__(
        self, type_name: str, size_bytes: int, instructions: str | None, threads: int
    ) -> None:
        super().__init__(instructions, threads)
        self._random = np.random.default_rng(0)
        rows = quantise(self._noise(_DISTINCT_ROWS), type_name)
        repeats = min(_ROWS // _DISTINCT_ROWS, math.ceil(size_bytes / rows.nbytes))
        matrix = np.tile(rows, (repeats, 1))
        count = math.ceil(size_bytes / matrix.nbytes)
        self._matrices = [self.weights(matrix, type_name) for _ in range(count)]
        self._plans: dict[int, int] = {}
        self.weight_count = count * len(matrix) * _COLUMNS
        self.size_bytes = count * matrix.nbytes

    def seconds(self, width: int) -> float:
        if width not in self._plans:
            tokens = self.tensor(self._noise(width))
            results = (self.call("mul_mat", matrix, tokens) for matrix in self._matrices)
            self._plans[width] = self.build(*results)
        started = time.perf_counter()
        self.run(self._plans[width])
        return time.perf_counter() - started

    def _noise(self, rows: int) -> np.ndarray:
        return self._random.standard_normal((rows, _COLUMNS), np.float32)
