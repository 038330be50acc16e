"""Everything learned about one kind of request: greedy ones, or sampled ones."""

from dataclasses import dataclass

import numpy as np

from spectune.bandit.change import ChangeDetector
from spectune.bandit.cost import Prices
from spectune.bandit.epsilon import Explorer
from spectune.bandit.estimate import Scoreboard
from spectune.bandit.horizon import Horizon
from spectune.bandit.pace import Pace
from spectune.bandit.policy import OFF, Bandit
from spectune.bandit.probe import ProbeSchedule
from spectune.bandit.quarantine import Quarantine
from spectune.bandit.shadow import Tally
from spectune.bandit.totals import Totals
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.arms import Roster
from spectune.tuner.policy.odds import Odds

_MAX_SAMPLE_WEIGHT = 16.0
_MIN_CROWDED_SPEEDUP = 1.1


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
    """Not found in the cache. A fixed setting's draft model has to read these too."""
    suffix_seconds: float = 0.0
    """Spent in the suffix drafter. A fixed setting that copies has to search too."""


class Learner:
    def __init__(self, config: TunerConfig, roster: Roster) -> None:
        self.roster = roster
        self.bandit = _bandit(config, roster)
        self.odds = Odds()
        self.rate = Pace(1.0)
        self.gain = Pace(0.0)
        self.horizon = Horizon()
        self.totals = Totals(len(roster.exportable))
        self.served = Served()
        self._unscored_tokens = 0

    def best_fixed_at(self, requests: int, prices: Prices) -> int:
        """The fixed arm that would clearly beat target-only with so many requests in a batch."""
        first = len(self.roster.without_model.settings)
        grid = self.totals.speedups_at(requests, prices)[first : first + len(self.roster.fixed) - 1]
        return int(np.append(_MIN_CROWDED_SPEEDUP, grid).argmax())

    def record_play(
        self, sample: int, arm: int, tokens: int, passes: float, prices: Prices
    ) -> None:
        """Scores `off`, whose cost is known, and the adaptive arm if it played."""
        scores = np.zeros((2, len(self.roster.names)))
        scores[:, OFF] = tokens, tokens * (1 + prices.upkeep)
        self._unscored_tokens += tokens
        if arm == self.roster.adaptive:
            scores[:, arm] = tokens, passes + prices.overhead
            self.bandit.watch(tokens, passes)
        self.bandit.board.add(sample, *scores)

    def record_without_model(self, tally: Tally, prices: Prices) -> None:
        self.totals.add(slice(len(tally.tokens)), tally, prices.of(tally.usage))

    def record_with_model(self, sample: int, tally: Tally, prices: Prices, length: int) -> None:
        """Scores the grid on `length` tokens that the draft model has guessed at."""
        roster, bandit, passes = self.roster, self.bandit, prices.of(tally.usage)
        # The draft model reads mostly where it does well. A sample stands for all the text since
        # the last one, so that the totals do not flatter it.
        weight = min(max(1.0, self._unscored_tokens / length), _MAX_SAMPLE_WEIGHT)
        self._unscored_tokens = 0
        self.totals.add(slice(len(roster.without_model.settings), None), tally, passes, weight)

        grid = len(roster.fixed) - 1
        scores = np.zeros((2, len(roster.names)))
        scores[:, 1 : grid + 1] = tally.tokens[:grid], passes[:grid]
        scores[1, 1 : grid + 1] += tally.steps[:grid] * prices.upkeep
        bandit.board.add(sample, *scores)
        if bandit.leader != roster.adaptive:
            watched = int(bandit.speedups[1 : grid + 1].argmax())
            steps = int(tally.steps[watched])
            for _ in range(steps):
                bandit.watch(tally.tokens[watched] / steps, passes[watched] / steps)


def _bandit(config: TunerConfig, roster: Roster) -> Bandit:
    arms = len(roster.names)
    probe_share = config.probe_share
    if roster.adaptive is not None:
        probe_share = min(probe_share, config.adaptive_probe_share)
    return Bandit(
        roster.arms,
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
