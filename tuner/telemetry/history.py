"""What the tuner has done since it started, for `/status`. Use it under the tuner's lock."""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import structlog

from spectune.bandit import Flags
from spectune.bandit.bandit import Bandit
from spectune.runtime.draft import WINDOW
from spectune.runtime.drafters.lookahead import LookaheadDrafter
from spectune.runtime.step import Round, Step
from spectune.tuner.policy.costs.overhead import STALL_RATIO
from spectune.tuner.policy.costs.table import Costs
from spectune.tuner.policy.scoring.regime_stats import Regime, load_of, regime_of
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.status import Event, EventKind, Restored
from spectune.tuner.telemetry.time_split import TimeSplits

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
        self.pulls: Counter[tuple[Regime, int, str]] = Counter()
        self.reached: Counter[int] = Counter()
        self.accepted: Counter[int] = Counter()
        self.drafted_by: Counter[str] = Counter()
        self.accepted_by: Counter[str] = Counter()
        self.seconds_by: defaultdict[str, float] = defaultdict(float)
        self.saved_by: defaultdict[str, float] = defaultdict(float)
        """Seconds of the target's, before the drafter's own are taken off."""
        self.recent = Recent()

    def add(self, load: int, arm: str, round_: Round) -> None:
        self.pulls[regime_of(round_.request), load, arm] += 1
        nodes = round_.draft.nodes
        for each in nodes:
            self.drafted_by[each.drafter] += 1
        for position in range(round_.reached):
            self.reached[position] += 1
        for position, node in enumerate(round_.path):
            self.accepted[position] += 1
            self.accepted_by[nodes[node].drafter] += 1

    def add_savings(self, step: Step, tuned: list[Round], costs: Costs) -> None:
        """An accepted token saves its pass, and each row pays its part of the wider batch."""
        requests = len(step.rounds)
        if not (rows := step.width - requests):
            return
        token_seconds = costs.token_passes(requests) * costs.pass_seconds
        longest = STALL_RATIO * costs.measured.item(step.width - 1) * costs.pass_seconds
        row_seconds = (min(step.target_seconds, longest) - requests * token_seconds) / rows
        for round_ in tuned:
            for at, node in enumerate(round_.draft.nodes):
                drafter = LookaheadDrafter.name if node.drafter == WINDOW else node.drafter
                self.saved_by[drafter] += token_seconds * (at in round_.path) - row_seconds


class _Standing(NamedTuple):
    resets: int
    leader: int
    held: bytes


class History:
    """Finds events by comparing each look at the tuner with the last: the bandit keeps no log."""

    def __init__(self, tuner: Tuner) -> None:
        self.started_at = time.monotonic()
        self.started_unix_seconds = time.time()
        tokens = sum(each.served.tokens for each in tuner.regimes.values())
        self.restored = Restored(steps=tuner.steps, tokens=tokens) if tuner.steps else None
        self.counts = Counts()
        self.time_splits = TimeSplits()
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._tuner = tuner
        self._numbers = itertools.count(1)
        self._regimes = tuner.regimes
        self._standings: dict[Bandit, _Standing] = {}
        self._is_frozen = tuner.is_frozen
        self.look()

    def observe(self, step: Step) -> None:
        self.look()
        self.time_splits.observe(step)
        tuned = [each for each in step.rounds if not each.is_pinned]
        if step.is_prefill or not tuned:
            return
        counts, load = self.counts, load_of(len(tuned))
        if step.plan.motive == "probe" and not step.plan.retry:
            self._note("probe", regime_of(tuned[0].request), load, [step.arm])
        for round_ in tuned:
            counts.add(load, step.arm, round_)
        counts.add_savings(step, tuned, self._tuner.costs.expected)
        for drafter, seconds in step.drafter_seconds.items():
            counts.seconds_by[drafter] += seconds
        if len(tuned) == len(step.rounds):
            counts.recent.add(step.tokens, step.seconds, self._tuner.target_only_seconds(step))

    def look(self) -> None:
        """Notes what has changed. The first look at a bandit only takes it in."""
        tuner = self._tuner
        if tuner.regimes is not self._regimes:
            self._regimes, self._standings, self.counts = tuner.regimes, {}, Counts()
            self.restored = None
            self._note("forget")
        for regime, stats in tuner.regimes.items():
            for load, each in stats.loads.items():
                bandit = each.bandit
                now = _Standing(bandit.resets, bandit.leader, bandit.quarantine.held.tobytes())
                before, self._standings[bandit] = self._standings.get(bandit, now), now
                if before != now:
                    self._compare(regime, load, before, now)
        if tuner.is_frozen != self._is_frozen:
            self._is_frozen = tuner.is_frozen
            self._note("freeze" if tuner.is_frozen else "unfreeze")

    def _compare(self, regime: Regime, load: int, before: _Standing, now: _Standing) -> None:
        names = self._tuner.arms.names
        was_held, is_held = np.frombuffer(before.held, bool), np.frombuffer(now.held, bool)
        if now.resets != before.resets:
            _log.info("the task changed: quarantines lifted", regime=regime, load=load)
            self._note("reset", regime, load)
            was_held = np.zeros_like(was_held)  # Lifted, which is no recovery.
        moves: dict[EventKind, Flags] = {
            "recovery": was_held & ~is_held,
            "quarantine": is_held & ~was_held,
        }
        for kind, moved in moves.items():
            if moved.any():
                self._note(kind, regime, load, itertools.compress(names, moved))
        if now.leader != before.leader:
            self._note("leader", regime, load, [names[now.leader]])

    def _note(
        self,
        kind: EventKind,
        regime: Regime | None = None,
        load: int | None = None,
        arms: Iterable[str] = (),
    ) -> None:
        number, now = next(self._numbers), time.time()
        self.events.append(
            Event(
                number=number, unix_seconds=now, kind=kind, regime=regime, load=load, arms=[*arms]
            )
        )
