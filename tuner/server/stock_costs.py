"""What width costs llama-server, which has only stock kernels, while spectune runs on its own."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from spectune.bandit import Floats
from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import local_devices
from spectune.runtime.backends.llama.ggml.graph import can_quantise
from spectune.runtime.backends.llama.ggml.products import Products
from spectune.runtime.backends.llama.model.tensors import type_bytes
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.errors import ConfigError
from spectune.tuner.loading.fingerprint import digest
from spectune.tuner.loading.models import Models
from spectune.tuner.loading.setup import ModelSetup
from spectune.tuner.policy.costs.table import VERIFY_WIDTHS, Stock
from spectune.tuner.util.files import write_atomically
from spectune.tuner.util.reading import parse_json, read_text

_WIDTHS = (1, 2, 3, 4, 5, 8, 9, 17)
_ROUNDS = 2
_MAX_BYTES = 64 * 2**20
"""A CPU whose cache holds all of this makes one token look cheap, which errs against drafting."""
_MAX_SPREAD = 1.25
"""Rounds whose curves differ by more were disturbed, and their result is not kept."""


class _Timings(BaseModel):
    seconds: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(
        min_length=len(_WIDTHS), max_length=len(_WIDTHS)
    )


def stock_costs(models: Models, cache_dir: Path) -> Stock:
    draft_sizes = {}
    if models.draft and (copy := models.draft.weights.copy):
        file_bytes = type_bytes(models.draft.weights.path).total()
        draft_sizes[ModelDrafter.name] = file_bytes / (type_bytes(copy).total() or file_bytes)
    return Stock(stock_curve(models.setup.target, cache_dir), draft_sizes)


def stock_curve(target: ModelSetup, cache_dir: Path) -> Floats:
    """Returns each width's cost in passes on stock kernels.

    It times their matrix products on weights of the target's main type. That holds up the start,
    so the timings are kept for all models of that type but the smallest, which are quick to time.
    """
    bytes_by_type = type_bytes(target.path)
    type_name = next((name for name, _ in bytes_by_type.most_common() if can_quantise(name)), "f32")
    size_bytes = min(bytes_by_type.total(), _MAX_BYTES)
    threads = target.kernels.threads
    machine = [library.build(), *map(str, local_devices())]
    key = digest(type_name, str(size_bytes), str(threads), *machine)
    path = cache_dir / "stock-costs" / f"{key}.json"
    with suppress(ConfigError, OSError):
        return _curve(parse_json(_Timings, read_text(path), str(path)))

    with Products(type_name, size_bytes, instructions=None, threads=threads) as products:
        rounds = np.array([[products.seconds(width) for width in _WIDTHS] for _ in range(_ROUNDS)])
    best_seconds = rounds.min(axis=0)
    timings = _Timings(seconds=best_seconds.tolist())
    slowdowns = np.log(rounds[0] / rounds[1])
    disturbed = np.count_nonzero(abs(slowdowns - np.median(slowdowns)) > np.log(_MAX_SPREAD))
    is_steady = disturbed <= 1  # The first product also starts the threads.
    if is_steady and size_bytes == _MAX_BYTES:
        with suppress(ConfigError, OSError):  # The next start then times them again.
            write_atomically(path, timings.model_dump_json(), is_private=False)
    return _curve(timings)


def _curve(timings: _Timings) -> Floats:
    widths = np.arange(1, VERIFY_WIDTHS + 1)
    # Beyond the widest that was timed, every token costs the same.
    extrapolation = np.maximum(1, widths / _WIDTHS[-1])
    curve: Floats = np.interp(widths, _WIDTHS, timings.seconds) * extrapolation
    return curve / curve.item(0)
