"""What the bandit believes, read when Prometheus asks and not on every step."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from spectune.tuner.policy.tuner import Tuner


class ArmCollector(Collector):
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner

    def collect(self) -> list[Metric]:
        speed = _arm_gauge("tokens_per_second", "Each arm's speed on recent text; 0 until scored.")
        quarantined = _arm_gauge("quarantined", "1 while the arm is quarantined.")
        leader = _arm_gauge("leader", "1 for the arm that is exploited.")
        quarantines = _regime_counter("quarantines", "Arms put in quarantine.")
        recoveries = _regime_counter("recoveries", "Arms that left quarantine on evidence.")
        resets = _regime_counter("resets", "Task changes detected.")
        tuner = self._tuner
        seconds = 0.0
        target_only_seconds = 0.0
        with tuner.lock:
            for regime, stats in tuner.regimes.items():
                bandit = stats.bandit
                speeds = bandit.speedups * bandit.is_scored / tuner.costs.expected.pass_seconds
                for arm, name in enumerate(tuner.arms.names):
                    speed.add_metric([regime, name], float(speeds[arm]))
                    quarantined.add_metric([regime, name], float(bandit.quarantine.held[arm]))
                    leader.add_metric([regime, name], float(arm == bandit.leader))
                bandits = stats.bandits
                quarantine_count = sum(bandit.quarantine.quarantines for bandit in bandits)
                recovery_count = sum(bandit.quarantine.recoveries for bandit in bandits)
                reset_count = sum(bandit.resets for bandit in bandits)
                quarantines.add_metric([regime], quarantine_count)
                recoveries.add_metric([regime], recovery_count)
                resets.add_metric([regime], reset_count)
                seconds += stats.served.seconds
                target_only_seconds += stats.served.target_only_seconds
        speedup = GaugeMetricFamily(
            "spectune_speedup_ratio",
            "Long-run speed over target-only, across restarts; 0 until a step is served.",
            value=target_only_seconds / seconds if seconds else 0,
        )
        return [speed, quarantined, leader, quarantines, recoveries, resets, speedup]


def _arm_gauge(name: str, help_text: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"spectune_arm_{name}", help_text, labels=["regime", "arm"])


def _regime_counter(name: str, help_text: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"spectune_{name}", help_text, labels=["regime"])
