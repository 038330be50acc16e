"""Fits a head's members to the examples, side by side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from spectune.runtime.drafters.learned.network import Network
from spectune.tuner.training.batches import Positions
from spectune.tuner.training.progress import advance, progress_bar
from spectune.tuner.training.trainer import BATCH, Trainer

_EPOCHS = 5
"""With more epochs, a member learns its examples by heart."""
_WARM_UP_STEPS = 20


def fit(
    members: list[Network],
    positions: Positions,
    *,
    random: np.random.Generator,
    threads: int,
    deadline: float,
    clock: Callable[[], float],
) -> None:
    """Trains until the last epoch or the deadline. The learning rate falls to nothing by then.

    Most of numpy uses one thread, so the members are shared among the threads first.
    """
    trainers = [
        Trainer(member, positions, generator)
        for member, generator in zip(members, random.spawn(len(members)), strict=True)
    ]
    workers = min(threads, len(members))
    total_steps = max(_EPOCHS * len(positions) / BATCH, 2 * _WARM_UP_STEPS)
    started_at = clock()
    steps = 0
    progress = 0.0
    with (
        threadpool_limits(threads // workers, "blas"),
        ThreadPoolExecutor(workers) as pool,
        progress_bar("Fitting") as bar,
    ):
        while progress < 1:
            steps += 1
            rate_share = min(steps / _WARM_UP_STEPS, 1 - progress)
            losses = list(pool.map(Trainer.step, trainers, [rate_share] * len(trainers)))
            time_progress = (clock() - started_at) / (deadline - started_at)
            progress = max(steps / total_steps, time_progress)
            advance(bar, progress, f"loss {np.mean(losses):.2f}")
