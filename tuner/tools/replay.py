"""Runs the real engine and the real tuner over recorded answers, on a modelled clock."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from spectune.runtime.backends.recorded import (
    END_TOKEN,
    RecordedContext,
    RecordedVocabulary,
    Recording,
    VirtualClock,
)
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.plan import Plan, RequestView
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import Sampling
from spectune.runtime.step import Round, Step
from spectune.tuner import survey
from spectune.tuner.config import TunerConfig
from spectune.tuner.loading.drafters import Parts, make_drafters, open_datastore
from spectune.tuner.policy.drafting.rules import rule_of
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.tools.traces import CostTable, Trace

ALL = "all"
FIXED_CANDIDATES = [
    Setting(n_max, p_min)
    for n_max in (1, 2, 3, 4, 5, 7, 11, 16)
    for p_min in (0, 0.3, 0.5, 0.75, 0.9)
]
NGRAM_CANDIDATES = ((2, 3), (3, 3), (3, 5), (3, 7), (4, 7), (6, 7), (6, 15), (8, 15), (12, 31))


@dataclass(slots=True)
class _Tally:
    seconds: float = 0.0
    """This is modelled time, without the timing noise that the tuner saw."""
    target_only_seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    steps_accepting_nothing: int = 0


class Score:
    def __init__(self) -> None:
        self.by_task: defaultdict[str, _Tally] = defaultdict(_Tally)

    def add(self, task: str, round_: Round, seconds: float, token_seconds: float) -> None:
        for name in {ALL, task}:
            tally = self.by_task[name]
            tally.seconds += seconds
            tally.target_only_seconds += len(round_.tokens) * token_seconds
            tally.steps += 1
            tally.tokens += len(round_.tokens)
            tally.steps_accepting_nothing += not round_.accepted

    def speedups(self) -> dict[str, float]:
        return {task: tally.target_only_seconds / tally.seconds for task, tally in self._tallies()}

    def tokens_a_step(self) -> dict[str, float]:
        return {task: tally.tokens / tally.steps for task, tally in self._tallies()}

    def shares_accepting_nothing(self) -> dict[str, float]:
        return {
            task: tally.steps_accepting_nothing / tally.steps for task, tally in self._tallies()
        }

    def _tallies(self) -> list[tuple[str, _Tally]]:
        return sorted(self.by_task.items(), key=lambda item: (item[0] != ALL, item[0]))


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
        clients: int = 1,
        own_time: bool = False,
    ) -> None:
        self.clock = VirtualClock(noise, seed, own_time=own_time)
        self.score = Score()
        self._verify_seconds = cache(costs.verify_seconds)
        self.target = RecordedContext(
            self.clock,
            self._verify_seconds,
            slots=clients,
            branches=MAX_DRAFT_TOKENS + 1 - clients,
            is_async=costs.is_async,
        )
        draft = RecordedContext(
            self.clock, cache(costs.draft_seconds), slots=clients, is_async=costs.is_async
        )
        draft.recordings = self.target.recordings
        config = config.model_copy(update={"tuner_seed": seed, "tune": config.tune and not fixed})
        draft_model = draft if costs.draft_ms else None
        parts = Parts(config, self.clock, draft_model, store=open_datastore(config))
        drafters = make_drafters(parts)
        if fixed and fixed.ngram_n:
            drafters.append(SuffixDrafter(memory_tokens=0))
        self.engine = Engine(self.target, RecordedVocabulary(), drafters, self.clock)
        self.tuner = Tuner(config, self.engine.traits)
        self._fixed_plan = None
        if fixed:
            model = next(iter(self.tuner.drafters.models), None)
            rule = rule_of(fixed, model=model, lookup=self.tuner.drafters.ngram)
            self._fixed_plan = Plan(fixed.name, rule)

    def run(self, traces: list[Trace]) -> Score:
        for _ in self.steps(traces):
            pass
        return self.score

    def steps(self, traces: list[Trace]) -> Iterator[Step]:
        if not self._fixed_plan and not self.tuner.costs.model.verify.is_timed:
            self.survey()
        longest = max(len(trace.output_tokens) for trace in traces)
        waiting = deque(traces)
        tasks: dict[Request, str] = {}
        # A step may be observed a turn after the one that it ran in.
        steps: deque[Step] = deque()
        turn_seconds: deque[float] = deque()

        def observe(step: Step) -> None:
            step.raise_failure()
            steps.append(step)
            if not self._fixed_plan:
                self.tuner.observe(step)

        pipeline = Pipeline(self.engine, self._choose, observe)
        while waiting or self.engine.sequences:
            while waiting and self.engine.has_free_slot:
                pipeline.flush()
                trace = waiting.popleft()
                request = self._add(trace, trace.max_tokens or longest)
                tasks[request] = trace.task
            started = self.clock.true_seconds
            pipeline.step()
            turn_seconds.append(self.clock.true_seconds - started)
            while steps:
                step = steps.popleft()
                seconds = turn_seconds.popleft()
                requests = len(step.rounds)
                token_seconds = self._verify_seconds(requests) / requests
                if not step.is_prefill:  # Nobody pays for a prefill.
                    for round_ in step.rounds:
                        self.score.add(
                            tasks[round_.request],
                            round_,
                            seconds=seconds / requests,
                            token_seconds=token_seconds,
                        )
                yield step

    def survey(self) -> None:
        """Times the modelled passes, as a daemon does at its start."""
        recording = Recording(survey.PROMPT, tuple(range(1000, 2000)), [], [], [])
        for slot in range(len(self.target.cached)):
            self.target.recordings[slot] = recording
        survey.survey(self.engine, self.tuner)

    def _add(self, trace: Trace, limit: int) -> Request:
        request = Request(tuple(trace.prompt_tokens), limit, Sampling(trace.temperature, seed=0))
        self.engine.add(request, self.tuner.backoff.resting)
        slot = self.engine.sequences[request].slot
        self.target.recordings[slot] = _recording(trace, limit)
        return request

    def _choose(self, views: list[RequestView]) -> Plan:
        return self._fixed_plan or self.tuner.choose(views)


class Fixed(NamedTuple):
    setting: Setting
    score: Score


class FixedSearch:
    """Finds the one setting that is fastest over all the traces, in hindsight."""

    def __init__(
        self, traces: list[Trace], costs: CostTable, clients: int = 1, own_time: bool = False
    ) -> None:
        def play(setting: Setting) -> Fixed:
            replay = Replay(
                costs, TunerConfig(), fixed=setting, noise=0, clients=clients, own_time=own_time
            )
            return Fixed(setting, replay.run(traces))

        self._play = cache(play)
        self._grid = [Setting()]
        if costs.draft_ms:
            self._grid += FIXED_CANDIDATES

    def without_lookup(self) -> Fixed:
        return self._best(self._grid)

    def with_lookup(self) -> Fixed:
        """Tries each lookup beside the best of the grid, and then the grid beside the best one."""
        plain = self.without_lookup().setting
        by_size = [replace(plain, ngram_n=n, ngram_m=m) for n, m in NGRAM_CANDIDATES]
        sized = self._best(by_size).setting
        return self._best(
            [replace(sized, n_max=setting.n_max, p_min=setting.p_min) for setting in self._grid]
        )

    def _best(self, settings: list[Setting]) -> Fixed:
        return max(map(self._play, settings), key=lambda fixed: fixed.score.speedups()[ALL])


def _recording(trace: Trace, limit: int) -> Recording:
    output = list(trace.output_tokens)
    favourites = zip(trace.draft_tokens, trace.draft_confidence, strict=True)
    alternatives = [choices[1:] for choices in trace.draft_choices]
    if not alternatives:
        alternatives = [[]] * len(trace.draft_tokens)
    plain = [[best, *rest] for best, rest in zip(favourites, alternatives, strict=True)]
    coupled = list(trace.coupled_choices)
    if len(output) < limit:  # So it ended in an end token, whatever its id.
        for choices in filter(None, (plain, coupled)):
            choices[-1] = [
                (END_TOKEN if token == output[-1] else token, probability)
                for token, probability in choices[-1]
            ]
        output[-1] = END_TOKEN
    return Recording(
        prompt=tuple(trace.prompt_tokens),
        output=tuple(output),
        draft_choices=plain,
        coupled_choices=coupled,
        target_choices=trace.target_choices,
    )
