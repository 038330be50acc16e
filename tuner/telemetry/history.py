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
from spectune.runtime.draft import PADDING, WINDOW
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
"""This is the mean age, in steps, of what counts as recent."""

_log = structlog.get_logger()


@dataclass(slots=True)
class Recent:
    """Holds sums over recent steps, which decay exponentially."""

    tokens: float = 0.0
    seconds: float = 0.0
    target_only_seconds: float = 0.0

    def add(self, tokens: int, seconds: float, target_only_seconds: float) -> None:
        decay = 1 - 1 / _RECENT_STEPS
        self.tokens = decay * self.tokens + tokens
        self.seconds = decay * self.seconds + seconds
        self.target_only_seconds = decay * self.target_only_seconds + target_only_seconds


class Counts:
    """Counts the tuner's own drafts. A request that brings its own setting is left out."""

    def __init__(self) -> None:
        self.pulls: Counter[tuple[Regime, int, str]] = Counter()
        self.reached: Counter[int] = Counter()
        self.accepted: Counter[int] = Counter()
        self.drafted_by: Counter[str] = Counter()
        self.accepted_by: Counter[str] = Counter()
        self.seconds_by: defaultdict[str, float] = defaultdict(float)
        self._spared_seconds_by: defaultdict[str, float] = defaultdict(float)
        """The time of the target's passes that each drafter's accepted tokens made needless."""
        self._width_seconds_by: defaultdict[str, float] = defaultdict(float)
        """What each drafter's rows added to the target's passes."""
        self.recent = Recent()

    def add(self, load: int, arm: str, round_: Round) -> None:
        self.pulls[regime_of(round_.request), load, arm] += 1
        nodes = round_.draft.nodes
        for node in nodes:
            self.drafted_by[node.drafter] += 1
        for position in range(round_.reached):
            self.reached[position] += 1
        for position, node_index in enumerate(round_.path):
            self.accepted[position] += 1
            self.accepted_by[nodes[node_index].drafter] += 1

    def add_savings(self, step: Step, tuned: list[Round], costs: Costs) -> None:
        """Adds the time that each drafter saved in the step.

        An accepted token saves its pass, and each drafted row pays its part of the wider batch.
        A draft's tokens also pay for its padding.
        """
        requests = len(step.rounds)
        draft_rows = step.width - requests
        if not draft_rows:
            return
        token_seconds = costs.token_passes(requests) * costs.pass_seconds
        stall_seconds = STALL_RATIO * costs.measured.item(step.width - 1) * costs.pass_seconds
        verify_seconds = min(step.target_seconds, stall_seconds)
        row_seconds = (verify_seconds - requests * token_seconds) / draft_rows
        for round_ in tuned:
            nodes = round_.draft.nodes
            payers = [node.drafter for node in nodes if node.drafter != PADDING]
            for label in payers:
                drafter = LookaheadDrafter.name if label == WINDOW else label
                self._width_seconds_by[drafter] += row_seconds * len(nodes) / len(payers)
            for node_index in round_.path:
                self._spared_seconds_by[nodes[node_index].drafter] += token_seconds

    def saved_seconds(self, drafter: str) -> float:
        """Returns the time that the drafter's accepted tokens saved, less all that it cost."""
        # A wide pass can be timed below a plain pass's estimate, but that is no drafter's merit.
        width_seconds = max(0.0, self._width_seconds_by[drafter])
        return self._spared_seconds_by[drafter] - width_seconds - self.seconds_by[drafter]


class _BanditState(NamedTuple):
    resets: int
    leader: int
    quarantined: bytes


class History:
    """Finds events by comparing each look at the tuner with the last: the bandit keeps no log."""

    def __init__(self, tuner: Tuner) -> None:
        self.started_at = time.monotonic()
        self.started_unix_seconds = time.time()
        tokens = sum(stats.served.tokens for stats in tuner.regimes.values())
        self.restored = Restored(steps=tuner.steps, tokens=tokens) if tuner.steps else None
        self.counts = Counts()
        self.time_splits = TimeSplits()
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._tuner = tuner
        self._event_numbers = itertools.count(1)
        self._regimes = tuner.regimes
        self._bandit_states: dict[Bandit, _BanditState] = {}
        self._is_frozen = tuner.is_frozen
        self.look()

    def observe(self, step: Step) -> None:
        self.look()
        self.time_splits.observe(step)
        tuned = [round_ for round_ in step.rounds if not round_.is_pinned]
        if step.is_prefill or not tuned:
            return
        counts = self.counts
        load = load_of(len(tuned))
        if step.plan.motive == "probe" and not step.plan.retry:
            self._add_event("probe", regime_of(tuned[0].request), load, arms=[step.arm])
        for round_ in tuned:
            counts.add(load, step.arm, round_)
        counts.add_savings(step, tuned, self._tuner.costs.expected)
        for drafter, seconds in step.drafter_seconds.items():
            counts.seconds_by[drafter] += seconds
        if len(tuned) == len(step.rounds):
            counts.recent.add(step.tokens, step.seconds, self._tuner.target_only_seconds(step))

    def look(self) -> None:
        """Records an event for each change. The first look at a bandit only stores its state."""
        tuner = self._tuner
        if tuner.regimes is not self._regimes:
            self._regimes = tuner.regimes
            self._bandit_states = {}
            self.counts = Counts()
            self.restored = None
            self._add_event("forget")
        for regime, stats in tuner.regimes.items():
            for load, load_stats in stats.loads.items():
                bandit = load_stats.bandit
                now = _BanditState(bandit.resets, bandit.leader, bandit.quarantine.held.tobytes())
                before = self._bandit_states.get(bandit, now)
                self._bandit_states[bandit] = now
                if before != now:
                    self._compare(regime, load, before=before, now=now)
        if tuner.is_frozen != self._is_frozen:
            self._is_frozen = tuner.is_frozen
            self._add_event("freeze" if tuner.is_frozen else "unfreeze")

    def _compare(self, regime: Regime, load: int, before: _BanditState, now: _BanditState) -> None:
        names = self._tuner.arms.names
        was_quarantined = np.frombuffer(before.quarantined, bool)
        is_quarantined = np.frombuffer(now.quarantined, bool)
        if now.resets != before.resets:
            _log.info("the task changed: quarantines lifted", regime=regime, load=load)
            self._add_event("reset", regime, load)
            was_quarantined = np.zeros_like(was_quarantined)  # Lifted, which is no recovery.
        moves: dict[EventKind, Flags] = {
            "recovery": was_quarantined & ~is_quarantined,
            "quarantine": is_quarantined & ~was_quarantined,
        }
        for kind, moved in moves.items():
            if moved.any():
                self._add_event(kind, regime, load, arms=itertools.compress(names, moved))
        if now.leader != before.leader:
            self._add_event("leader", regime, load, arms=[names[now.leader]])

    def _add_event(
        self,
        kind: EventKind,
        regime: Regime | None = None,
        load: int | None = None,
        arms: Iterable[str] = (),
    ) -> None:
        event = Event(
            number=next(self._event_numbers),
            unix_seconds=time.time(),
            kind=kind,
            regime=regime,
            load=load,
            arms=list(arms),
        )
        self.events.append(event)
