"""The counters that each `Step` adds to."""

from spectune.runtime.draft import PADDING, WINDOW
from spectune.runtime.step import Round, Step
from spectune.tuner.loading.drafters import DRAFTERS
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.series import Series

_PHASES = ("prefill", "draft", "verify", "accept")
_KINDS = ("target_only", "draft", "exploratory", "probe")


class StepMetrics:
    def __init__(self, series: Series) -> None:
        self._series = series
        count, by, drafters = series.counter, series.counters, [*DRAFTERS, PADDING, WINDOW]
        self._prompt_tokens = count("prompt_tokens", "Prompt tokens that the target prefilled.")
        self._tokens = count("generation_tokens", "Tokens generated.")
        self._drafts = count("spec_decode_num_drafts", "Drafts verified.")
        self._drafted = count("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = count("spec_decode_num_accepted_tokens", "Drafted tokens accepted.")
        self._drafted_by = by("drafter_draft_tokens", "Tokens drafted.", "drafter", drafters)
        self._accepted_by = by("drafter_accepted_tokens", "Tokens accepted.", "drafter", drafters)
        self._spent_by = by("drafter_seconds", "Time spent in each drafter.", "drafter", drafters)
        self._phases = by("phase_seconds", "Time in each phase of a step.", "phase", _PHASES)
        self._selections = by("selections", "Steps, by why their arm was chosen.", "kind", _KINDS)
        self._tuner_seconds = count(
            "tuner_seconds", "Time between steps: choosing, learning and replying."
        )
        self._probe_seconds = count("probe_seconds", "Time spent in probes.")
        self._decode_seconds = count("decode_seconds", "Time spent generating, prefill aside.")
        self._decode_tokens = count("decode_tokens", "Tokens generated in that time.")
        self._target_only_seconds = count(
            "target_only_seconds", "What that generating would have taken with no draft."
        )

    def watch(self, tuner: Tuner) -> None:
        """Adds the series that depend on the arms."""
        self._tuner = tuner
        arms, by = tuner.arms.names, self._series.counters
        positions = list(map(str, range(tuner.arms.max_length)))
        self._accepted_at = by(
            "spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted at each position, from 0.",
            "position",
            positions,
        )
        self._reached = by(
            "spec_decode_num_reached_per_pos",
            "Drafts that had a token at each position, with all before it accepted.",
            "position",
            positions,
        )
        self._arm_pulls = by("arm_pulls", "Steps that each arm played.", "arm", arms)
        self._arm_tokens = by("arm_tokens", "Tokens from those steps.", "arm", arms)
        self._arm_seconds = by("arm_seconds", "Measured time in those steps.", "arm", arms)

    def observe(self, step: Step) -> None:
        self._tokens.inc(step.tokens)
        self._tuner_seconds.inc(step.between_seconds)
        for phase, seconds in step.phase_seconds.items():
            self._phases[phase].inc(seconds)
        for drafter, seconds in step.drafter_seconds.items():
            self._spent_by[drafter].inc(seconds)
        if step.is_prefill:
            self._prompt_tokens.inc(sum(each.prefill_tokens for each in step.rounds))
            return
        for round_ in step.rounds:
            if round_.draft.nodes:
                self._observe_draft(round_)
        # A request's own setting says nothing of how well the tuner is doing.
        if not all(each.is_pinned for each in step.rounds):
            self._observe_choice(step)
            self._decode_seconds.inc(step.seconds)
            self._decode_tokens.inc(step.tokens)
            self._target_only_seconds.inc(self._tuner.target_only_seconds(step))

    def _observe_draft(self, round_: Round) -> None:
        nodes, path = round_.draft.nodes, round_.path
        self._drafts.inc()
        self._drafted.inc(len(nodes))
        self._accepted.inc(len(path))
        for each in nodes:
            self._drafted_by[each.drafter].inc()
        for node in path:
            self._accepted_by[nodes[node].drafter].inc()
        # A request's own length can run past the positions that there are series for.
        for position in range(min(round_.reached, len(self._reached))):
            self._reached[str(position)].inc()
            self._accepted_at[str(position)].inc(position < len(path))

    def _observe_choice(self, step: Step) -> None:
        drafted = "draft" if step.width > len(step.rounds) or step.draft_passes else "target_only"
        kind = {"exploit": drafted, "explore": "exploratory", "probe": "probe"}[step.plan.motive]
        self._selections[kind].inc()
        self._arm_pulls[step.arm].inc()
        if kind == "probe":  # Its catch-up is not held against the arm.
            self._probe_seconds.inc(step.seconds)
        else:
            self._arm_tokens[step.arm].inc(step.tokens)
            self._arm_seconds[step.arm].inc(step.seconds)
