"""Times the models before the first request, so that no user waits while their costs are learned.

It runs a made-up answer through the engine, with padding in place of drafts.
"""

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

_WIDTHS = (1, 4, 8, 2, 6, 1, 3, 16, 5, 12)
"""The most telling come first, since time may run out."""
_ROUNDS = 3
_SECONDS = 1.0
"""No width is begun after this."""


def survey(engine: Engine, tuner: Tuner) -> None:
    """The engine must be idle, and is left with an empty cache."""
    if not engine.drafters or engine.target.size <= len(PROMPT) + max(_WIDTHS):
        return
    try:
        _time_widths(engine, tuner)
        for name, traits in engine.traits.items():
            if traits.runs_model:
                _play(engine, tuner, CostProbe(name), passes=1)
    finally:
        for request in list(engine.sequences):
            engine.remove(request)
        engine.cache.clear()


def _time_widths(engine: Engine, tuner: Tuner) -> None:
    # Where a change of shape has a price, that shows only once the shape has been held.
    passes = 1 + SETTLED if engine.target.is_async else 1
    deadline = engine.clock() + _SECONDS
    for width in _WIDTHS * _ROUNDS:
        _play(engine, tuner, PaddedRule(NoDraft(), width - 1), passes)
        if engine.clock() > deadline:
            break


def _play(engine: Engine, tuner: Tuner, rule: Rule, passes: int) -> None:
    def observe(step: Step) -> None:
        step.raise_failure()
        if not step.is_prefill:
            with tuner.lock:
                tuner.costs.observe(step, is_adaptive=False)

    plan = Plan("survey", rule, "probe")
    pipeline = Pipeline(engine, lambda _: plan, observe)
    if not engine.sequences:  # The answer has not begun, or has come to an end.
        engine.add(Request(PROMPT, sampling=GREEDY, uses_memory=False))
    while engine.is_prefilling:
        pipeline.step()
    for _ in range(passes):
        if engine.sequences:
            pipeline.step()
    pipeline.flush()
