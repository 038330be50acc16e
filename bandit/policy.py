"""The bandit: epsilon-greedy over arms that are not quarantined, with probes and resets."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from spectune.bandit import Flags
from spectune.bandit.change import ChangeDetector
from spectune.bandit.epsilon import Explorer
from spectune.bandit.estimate import Comparison, Scoreboard
from spectune.bandit.probe import ProbeSchedule
from spectune.bandit.quarantine import Quarantine

OFF = 0
"""The arm that drafts nothing is always the first."""

_HOPED_SPEEDUP = 1.5
"""What the first arm is credited with until it is scored, so that it gets tried."""
_SAMPLES_KEPT_ON_RESET = 4
"""It takes this much text to notice a change, and that text belongs to the new task."""
_CHEAP_PROBE_SHARE = 0.08
"""Of the time that the request has left."""
_UPSET_RATIO, _UPSET_ERRORS = 1.1, 2.5
"""By how much, and how surely, an arm must beat the favourite. It is tested many times over."""

Motive = Literal["exploit", "explore", "probe"]


class Choice(NamedTuple):
    arm: int
    motive: Motive


class Situation(NamedTuple):
    toll_passes: float
    """What the draft model's unread tokens would cost; infinite if it cannot draft."""
    tokens_left: float
    can_probe: bool
    """Whether enough of the answer exists for a probe to learn from."""


@dataclass(slots=True)
class Arms:
    needs_model: Flags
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
        arms: Arms,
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
        self.speedups = np.ones(len(arms.needs_model))
        self.speedups[arms.first] = _HOPED_SPEEDUP if arms.first != OFF else 1
        self.is_scored: Flags = np.zeros(len(arms.needs_model), bool)
        self._standing = self.speedups.copy()
        self._steps = 0
        self._last_played = np.zeros(len(arms.needs_model))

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
        self._standing = np.where(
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

    def succeed(self, earlier: "Bandit") -> None:
        """Takes over from one that was discarded. Counts of events only ever rise."""
        self.is_frozen, self.resets = earlier.is_frozen, earlier.resets + 1
        self.quarantine.quarantines = earlier.quarantine.quarantines
        self.quarantine.recoveries = earlier.quarantine.recoveries

    def watch(self, tokens: float, passes: float) -> None:
        """Takes one step's worth of drafting, and resets if the task has changed."""
        if self.is_choosing and self.changes.observe(tokens, passes):
            self.resets += 1
            self.board.forget(_SAMPLES_KEPT_ON_RESET)
            self.quarantine.clear()
            self.review()

    def _find_leader(self) -> tuple[int, Comparison]:
        """The leader, and how every arm compares with it."""
        if (favourite := self.arms.favourite) is None:
            leader = int(self.speedups.argmax())
        else:
            rivals = self.board.compare(favourite)
            is_better = rivals.bound(-_UPSET_ERRORS) > _UPSET_RATIO
            is_better &= self.quarantine.is_judged(rivals)
            if not is_better.any():
                return favourite, rivals
            leader = int(np.where(is_better, rivals.ratio, 0).argmax())
        return leader, self.board.compare(leader)

    def _exploit(self, situation: Situation) -> Choice:
        needs_model, arm = self.arms.needs_model, self.leader
        if needs_model[arm] and situation.toll_passes:
            rival = int(np.where(needs_model, 0, self.speedups).argmax())
            saved_a_token = 1 / self.speedups[rival] - 1 / self.speedups[arm]
            if situation.tokens_left * saved_a_token <= situation.toll_passes:
                arm = rival
        return Choice(arm, "exploit")

    def _explore(self, situation: Situation) -> Choice | None:
        if not self.explorer.wants_to():
            return None
        is_open = ~self.quarantine.held
        if situation.toll_passes:  # Waking the draft model is a probe's job, within its budget.
            is_open &= ~self.arms.needs_model
        if not is_open.any():
            return None
        return Choice(self.explorer.pick(is_open, self._standing), "explore")

    def _probe(self, situation: Situation) -> Choice | None:
        """The best idle arm with the draft model, or the best without: they take turns."""
        if not (self.probes.is_due and situation.can_probe):
            return None
        favourite = self.arms.favourite
        if favourite is not None and favourite != self.leader:
            # One step could not clear its name, so it leads again until it is beaten again.
            self.board.forget_arm(favourite)
            self.review()
            return Choice(favourite, "probe")
        needs_model, held, toll = self.arms.needs_model, self.quarantine.held, situation.toll_passes
        groups = [held & ~needs_model]
        # A dear moment is passed over in the hope of a cheap one, until twice its price is saved.
        is_cheap = toll <= _CHEAP_PROBE_SHARE * situation.tokens_left
        if is_cheap or (toll <= situation.tokens_left and self.probes.allows(2 * toll)):
            groups.append(needs_model if toll else held & needs_model)
        waiting = [group for group in groups if group.any()]
        if not waiting:
            return None
        group = min(waiting, key=lambda group: float(self._last_played[group].max()))
        arm = int(np.where(group, self.speedups, 0).argmax())
        return Choice(arm, "probe") if self.probes.allows(toll if needs_model[arm] else 0) else None
