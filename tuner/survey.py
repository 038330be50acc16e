"""Times the models before the first request, so that no user waits while their costs are learned.

It runs a made-up answer through the engine, with padding in place of drafts.
"""

from operator import attrgetter

from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.plan import Plan, Rule
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.runtime.shape import SETTLED
from spectune.runtime.step import Step
from spectune.tuner.policy.drafting.rules import CostProbe, NoDraft, PaddedRule
from spectune.tuner.policy.tuner import Tuner

PROMPT = tuple(b"Survey: ")
"""Any varied ids will do. A mixture of experts routes them as it would text."""

_WIDTHS = (1, 4, 8, 1, 2, 4, 16, 1, 3, 6, 2, 1, 5)
"""The most telling come first, since time may run out. The narrow ones come most often: if those
seem slow, width looks free."""
_ROUNDS = 3
_OWNER = "survey"
_SECONDS = 1.0
"""No width is begun after this."""


def survey(engine: Engine, tuner: Tuner) -> None:
    """The engine must be idle. Nothing of the survey stays in its cache."""
    if not engine.drafters or engine.target.size <= len(PROMPT) + max(_WIDTHS):
        return
    try:
        steps = _quickest(_steps_by_width(engine))
        for name, traits in engine.traits.items():
            if traits.runs_model:
                steps += _play(engine, CostProbe(name), passes=1)
    finally:
        for request in list(engine.sequences):
            engine.remove(request)
        engine.cache.forget(_OWNER)
    with tuner.lock:
        for step in steps:
            tuner.costs.observe(step, is_adaptive=False)
        tuner.costs.model.verify.doubt_slope()  # A real draft's tokens also have to be found.


def _steps_by_width(engine: Engine) -> list[Step]:
    # Where a change of shape has a price, that shows only once the shape has been held.
    passes = 1 + SETTLED if engine.target.is_async else 1
    deadline = engine.clock() + _SECONDS
    steps: list[Step] = []
    for width in _WIDTHS * _ROUNDS:
        steps += _play(engine, PaddedRule(NoDraft(), width - 1), passes)
        if engine.clock() > deadline:
            break
    return steps


def _quickest(steps: list[Step]) -> list[Step]:
    """Puts the quickest of its kind in each step's place. A disturbance only ever slows a pass."""

    def alike(step: Step) -> list[Step]:
        kind = (step.width, step.repeats)
        return [other for other in steps if (other.width, other.repeats) == kind]

    return [min(alike(step), key=attrgetter("target_seconds")) for step in steps]


def _play(engine: Engine, rule: Rule, passes: int) -> list[Step]:
    steps: list[Step] = []
    plan = Plan("survey", rule, "probe")
    pipeline = Pipeline(engine, lambda _: plan, steps.append)
    if not engine.sequences:  # The answer has not begun, or has come to an end.
        engine.add(Request(PROMPT, sampling=GREEDY, owner=_OWNER, uses_memory=False))
    while engine.is_prefilling:
        pipeline.step()
    for _ in range(passes):
        if engine.sequences:
            pipeline.step()
    pipeline.flush()
    for step in steps:
        step.raise_failure()
    return [step for step in steps if not step.is_prefill]
