"""What width costs llama-server, which has only stock kernels, while spectune runs on its own."""

import numpy as np

from spectune.bandit import Floats
from spectune.runtime.backends.llama.ggml.graph import can_quantise
from spectune.runtime.backends.llama.ggml.products import Products
from spectune.runtime.backends.llama.model.tensors import type_bytes
from spectune.tuner.loading.setup import ModelSetup
from spectune.tuner.policy.costs.table import VERIFY_WIDTHS

_WIDTHS = (1, 2, 3, 4, 5, 8, 9, 17)
_ROUNDS = 2
_MAX_BYTES = 64 * 2**20
"""A CPU whose cache holds all of this makes one token look cheap, which errs against drafting."""


def measure_stock_curve(target: ModelSetup) -> Floats:
    """Returns each width's cost in passes on stock kernels.

    It times their matrix products on weights of the target's main type.
    """
    bytes_by_type = type_bytes(target.path)
    type_name = next((name for name, _ in bytes_by_type.most_common() if can_quantise(name)), "f32")
    size_bytes = min(bytes_by_type.total(), _MAX_BYTES)
    threads = target.kernels.threads
    with Products(type_name, size_bytes, instructions=None, threads=threads) as products:
        rounds = [[products.seconds(width) for width in _WIDTHS] for _ in range(_ROUNDS)]
    best_seconds = np.min(rounds, axis=0)
    widths = np.arange(1, VERIFY_WIDTHS + 1)
    # Beyond the widest that was timed, every token costs the same.
    extrapolation = np.maximum(1, widths / _WIDTHS[-1])
    curve: Floats = np.interp(widths, _WIDTHS, best_seconds) * extrapolation
    return curve / curve.item(0)
