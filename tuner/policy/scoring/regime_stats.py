"""Everything learned about one kind of request: greedy ones, or sampled ones."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from spectune.bandit.bandit import ArmTable, Bandit
from spectune.bandit.change import ChangeDetector
from spectune.bandit.epsilon import Explorer
from spectune.bandit.estimate import Scoreboard
from spectune.bandit.probe import ProbeSchedule
from spectune.bandit.quarantine import Quarantine
from spectune.runtime.request import Request
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.acceptance.estimator import AcceptanceModel
from spectune.tuner.policy.acceptance.length import AnswerLengths
from spectune.tuner.policy.acceptance.prior import prior_of
from spectune.tuner.policy.acceptance.ratio import MovingRatio
from spectune.tuner.policy.costs.table import Costs
from spectune.tuner.policy.scoring.arms import Arms
from spectune.tuner.policy.scoring.totals import Totals

Regime = Literal["greedy", "sampled"]
REGIMES: tuple[Regime, ...] = ("greedy", "sampled")


def regime_of(request: Request) -> Regime:
    return "greedy" if request.sampling.is_greedy else "sampled"


def load_of(requests: int) -> int:
    """Batches are learned apart by size, rounded up to a power of two.

    >>> [load_of(each) for each in (1, 2, 3, 4, 5)]
    [1, 2, 4, 4, 8]
    """
    return 1 << (requests - 1).bit_length()


@dataclass(slots=True)
class Served:
    """Long-run sums over what was really served."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    target_only_seconds: float = 0.0
    """What the same tokens would have taken with no draft, at the pace measured then."""
    depth_tokens: int = 0
    """The context's depth, summed over the steps."""
    prompt_tokens: int = 0
    """Not found in the cache. A fixed setting's draft model has to prefill these too."""
    suffix_seconds: float = 0.0
    """Spent in searching earlier text. A fixed setting that copies has to search too."""


@dataclass(slots=True)
class LoadStats:
    """What depends on how many requests share a batch."""

    bandit: Bandit
    speedup: MovingRatio
    """Of the adaptive arm."""
    gains: dict[str, MovingRatio]
    """Passes a token that each model saves over lookups, or would if it were caught up."""


class RegimeStats:
    def __init__(self, regime: Regime, config: TunerConfig, arms: Arms) -> None:
        self.arms = arms
        self.config = config
        self.acceptance = AcceptanceModel(arms.drafters, prior_of(regime))
        self.lengths = AnswerLengths()
        self.totals = Totals(len(arms.scored))
        self.served = Served()
        self.tokens_seen = 0
        self.scored_at = dict.fromkeys(arms.drafters.models, 0)
        """How many tokens had been seen when each model's outcomes were last scored."""
        self.loads = {1: self._new_load(arms.table)}

    @property
    def bandit(self) -> Bandit:
        """The one for a request alone."""
        return self.loads[1].bandit

    @property
    def bandits(self) -> list[Bandit]:
        return [each.bandit for each in self.loads.values()]

    def at(self, requests: int, costs: Costs) -> LoadStats:
        """With only fixed arms, a new load starts from the one that the totals favour there."""
        if (load := load_of(requests)) not in self.loads:
            table = self.arms.table
            if self.bandit.is_frozen:
                table = replace(table, first=self.bandit.leader)
            elif table.favourite is None and not table.is_pinned:
                table = replace(table, first=self._best_fixed(costs.shared_by(requests)))
            self.loads[load] = self._new_load(table)
            self.loads[load].bandit.is_frozen = self.bandit.is_frozen
        return self.loads[load]

    def _best_fixed(self, costs: Costs) -> int:
        passes = np.ones(len(self.arms.fixed))
        for group in self.arms.groups.values():
            scored = self.totals.passes_a_token(group.rows, costs, group.drafter)
            passes[group.arms] = scored[: len(passes[group.arms])]
        return int(np.nan_to_num(passes, nan=1).argmin())

    def _new_load(self, table: ArmTable) -> LoadStats:
        """The speed-up starts at the bandit's hope. Too low a one would draft far too much."""
        bandit = _bandit(self.config, table)
        speedup = MovingRatio(bandit.speedups.item(table.first), self.config.sample_tokens / 2)
        gains = {name: MovingRatio(0.0, weight=1) for name in self.arms.drafters.models}
        return LoadStats(bandit, speedup, gains)


def _bandit(config: TunerConfig, table: ArmTable) -> Bandit:
    arms = len(table.model_of)
    probe_share = config.probe_share
    if config.is_adaptive:
        probe_share = min(probe_share, config.adaptive_probe_share)
    return Bandit(
        table,
        Scoreboard(arms, config.half_life_tokens / config.sample_tokens),
        Explorer(epsilon=config.epsilon, seed=config.tuner_seed),
        Quarantine(
            arms,
            below=config.quarantine_below,
            min_samples=config.min_samples,
            errors=config.quarantine_errors,
        ),
        ProbeSchedule(interval_steps=config.probe_steps, max_share=probe_share),
        ChangeDetector(
            weight=config.change_weight,
            margin=config.change_margin,
            patience=config.change_steps,
            patience_tokens=config.change_tokens,
            cooldown=config.change_cooldown_steps,
        ),
    )
