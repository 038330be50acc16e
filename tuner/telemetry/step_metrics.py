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
        drafters = [*DRAFTERS, PADDING, WINDOW]
        self._prompt_tokens = series.counter(
            "prompt_tokens", "Prompt tokens that the target prefilled."
        )
        self._tokens = series.counter("generation_tokens", "Tokens generated.")
        self._drafts = series.counter("spec_decode_num_drafts", "Drafts verified.")
        self._drafted = series.counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = series.counter(
            "spec_decode_num_accepted_tokens", "Drafted tokens accepted."
        )
        self._drafted_by = series.counters(
            "drafter_draft_tokens", "Tokens drafted.", label="drafter", values=drafters
        )
        self._accepted_by = series.counters(
            "drafter_accepted_tokens", "Tokens accepted.", label="drafter", values=drafters
        )
        self._spent_by = series.counters(
            "drafter_seconds", "Time spent in each drafter.", label="drafter", values=drafters
        )
        self._phases = series.counters(
            "phase_seconds", "Time in each phase of a step.", label="phase", values=_PHASES
        )
        self._selections = series.counters(
            "selections", "Steps, by why their arm was chosen.", label="kind", values=_KINDS
        )
        self._tuner_seconds = series.counter(
            "tuner_seconds", "Time between steps: choosing, learning and replying."
        )
        self._probe_seconds = series.counter("probe_seconds", "Time spent in probes.")
        self._decode_seconds = series.counter(
            "decode_seconds", "Time spent generating, prefill aside."
        )
        self._decode_tokens = series.counter("decode_tokens", "Tokens generated in that time.")
        self._target_only_seconds = series.counter(
            "target_only_seconds", "What that generating would have taken with no draft."
        )

    def watch(self, tuner: Tuner) -> None:
        """Adds the series that depend on the arms."""
        self._tuner = tuner
        series = self._series
        arms = tuner.arms.names
        positions = [str(position) for position in range(tuner.arms.max_length)]
        self._accepted_at = series.counters(
            "spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted at each position, from 0.",
            label="position",
            values=positions,
        )
        self._reached = series.counters(
            "spec_decode_num_reached_per_pos",
            "Drafts that had a token at each position, with all before it accepted.",
            label="position",
            values=positions,
        )
        self._arm_pulls = series.counters(
            "arm_pulls", "Steps that each arm played.", label="arm", values=arms
        )
        self._arm_tokens = series.counters(
            "arm_tokens", "Tokens from those steps.", label="arm", values=arms
        )
        self._arm_seconds = series.counters(
            "arm_seconds", "Measured time in those steps.", label="arm", values=arms
        )

    def observe(self, step: Step) -> None:
        self._tokens.inc(step.tokens)
        self._tuner_seconds.inc(step.between_seconds)
        for phase, seconds in step.phase_seconds.items():
            self._phases[phase].inc(seconds)
        for drafter, seconds in step.drafter_seconds.items():
            self._spent_by[drafter].inc(seconds)
        if step.is_prefill:
            self._prompt_tokens.inc(sum(round_.prefill_tokens for round_ in step.rounds))
            return
        for round_ in step.rounds:
            if round_.draft.nodes:
                self._observe_draft(round_)
        # A request's own setting says nothing of how well the tuner is doing.
        if not all(round_.is_pinned for round_ in step.rounds):
            self._observe_choice(step)
            self._decode_seconds.inc(step.seconds)
            self._decode_tokens.inc(step.tokens)
            self._target_only_seconds.inc(self._tuner.target_only_seconds(step))

    def _observe_draft(self, round_: Round) -> None:
        nodes = round_.draft.nodes
        path = round_.path
        self._drafts.inc()
        self._drafted.inc(len(nodes))
        self._accepted.inc(len(path))
        for node in nodes:
            self._drafted_by[node.drafter].inc()
        for node_index in path:
            self._accepted_by[nodes[node_index].drafter].inc()
        # A request's own length can run past the positions that there are series for.
        for position in range(min(round_.reached, len(self._reached))):
            self._reached[str(position)].inc()
            self._accepted_at[str(position)].inc(position < len(path))

    def _observe_choice(self, step: Step) -> None:
        has_drafted = step.width > len(step.rounds) or step.draft_passes
        exploit_kind = "draft" if has_drafted else "target_only"
        kinds_by_motive = {"exploit": exploit_kind, "explore": "exploratory", "probe": "probe"}
        kind = kinds_by_motive[step.plan.motive]
        self._selections[kind].inc()
        self._arm_pulls[step.arm].inc()
        if kind == "probe":  # Its catch-up is not held against the arm.
            self._probe_seconds.inc(step.seconds)
        else:
            self._arm_tokens[step.arm].inc(step.tokens)
            self._arm_seconds[step.arm].inc(step.seconds)
