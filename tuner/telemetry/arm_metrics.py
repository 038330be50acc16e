"""What the bandit believes, read when Prometheus asks and not on every step."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from spectune.tuner.policy.tuner import Tuner


class ArmCollector(Collector):
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner

    def collect(self) -> list[Metric]:
        speed = _by_arm("tokens_per_second", "Each arm's speed on recent text; 0 until scored.")
        held = _by_arm("quarantined", "1 while the arm is quarantined.")
        leads = _by_arm("leader", "1 for the arm that is exploited.")
        quarantines = _events("quarantines", "Arms put in quarantine.")
        recoveries = _events("recoveries", "Arms that left quarantine on evidence.")
        resets = _events("resets", "Task changes detected.")
        tuner, seconds, target_only_seconds = self._tuner, 0.0, 0.0
        with tuner.lock:
            for regime, stats in tuner.regimes.items():
                bandit, bandits = stats.bandit, stats.bandits
                speeds = bandit.speedups * bandit.is_scored / tuner.costs.expected.pass_seconds
                for arm, name in enumerate(tuner.arms.names):
                    speed.add_metric([regime, name], float(speeds[arm]))
                    held.add_metric([regime, name], float(bandit.quarantine.held[arm]))
                    leads.add_metric([regime, name], float(arm == bandit.leader))
                quarantines.add_metric([regime], sum(e.quarantine.quarantines for e in bandits))
                recoveries.add_metric([regime], sum(e.quarantine.recoveries for e in bandits))
                resets.add_metric([regime], sum(each.resets for each in bandits))
                seconds += stats.served.seconds
                target_only_seconds += stats.served.target_only_seconds
        speedup = GaugeMetricFamily(
            "spectune_speedup_ratio",
            "Long-run speed over target-only, across restarts; 0 until a step is served.",
            value=target_only_seconds / seconds if seconds else 0,
        )
        return [speed, held, leads, quarantines, recoveries, resets, speedup]


def _by_arm(name: str, about: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"spectune_arm_{name}", about, labels=["regime", "arm"])


def _events(name: str, about: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"spectune_{name}", about, labels=["regime"])
