"""The bandit: epsilon-greedy over arms that are not quarantined, with probes and resets."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from spectune.bandit import Flags, Floats, Ints
from spectune.bandit.change import ChangeDetector
from spectune.bandit.epsilon import Explorer
from spectune.bandit.estimate import Comparison, Scoreboard
from spectune.bandit.probe import ProbeSchedule
from spectune.bandit.quarantine import Quarantine

OFF = 0
"""The arm that drafts nothing is always the first."""

_HOPED_SPEEDUP = 1.5
"""What the first arm is credited with until it is scored, so that it gets tried."""
_UPSET_RATIO = 1.1
_UPSET_ERRORS = 2.5
"""By how much, and how surely, an arm must beat the favourite. It is tested many times over."""

Motive = Literal["exploit", "explore", "probe"]


class Choice(NamedTuple):
    arm: int
    motive: Motive


class Situation(NamedTuple):
    catch_up_passes: Floats
    """By arm, what its drafter's catch-up would cost; infinite if it cannot draft."""
    tokens_left: float
    can_probe: bool
    """Whether enough of the answer exists for a probe to learn from."""


@dataclass(frozen=True, slots=True)
class ArmTable:
    model_of: Ints
    """Arms that run the same model have the same number. It is 0 for those that need none."""
    first: int
    """Leads until there is evidence."""
    is_pinned: bool = False
    """Whether `first` is the only arm that plays. The others are still scored."""
    favourite: int | None = None
    """Leads unless another arm beats it on evidence. It is scored only when it plays, so one
    unlucky stretch would otherwise unseat it for long."""


class Bandit:
    def __init__(
        self,
        arms: ArmTable,
        board: Scoreboard,
        explorer: Explorer,
        quarantine: Quarantine,
        probes: ProbeSchedule,
        changes: ChangeDetector,
    ) -> None:
        self.arms = arms
        self.board = board
        self.explorer = explorer
        self.quarantine = quarantine
        self.probes = probes
        self.changes = changes
        self.resets = 0
        self.is_frozen = False
        self.leader = arms.first
        self.speedups = np.ones(len(arms.model_of))
        self.speedups[arms.first] = _HOPED_SPEEDUP if arms.first != OFF else 1
        self.is_scored: Flags = np.zeros(len(arms.model_of), bool)
        self._speeds_over_leader = self.speedups.copy()
        self._steps = 0
        self._last_played = np.zeros(len(arms.model_of))

    @property
    def is_choosing(self) -> bool:
        return not (self.arms.is_pinned or self.is_frozen)

    def choose(self, situation: Situation) -> Choice:
        if not self.is_choosing:
            return Choice(self.leader, "exploit")
        choice = self._probe(situation) or self._explore(situation) or self._exploit(situation)
        self._steps += 1
        self._last_played[choice.arm] = self._steps
        return choice

    def review(self) -> None:
        """Reads the scoreboard: who leads, and who is quarantined."""
        against_off = self.board.compare(OFF)
        scored = against_off.samples > 0
        if scored.any():  # Even that arm is slower than target-only, by the drafters' upkeep.
            self.speedups[scored] = against_off.ratio[scored] * self.board.speed(OFF)
        self.is_scored |= scored
        if not self.is_choosing:
            return
        self.leader, against_leader = self._find_leader()
        self._speeds_over_leader = np.where(
            against_leader.samples > 0,
            against_leader.ratio,
            self.speedups / self.speedups[self.leader],
        )
        self.quarantine.review(against_leader)
        self.quarantine.release(self.leader)

    def resume(self, leader: int | None) -> None:
        """Carries on from restored scores, with the saved leader if it is still an arm."""
        if self.is_scored.any():
            self.review()
        if leader is not None and self.arms.favourite is None and not self.arms.is_pinned:
            self.leader = leader

    def succeed(self, earlier: "list[Bandit]") -> None:
        """Takes over from those that were discarded. Counts of events only ever rise."""
        self.is_frozen = earlier[0].is_frozen
        self.resets = 1 + sum(bandit.resets for bandit in earlier)
        self.quarantine.quarantines = sum(bandit.quarantine.quarantines for bandit in earlier)
        self.quarantine.recoveries = sum(bandit.quarantine.recoveries for bandit in earlier)

    def watch(self, tokens: float, passes: float) -> None:
        """Takes one step's worth of drafting, and resets if the task has changed."""
        if self.is_choosing and self.changes.observe(tokens, passes):
            self.resets += 1
            self.board.forget()
            self.quarantine.clear()

    def _find_leader(self) -> tuple[int, Comparison]:
        """Returns the leader, and how every arm compares with it."""
        if (favourite := self.arms.favourite) is None:
            leader = int(self.speedups.argmax())
        else:
            others = self.board.compare(favourite)
            is_better = others.bound(-_UPSET_ERRORS) > _UPSET_RATIO
            is_better &= self.quarantine.is_judged(others)
            if not is_better.any():
                return favourite, others
            leader = int(np.where(is_better, others.ratio, 0).argmax())
        return leader, self.board.compare(leader)

    def _exploit(self, situation: Situation) -> Choice:
        """Picks the leader, unless its catch-up would take more than the answer's rest saves."""
        if not situation.catch_up_passes[self.leader]:
            return Choice(self.leader, "exploit")
        passes = situation.catch_up_passes + situation.tokens_left / self.speedups
        return Choice(int(passes.argmin()), "exploit")

    def _explore(self, situation: Situation) -> Choice | None:
        if not self.explorer.wants_to():
            return None
        # Making a drafter catch up is a probe's job, within its budget.
        is_open = ~self.quarantine.held & (situation.catch_up_passes == 0)
        if not is_open.any():
            return None
        return Choice(self.explorer.pick(is_open, self._speeds_over_leader), "explore")

    def _probe(self, situation: Situation) -> Choice | None:
        """The best idle arm of each model, and the best that needs none, take turns."""
        if not (self.probes.is_due and situation.can_probe):
            return None
        favourite = self.arms.favourite
        if favourite is not None and favourite != self.leader:
            # One step could not clear its name, so it leads again until it is beaten again.
            self.board.forget_arm(favourite)
            self.review()
            return Choice(favourite, "probe")
        catch_up = situation.catch_up_passes
        model_of = self.arms.model_of
        # A costly moment is passed over in the hope of a cheap one, until twice its cost is saved.
        is_timely = catch_up <= min(situation.tokens_left, self.probes.credit_passes / 2)
        is_idle = (self.quarantine.held | (catch_up > 0)) & is_timely
        groups = [is_idle & (model_of == model) for model in np.unique(model_of[is_idle])]
        if not groups:
            return None
        group = min(groups, key=lambda group: float(self._last_played[group].max()))
        arm = int(np.where(group, self.speedups, 0).argmax())
        return Choice(arm, "probe") if self.probes.allows(catch_up.item(arm)) else None
