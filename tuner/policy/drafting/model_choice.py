"""Decides which drafter's model a request asks, if any is worth its catch-up."""

from spectune.runtime.plan import RequestView
from spectune.tuner.policy.drafting.chain import Chain
from spectune.tuner.policy.drafting.objective import Objective
from spectune.tuner.policy.drafting.request_stats import RequestStats
from spectune.tuner.policy.drafting.stopping import StoppingValues

_MAX_ASKED_TOKENS = 17
"""Deeper than this, only looked-up tokens are taken."""
_DOUBT_PASSES = 0.08
"""Taken off a model's gain a token, until this request's own text has borne that out."""


class ModelChoice:
    def __init__(self, view: RequestView, stats: RequestStats, objective: Objective) -> None:
        self._view = view
        self._stats = stats
        self._objective = objective
        self.stopping: dict[str, StoppingValues] = {}
        """For each model that can draft for the request."""
        for name, histogram in stats.acceptance.histograms.items():
            if view.catch_up_tokens(name) is None:
                continue
            traits = stats.regime.arms.drafters.traits[name]
            lengths = min(_MAX_ASKED_TOKENS, traits.max_depth + 1)
            token_price = objective.pass_prices[name] if traits.block_tokens == 1 else 0.0
            stop_values = objective.length_values[:lengths]
            self.stopping[name] = StoppingValues(histogram, stop_values, token_price)

    def best(self, looked_up: Chain) -> str | None:
        """Picks the one whose gain, now and in the rest of the answer, best pays its catch-up."""
        objective = self._objective
        best_model = None
        most_saved_passes = 0.0
        for name in self.stopping:
            tokens_behind = self._view.catch_up_tokens(name)
            if tokens_behind is None:
                continue
            advantage = self._advantage(name, looked_up)
            self._learn_gain(name, advantage, looked_up)
            # In idle time it chooses for the next step's text, so only the long run counts.
            if not advantage and not objective.costs.idle_seconds:
                continue
            saved_passes = advantage / objective.rate + self._later_saved_passes(name)
            saved_passes -= objective.costs.catch_up(name, tokens_behind)
            if saved_passes > most_saved_passes:
                best_model = name
                most_saved_passes = saved_passes
        return best_model

    def _advantage(self, name: str, looked_up: Chain) -> float:
        """Returns the value that asking adds, at the best place in the looked-up chain."""
        stopping = self.stopping[name]
        best_gain = 0.0
        reach = 1.0
        probabilities = [*looked_up.probabilities, 0.0][: stopping.max_length]
        for length, probability in enumerate(probabilities):
            stop_value = looked_up.best_value - looked_up.expected[length]
            asking = stopping.value_of_asking(length, reach, probability, stop_value)
            best_gain = max(best_gain, asking - stop_value)
            reach *= probability
        return max(0.0, best_gain - self._objective.pass_prices[name])

    def _learn_gain(self, name: str, advantage: float, looked_up: Chain) -> None:
        """Counts the advantage as if the lookups' step yielded that many more tokens."""
        objective = self._objective
        step_tokens = 1 + looked_up.expected[looked_up.best_length]
        step_passes = -objective.length_values[looked_up.best_length] / objective.rate
        saved_passes = step_passes * advantage / (advantage + step_tokens)
        # Staying caught up means processing the tokens that were looked up, too.
        saved_passes -= (step_tokens - 1) * objective.costs.prefill_token(name)
        self._stats.gains[name].observe(saved_passes, step_tokens, step_tokens)

    def _later_saved_passes(self, name: str) -> float:
        passes_a_token = self._stats.gains[name].mean
        if not self._objective.holds_shape:  # On a GPU, a catch-up risks next to nothing.
            passes_a_token -= _DOUBT_PASSES * self._stats.acceptance.histograms[name].borrowed
        return max(0.0, passes_a_token) * self._stats.tokens_left
