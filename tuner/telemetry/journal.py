"""What the log says about serving: counts, arm names and advice, never text."""

from collections import Counter
from pathlib import Path

import structlog

from spectune.runtime.step import Step
from spectune.tuner.config import Config
from spectune.tuner.policy.scoring.regime_stats import regime_of
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.head_advice import advised_gain, train_command

_log = structlog.get_logger()


class Journal:
    def __init__(self, tuner: Tuner, summary_steps: int) -> None:
        self._tuner = tuner
        self._summary_steps = summary_steps
        self._pulls: Counter[str] = Counter()
        self._tokens = 0
        self._seconds = 0.0
        self._target_only_seconds = 0.0

    def observe(self, step: Step) -> None:
        if step.is_prefill:
            return
        self._pulls[step.arm] += 1
        self._tokens += step.tokens
        self._seconds += step.seconds
        self._target_only_seconds += self._tuner.target_only_seconds(step)
        if self._pulls.total() >= self._summary_steps:
            self._log_summary(step)
            self._reset_totals()

    def _log_summary(self, last_step: Step) -> None:
        regime = regime_of(last_step.rounds[0].request)
        bandit = self._tuner.regimes[regime].bandit
        _log.info(
            "summary",
            tokens_per_second=round(self._tokens / self._seconds, 1),
            speedup=round(self._target_only_seconds / self._seconds, 2),
            most_pulled=dict(self._pulls.most_common(3)),
            quarantined=int(bandit.quarantine.held.sum()),
        )

    def _reset_totals(self) -> None:
        self._pulls.clear()
        self._tokens = 0
        self._seconds = 0.0
        self._target_only_seconds = 0.0


class HeadAdviceLog:
    """Logs the advice to train a head once, as soon as the cost curve bears it out."""

    def __init__(self, tuner: Tuner, config: Config, target: Path) -> None:
        self._tuner = tuner
        self._config = config
        self._command = train_command(target, config.state_dir)
        self._is_logged = False
        self._advise()

    def observe(self, step: Step) -> None:
        """Looks again only as a request ends, which keeps the work out of the other steps."""
        if any(round_.finish_reason for round_ in step.rounds):
            self._advise()

    def _advise(self) -> None:
        if self._is_logged:
            return
        gain = advised_gain(self._tuner, self._config)
        if gain is None:
            return
        self._is_logged = True
        _log.info(
            "a learned head should pay here: train one, then restart",
            estimated_gain_on_prose=round(gain, 2),
            command=self._command,
        )
