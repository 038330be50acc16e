import json
import random
from pathlib import Path

import pytest
from pydantic import ValidationError

from spectune.runtime.request import Request
from spectune.runtime.sampling_params import Sampling
from spectune.tuner.config import Config
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.state.format import State
from spectune.tuner.state.snapshot import restore, snapshot
from support.engines import letter_engine, run_tuned

ODD = [0, -1, 1e-300, 29, -29, 900, -900, 10**6, 10**17, 1e300, -1e300]


def served(state=None, tokens=12):
    engine = letter_engine()
    tuner = Tuner(Config(tuner_seed=0), engine.traits)
    if state:
        restore(tuner, state)
    run_tuned(engine, Request((1, 2, 3), tokens, Sampling(0, logit_bias={0: -99})), tuner)
    return snapshot(tuner, make_report(tuner, Path("model"), None))


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))
    elif type(value) in (int, float):
        yield path


def changed(text, path, number):
    part = whole = json.loads(text)
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = number
    return json.dumps(whole)


@pytest.fixture(scope="module")
def text():
    return served(tokens=300).model_dump_json()


@pytest.mark.parametrize(
    ("path", "number"),
    [
        (("verify_costs", "matrix", 3, 3), -1),
        (("verify_costs", "mean", 2), 900),
        (("draft_costs", "model", "matrix", 0, 1), 5),
        (("learners", "greedy", "served", "target_only_seconds"), 0),
        (("learners", "greedy", "calibrators", "model", "matrix", 0, 0), -1),
    ],
)
def test_a_state_with_an_impossible_number_is_damaged(text, path, number):
    with pytest.raises(ValidationError):
        State.model_validate_json(changed(text, path, number))


def test_a_boundless_variance_still_gives_a_finite_interval(text):
    state = State.model_validate_json(text)
    for totals in state.learners["greedy"].totals.values():
        totals.moments = (*totals.moments[:4], 1e17)
    winner = served(state).report.winner
    assert 0 < winner.speedup_low < winner.speedup < winner.speedup_high < 1e12


def test_any_state_that_is_taken_can_be_served_from(text):
    chance, kinds, taken = random.Random(0), {}, 0
    for path in places(json.loads(text)):
        if path[0] != "report" and "sampled" not in path:
            kind = tuple(e for e in path if isinstance(e, str) and not any(map(str.isdigit, e)))
            kinds.setdefault(kind, []).append(path)
    for paths in kinds.values():
        for number in chance.sample(ODD, 4):
            try:
                state = State.model_validate_json(changed(text, chance.choice(paths), number))
            except ValidationError:
                continue
            taken += 1
            assert served(state).report.winner
    assert taken > 20
