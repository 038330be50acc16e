"""Scores the arms on one request's text, a sample at a time."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spectune.bandit.bandit import OFF, Bandit
from spectune.runtime.draft import Outcome
from spectune.runtime.step import Round
from spectune.tuner.policy.costs.table import Costs
from spectune.tuner.policy.scoring.arms import Group
from spectune.tuner.policy.scoring.regime_stats import RegimeStats
from spectune.tuner.policy.scoring.shadow import Shadow, Tally, TokenRecord

_COPY_BATCH_TOKENS = 64
_MAX_SAMPLE_WEIGHT = 16.0


class Play(NamedTuple):
    """One request's part of a step."""

    requests: int
    arm: int = OFF
    """`OFF` also if the step says nothing of its arm."""
    passes: float = 0.0
    """In units of one request's share of a step with no draft."""


class _Sample(NamedTuple):
    bandit: Bandit
    number: int
    requests: int


@dataclass(slots=True)
class _Run:
    """An unbroken run of one model's outcomes."""

    shadow: Shadow
    end: int
    unscored: list[TokenRecord] = field(default_factory=list)


class Scorer:
    """`off` and the adaptive arm are scored as they play, and the grids from their outcomes."""

    def __init__(self, regime: RegimeStats) -> None:
        self._regime = regime
        self._groups = regime.arms.groups
        self._sample_tokens = regime.config.sample_tokens
        self._samples: dict[int, _Sample] = {}
        self._runs: dict[str, _Run] = {}
        self._copies: dict[int, tuple[int, bool]] = {}
        self._copy_shadow = Shadow(self._groups[None].grid)
        self._unscored_copies = range(0)
        self._to_review: set[Bandit] = set()

    def observe(self, round_: Round, play: Play, bandit: Bandit, costs: Costs) -> None:
        end = round_.index + len(round_.tokens)
        self._open_samples(round_.index, end, bandit, play.requests)
        self._score_play(self._sample_at(end - 1), len(round_.tokens), play, costs)
        for outcome in round_.outcomes:
            proposal = outcome.proposal
            # As llama-server would see it, which has no memory of earlier requests.
            if proposal.drafter == self._regime.arms.drafters.ngram and not proposal.from_memory:
                self._copies[outcome.position] = proposal.match_tokens, outcome.is_hit
        for outcome in round_.outcomes:
            if outcome.proposal.drafter in self._groups:
                self._record(outcome, costs)
        self._unscored_copies = range(self._unscored_copies.start or round_.index, end)
        if len(self._unscored_copies) >= _COPY_BATCH_TOKENS:
            self._score_copies(costs)
        self._review()

    def flush(self, costs: Costs) -> None:
        for drafter in self._runs:
            self._score_run(drafter, costs)
        self._score_copies(costs)
        self._review()

    def _review(self) -> None:
        while self._to_review:
            self._to_review.pop().review()

    def _open_samples(self, start: int, end: int, bandit: Bandit, requests: int) -> None:
        for index in range(start // self._sample_tokens, (end - 1) // self._sample_tokens + 1):
            if index not in self._samples or self._samples[index].bandit is not bandit:
                self._samples[index] = _Sample(bandit, bandit.board.open(), requests)
                self._to_review.add(bandit)

    def _sample_at(self, position: int) -> _Sample | None:
        """There is none for text from before a reset, or from other requests' prefills."""
        return self._samples.get(position // self._sample_tokens)

    def _score_play(self, sample: _Sample | None, tokens: int, play: Play, costs: Costs) -> None:
        self._regime.tokens_seen += tokens
        if not sample:
            return
        board = sample.bandit.board
        unit = costs.token_passes(play.requests)
        board.add_one(sample.number, OFF, tokens, tokens * (1 + costs.upkeep / unit))
        if play.arm == self._regime.arms.adaptive:
            board.add_one(sample.number, play.arm, tokens, play.passes + costs.overhead / unit)
            sample.bandit.watch(tokens, play.passes)

    def _record(self, outcome: Outcome, costs: Costs) -> None:
        drafter = outcome.proposal.drafter
        position = outcome.position
        run = self._runs.get(drafter)
        if run and run.end == position - 1:
            # A drafter with no hindsight misses the token after a draft that was all accepted.
            self._record(outcome._replace(position=run.end), costs)
        if run and run.end != position:
            self._score_run(drafter, costs)
        if not run or run.end != position:
            run = self._runs[drafter] = _Run(Shadow(self._groups[drafter].grid), position)
        copy = self._copies.get(position, (0, False))
        run.unscored.append(TokenRecord(outcome.proposal.confidence, outcome.is_hit, *copy))
        run.end += 1
        if run.end % self._sample_tokens == 0:
            self._score_run(drafter, costs)

    def _score_run(self, drafter: str, costs: Costs) -> None:
        regime = self._regime
        run = self._runs[drafter]
        group = self._groups[drafter]
        if not run.unscored:
            return
        tally = run.shadow.play(run.unscored)
        # A model is asked mostly where it does well. A sample stands for all the text since the
        # last one, so that the totals do not flatter it.
        weight = (regime.tokens_seen - regime.scored_at[drafter]) / len(run.unscored)
        weight = min(max(1.0, weight), _MAX_SAMPLE_WEIGHT)
        regime.scored_at[drafter] = regime.tokens_seen
        run.unscored = []
        regime.totals.add(group.rows, tally, costs.of(tally.usage, drafter), weight)
        if sample := self._sample_at(run.end - 1):
            self._score_grid(sample, group, tally, costs.shared_by(sample.requests))

    def _score_grid(self, sample: _Sample, group: Group, tally: Tally, costs: Costs) -> None:
        bandit = sample.bandit
        arms = self._regime.arms
        count = group.arms.stop - group.arms.start
        tokens = tally.tokens[:count]
        steps = tally.steps[:count]
        passes = costs.of(tally.usage[:count], group.drafter)
        scores = np.zeros((2, len(arms.names)))
        scores[:, group.arms] = tokens, passes + steps * costs.upkeep
        bandit.board.add(sample.number, *scores)
        self._to_review.add(bandit)
        # While a fixed arm leads, a change of task shows in the best one that drafts.
        watched = 1 + int(bandit.speedups[1 : len(arms.fixed)].argmax()) - group.arms.start
        if bandit.leader != arms.adaptive and 0 <= watched < count:
            for _ in range(int(steps[watched])):
                bandit.watch(tokens[watched] / steps[watched], passes[watched] / steps[watched])

    def _score_copies(self, costs: Costs) -> None:
        if positions := self._unscored_copies:
            copies = [self._copies.get(position, (0, False)) for position in positions]
            tally = self._copy_shadow.play([TokenRecord(0.0, False, *copy) for copy in copies])
            self._regime.totals.add(self._groups[None].rows, tally, costs.of(tally.usage))
            self._unscored_copies = range(positions.stop, positions.stop)
