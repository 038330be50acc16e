"""What the tuner has done since it started, for `/status`. Use it under the tuner's lock."""

import itertools
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import structlog

from spectune.bandit import Flags
from spectune.bandit.policy import Bandit
from spectune.runtime.step import DrafterName, Round, Step
from spectune.tuner.policy.tuner import Regime, Tuner, regime_of
from spectune.tuner.telemetry.status import Event, EventKind

_KEPT_EVENTS = 100
_RECENT_STEPS = 200
"""The mean age of what counts as recent."""

_log = structlog.get_logger()


@dataclass(slots=True)
class Recent:
    """Sums that fade."""

    tokens: float = 0.0
    seconds: float = 0.0
    target_only_seconds: float = 0.0

    def add(self, tokens: int, seconds: float, target_only_seconds: float) -> None:
        kept = 1 - 1 / _RECENT_STEPS
        self.tokens = kept * self.tokens + tokens
        self.seconds = kept * self.seconds + seconds
        self.target_only_seconds = kept * self.target_only_seconds + target_only_seconds


class Counts:
    """Of the tuner's own drafts. A request that brings its setting is left out."""

    def __init__(self) -> None:
        self.pulls: Counter[tuple[Regime, str]] = Counter()
        self.reached: Counter[int] = Counter()
        self.accepted: Counter[int] = Counter()
        self.drafted_by: Counter[DrafterName] = Counter()
        self.accepted_by: Counter[DrafterName] = Counter()
        self.seconds_by: defaultdict[DrafterName, float] = defaultdict(float)
        self.recent = Recent()

    def add(self, arm: str, round_: Round) -> None:
        self.pulls[regime_of(round_.request), arm] += 1
        guesses = round_.draft.nodes
        for guess in guesses:
            self.drafted_by[guess.drafter] += 1
        for position in range(round_.reached):
            self.reached[position] += 1
        for position, node in enumerate(round_.path):
            self.accepted[position] += 1
            self.accepted_by[guesses[node].drafter] += 1


class _Standing(NamedTuple):
    bandit: Bandit
    resets: int
    leader: int
    held: bytes


class History:
    """Finds events by comparing each look at the tuner with the last: the bandit keeps no log."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.counts = Counts()
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._numbers = itertools.count(1)
        self._standings: dict[Regime, _Standing] = {}
        self._is_frozen = False

    def observe(self, step: Step, tuner: Tuner) -> None:
        self.look(tuner)
        tuned = [each for each in step.rounds if not each.is_pinned]
        if step.is_prefill or not tuned:
            return
        counts = self.counts
        if tuner.choice.motive == "probe" and tuner.retry is None:
            self._note("probe", regime_of(tuned[0].request), [step.arm])
        for round_ in tuned:
            counts.add(step.arm, round_)
        for drafter, seconds in step.drafter_seconds.items():
            counts.seconds_by[drafter] += seconds
        if len(tuned) == len(step.rounds):
            counts.recent.add(step.tokens, step.seconds, tuner.target_only_seconds(step))

    def look(self, tuner: Tuner) -> None:
        """Notes what has changed. The first look only takes in what was restored."""
        is_forgotten = False
        for regime, learner in tuner.learners.items():
            bandit = learner.bandit
            now = _Standing(bandit, bandit.resets, bandit.leader, bandit.quarantine.held.tobytes())
            before, self._standings[regime] = self._standings.get(regime, now), now
            if before.bandit is not bandit:
                is_forgotten = True
            elif before != now:
                self._compare(regime, before, now, tuner.roster.names)
        if is_forgotten:
            self.counts = Counts()
            self._note("forget", None, [])
        if tuner.is_frozen != self._is_frozen:
            self._is_frozen = tuner.is_frozen
            self._note("freeze" if tuner.is_frozen else "unfreeze", None, [])

    def _compare(self, regime: Regime, before: _Standing, now: _Standing, names: list[str]) -> None:
        was_held, is_held = np.frombuffer(before.held, bool), np.frombuffer(now.held, bool)
        if now.resets != before.resets:
            _log.info("the task changed: quarantines lifted", regime=regime)
            self._note("reset", regime, [])
            was_held = np.zeros_like(was_held)  # Lifted, which is no recovery.
        moves: dict[EventKind, Flags] = {
            "recovery": was_held & ~is_held,
            "quarantine": is_held & ~was_held,
        }
        for kind, moved in moves.items():
            if moved.any():
                self._note(kind, regime, list(itertools.compress(names, moved)))
        if now.leader != before.leader:
            self._note("leader", regime, [names[now.leader]])

    def _note(self, kind: EventKind, regime: Regime | None, arms: list[str]) -> None:
        number, now = next(self._numbers), time.time()
        self.events.append(
            Event(number=number, unix_seconds=now, kind=kind, regime=regime, arms=arms)
        )
