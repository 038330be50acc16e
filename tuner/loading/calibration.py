"""Measures which threads, attention and weight layout are fastest for a model on this machine."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

import structlog
from pydantic import BaseModel
from tqdm import tqdm

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import Context, Feed
from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.loading.setup import Kernels, ModelSetup
from spectune.tuner.util.files import write_atomically
from spectune.tuner.util.reading import parse_json, read_text

TARGET_WIDTHS = (1, 2, 4, 8)
DRAFT_WIDTHS = (1, 1, 2, 4)
"""A draft model's passes are mostly of one token."""

_MIN_GAIN = 1.02
"""A smaller gain is as likely to be noise, and any change of kernels starts learning afresh."""

_log = structlog.get_logger()


class Trial(BaseModel):
    kernels: Kernels
    speedup: float
    """Over the best kernels before it: the median of the rounds, in which the two took turns."""
    slowest: float
    fastest: float


class Calibration(BaseModel):
    version: Literal[1] = 1
    model: str
    kernels: Kernels
    trials: list[Trial]


def read_calibration(state_dir: Path, setup: ModelSetup) -> Kernels | None:
    path = _path(state_dir, setup)
    try:
        return (
            parse_json(Calibration, read_text(path), str(path)).kernels if path.exists() else None
        )
    except (ConfigError, OSError) as error:
        _log.warning("ignoring calibration; run `spectune calibrate` again", reason=str(error))
        return None


def save_calibration(state_dir: Path, setup: ModelSetup, calibration: Calibration) -> None:
    write_atomically(
        _path(state_dir, setup), calibration.model_dump_json(indent=2), is_private=False
    )


def calibrate(
    setup: ModelSetup, chosen: set[str], widths: tuple[int, ...], depth: int, rounds: int
) -> Calibration:
    """Changes one setting at a time, other than those in `chosen`, and keeps it if it wins."""
    best, trials = setup.kernels, []
    if setup.needs_flash_attn:
        chosen = chosen | {"flash_attn"}
    if setup.kernel_set.instructions:  # Without either, they would not be our kernels.
        chosen = chosen | {"flash_attn", "repack"}
    with ExitStack() as stack:
        loaded: dict[tuple[bool, str], LlamaContext] = {}
        weights: dict[bool, Weights] = {}

        def seconds(kernels: Kernels, width: int) -> float:
            if kernels.repack not in weights:
                fresh = setup.with_kernels({"repack": kernels.repack}).load()
                weights[kernels.repack] = stack.enter_context(closing(fresh))
            if (key := (kernels.repack, kernels.flash_attn)) not in loaded:
                context = LlamaContext(
                    weights[kernels.repack],
                    size=depth + 64,
                    threads=best.threads,
                    flash_attention=kernels.flash_attn,
                    cache_types=setup.cache_types,
                    snapshots=setup.snapshots,
                    extra_params=setup.context_params,
                )
                loaded[key] = stack.enter_context(closing(context))
                fill(context, depth)
            loaded[key].set_threads(kernels.threads)
            return time_pass(loaded[key], width)

        changes = [change for change in _changes(best) if not change.keys() & chosen]
        for change in tqdm(changes, desc=f"Calibrating {setup.path.name}", unit="trial"):
            candidate = best.model_copy(update=change)
            ratios = [
                math.prod(seconds(best, width) / seconds(candidate, width) for width in widths)
                ** (1 / len(widths))
                for _ in range(rounds)
            ]
            speedup = statistics.median(ratios)
            trials.append(
                Trial(kernels=candidate, speedup=speedup, slowest=min(ratios), fastest=max(ratios))
            )
            best = candidate if speedup > _MIN_GAIN else best
    return Calibration(model=setup.path.name, kernels=best, trials=trials)


def fill(context: Context, depth: int) -> None:
    """Gives slot 0 that much context. What a pass costs does not depend on what it says."""
    context.keep(0, 0)
    while (missing := depth - len(context.cached[0])) > 0:
        context.decode([Feed(0, _filler(min(missing, context.batch_size)), 0)])


def time_pass(context: LlamaContext, width: int, rows: int | None = None) -> float:
    before = list(context.cached[0])
    saved = context.save(0) if context.weights.is_recurrent and before else None
    started = time.perf_counter()
    context.decode([Feed(0, _filler(width), min(rows or width, context.max_rows))])
    seconds = time.perf_counter() - started
    if saved:
        context.load(0, before, saved)
    else:
        context.keep(0, len(before))
    return seconds


def _filler(count: int) -> list[int]:
    """Varied, so that a mixture of experts is routed as it would be by text."""
    return [32 + 37 * index % 211 for index in range(count)]


def _changes(kernels: Kernels) -> Iterator[Mapping[str, object]]:
    cores = usable_cores()
    counts = {cores, cores * 3 // 4, cores // 2, cores // 4} - {0, kernels.threads}
    yield from ({"threads": count} for count in sorted(counts, reverse=True))
    yield {"flash_attn": "on" if kernels.flash_attn == "off" else "off"}
    yield {"repack": not kernels.repack}


def _path(state_dir: Path, setup: ModelSetup) -> Path:
    return state_dir / f"calibration-{setup.key(with_kernels=False)}.json"
