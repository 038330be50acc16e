"""Runs the real engine and the real tuner over recorded answers, on a modelled clock."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from spectune.bandit.shadow import Setting
from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.recorded import (
    END_TOKEN,
    RecordedContext,
    RecordedVocabulary,
    Recording,
    VirtualClock,
)
from spectune.runtime.request import GREEDY, Request
from spectune.runtime.step import DrafterName, Guess, Plan, Step
from spectune.tuner.arms import FixedRule
from spectune.tuner.config import TunerConfig
from spectune.tuner.traces import CostTable, Trace
from spectune.tuner.tuner import Tuner

ALL = "all"
FIXED_CANDIDATES = [
    Setting(n_max, p_min)
    for n_max in (1, 2, 3, 4, 5, 7, 11, 16)
    for p_min in (0, 0.3, 0.5, 0.75, 0.9)
]


@dataclass(slots=True)
class Score:
    """Modelled seconds by task, without the timing noise that the tuner saw."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    target_only_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def speedups(self) -> dict[str, float]:
        by_task = {
            task: self.target_only_seconds[task] / seconds
            for task, seconds in sorted(self.seconds.items())
            if seconds and task != ALL
        }
        return {ALL: sum(self.target_only_seconds.values()) / sum(self.seconds.values()), **by_task}


class Replay:
    """One contender, from a cold start: the tuner, or with `fixed` that one setting."""

    def __init__(
        self,
        costs: CostTable,
        config: TunerConfig,
        *,
        fixed: Setting | None = None,
        noise: float = 0.1,
        seed: int = 0,
    ) -> None:
        self.clock = VirtualClock(noise, seed)
        self.score = Score()
        self._pass_seconds = costs.verify_seconds(1)
        self._target = RecordedContext(self.clock, cache(costs.verify_seconds), branches=63)
        self._draft = RecordedContext(self.clock, cache(costs.draft_seconds))
        drafters: dict[DrafterName, Drafter] = {}
        if costs.draft_ms:
            drafters["model"] = ModelDrafter(self._draft, self.clock, config.probe_tokens)
        if config.is_adaptive and not fixed:
            drafters["suffix"] = SuffixDrafter(config.memory_tokens)
        self.engine = Engine(self._target, RecordedVocabulary(), drafters, self.clock)
        self.tuner = Tuner(config.model_copy(update={"tuner_seed": seed}), set(drafters))
        self._fixed_plan = Plan(fixed.name, FixedRule(fixed)) if fixed else None

    def run(self, traces: list[Trace]) -> Score:
        for _ in self.steps(traces):
            pass
        return self.score

    def steps(self, traces: list[Trace]) -> Iterator[Step]:
        longest = max(len(trace.output_tokens) for trace in traces)
        for trace in traces:
            limit = trace.max_tokens or longest
            self._target.recordings[0] = self._draft.recordings[0] = _recording(trace, limit)
            self.engine.add(Request(tuple(trace.prompt_tokens), limit, GREEDY))
            while self.engine.sequences:
                started = self.clock.true_seconds
                step = self._turn()
                if not step.is_prefill:  # No contender pays for the target's reading of the prompt.
                    self.score.seconds[trace.task] += self.clock.true_seconds - started
                    self.score.target_only_seconds[trace.task] += step.tokens * self._pass_seconds
                yield step

    def _turn(self) -> Step:
        if self._fixed_plan:
            return self.engine.step(self._fixed_plan)
        step = self.engine.step(self.tuner.choose(self.engine.load))
        self.tuner.update(step)
        return step


def best_fixed(traces: list[Trace], costs: CostTable) -> tuple[Setting, Score]:
    """The one setting that is fastest over all the traces, in hindsight."""
    scores = {
        setting: Replay(costs, TunerConfig(tune=False), fixed=setting, noise=0).run(traces)
        for setting in [Setting(), *(FIXED_CANDIDATES if costs.draft_ms else [])]
    }
    return max(scores.items(), key=lambda item: item[1].speedups()[ALL])


def _recording(trace: Trace, limit: int) -> Recording:
    """An answer that stopped short of its limit ended in an end token, whatever its id."""
    output, guessed = list(trace.output_tokens), list(trace.draft_tokens)
    if len(output) < limit:
        if guessed[-1:] == output[-1:]:
            guessed[-1] = END_TOKEN
        output[-1] = END_TOKEN
    guesses = (Guess("model", *each) for each in zip(guessed, trace.draft_confidence, strict=True))
    return Recording(tuple(trace.prompt_tokens), tuple(output), tuple(guesses))
