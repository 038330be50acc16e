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
    """The median speedup over the best kernels so far, from rounds in which the two took turns."""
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
        if not path.exists():
            return None
        return parse_json(Calibration, read_text(path), str(path)).kernels
    except (ConfigError, OSError) as error:
        _log.warning("ignoring calibration; run `spectune calibrate` again", reason=str(error))
        return None


def save_calibration(state_dir: Path, setup: ModelSetup, calibration: Calibration) -> None:
    path = _path(state_dir, setup)
    write_atomically(path, calibration.model_dump_json(indent=2), is_private=False)


class _PassTimer:
    """Times a model's passes on any kernels. What it loads stays open until `stack` closes."""

    def __init__(self, setup: ModelSetup, depth: int, stack: ExitStack) -> None:
        self._setup = setup
        self._depth = depth
        self._stack = stack
        self._weights_by_repack: dict[bool, Weights] = {}
        self._contexts: dict[tuple[bool, str], LlamaContext] = {}

    def speedup(self, best: Kernels, candidate: Kernels, widths: tuple[int, ...]) -> float:
        """Returns the geometric mean, over the widths, of the candidate's speedup over the best."""
        ratios = []
        for width in widths:
            best_seconds = self._seconds(best, width, fill_threads=best.threads)
            candidate_seconds = self._seconds(candidate, width, fill_threads=best.threads)
            ratios.append(best_seconds / candidate_seconds)
        return math.pow(math.prod(ratios), 1 / len(widths))

    def _seconds(self, kernels: Kernels, width: int, *, fill_threads: int) -> float:
        key = (kernels.repack, kernels.flash_attn)
        if key not in self._contexts:
            self._contexts[key] = self._filled_context(kernels, fill_threads)
        context = self._contexts[key]
        context.set_threads(kernels.threads)
        return time_pass(context, width)

    def _filled_context(self, kernels: Kernels, threads: int) -> LlamaContext:
        context = LlamaContext(
            self._weights(kernels.repack),
            size=self._depth + 64,
            threads=threads,
            flash_attention=kernels.flash_attn,
            cache_types=self._setup.cache_types,
            snapshots=self._setup.snapshots,
            extra_params=self._setup.context_params,
        )
        self._stack.enter_context(closing(context))
        fill(context, self._depth)
        return context

    def _weights(self, repack: bool) -> Weights:
        if repack not in self._weights_by_repack:
            weights = self._setup.with_kernels({"repack": repack}).load()
            self._weights_by_repack[repack] = self._stack.enter_context(closing(weights))
        return self._weights_by_repack[repack]


def calibrate(
    setup: ModelSetup, chosen: set[str], widths: tuple[int, ...], depth: int, rounds: int
) -> Calibration:
    """Changes one setting at a time, other than those in `chosen`, and keeps it if it wins."""
    from tqdm import tqdm  # Serving only reads calibrations.

    best = setup.kernels
    trials = []
    if setup.needs_flash_attn:
        chosen = chosen | {"flash_attn"}
    if setup.kernel_set.instructions:  # Without either, they would not be our kernels.
        chosen = chosen | {"flash_attn", "repack"}
    with ExitStack() as stack:
        timer = _PassTimer(setup, depth, stack)
        changes = [change for change in _changes(best) if not change.keys() & chosen]
        for change in tqdm(changes, desc=f"Calibrating {setup.path.name}", unit="trial"):
            candidate = best.model_copy(update=change)
            ratios = [timer.speedup(best, candidate, widths) for _ in range(rounds)]
            speedup = statistics.median(ratios)
            trials.append(
                Trial(kernels=candidate, speedup=speedup, slowest=min(ratios), fastest=max(ratios))
            )
            if speedup > _MIN_GAIN:
                best = candidate
    return Calibration(model=setup.path.name, kernels=best, trials=trials)


def fill(context: Context, depth: int) -> None:
    """Gives slot 0 that much context. What a pass costs does not depend on what it says."""
    context.keep(0, 0)
    while (missing := depth - len(context.cached[0])) > 0:
        context.decode([Feed(0, _filler(min(missing, context.batch_size)), 0)])


def time_pass(context: LlamaContext, width: int, rows: int | None = None) -> float:
    """Returns the seconds of one pass of that width on slot 0, which is then rolled back."""
    cached_tokens = list(context.cached[0])
    saved_state = None
    if context.weights.is_recurrent and cached_tokens:
        saved_state = context.save(0)
    started_at = time.perf_counter()
    context.decode([Feed(0, _filler(width), min(rows or width, context.max_rows))])
    seconds = time.perf_counter() - started_at
    if saved_state:
        context.load(0, cached_tokens, saved_state)
    else:
        context.keep(0, len(cached_tokens))
    return seconds


def _filler(count: int) -> list[int]:
    """Returns varied tokens, so that a mixture of experts is routed as it would be by text."""
    return [32 + 37 * index % 211 for index in range(count)]


def _changes(kernels: Kernels) -> Iterator[Mapping[str, object]]:
    cores = usable_cores()
    thread_counts = {cores, cores * 3 // 4, cores // 2, cores // 4} - {0, kernels.threads}
    for threads in sorted(thread_counts, reverse=True):
        yield {"threads": threads}
    yield {"flash_attn": "on" if kernels.flash_attn == "off" else "off"}
    yield {"repack": not kernels.repack}


def _path(state_dir: Path, setup: ModelSetup) -> Path:
    return state_dir / f"calibration-{setup.key(with_kernels=False)}.json"
