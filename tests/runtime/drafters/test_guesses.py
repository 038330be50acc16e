"""A draft model takes a guess at its own answer along, which saves a pass if it comes true."""

import random

import pytest

from spectune.runtime.draft import Draft
from spectune.runtime.plan import Decision, Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from support.engines import END, PIECES, letter_engine, one_step


class Guessing:
    def __init__(self, guess):
        self.guess = guess

    def decide(self, views, drafters, width):
        paths = {view: [] for view in views}
        for depth in range(4):
            asked = {view: path for view, path in paths.items() if len(path) == depth}
            guesses = {view: self.guess(view, path) for view, path in asked.items()}
            for view, proposal in drafters.propose("model", asked, guesses=guesses).items():
                paths[view].append(proposal)
        return Decision([Draft.chain(path) for path in paths.values()])


def steps_with(guess, sampling, draft_size=4096):
    engine = letter_engine(slots=2, draft_size=draft_size)
    for prompt in (1, 2, 3), (4, 5):
        engine.add(Request(prompt, 60, sampling))
    steps = []
    while engine.sequences:
        steps.append(one_step(engine, Plan("guessing", Guessing(guess))))
    return steps


def seen(steps):
    rounds = [round_ for step in steps for round_ in step.rounds]
    outcomes = [[o for o in r.outcomes if o.proposal.drafter == "model"] for r in rounds]
    return [(r.draft, r.tokens) for r in rounds], [o for group in outcomes for o in group]


def endless(sampling):
    return Sampling(sampling.temperature, seed=3, logit_bias={END: -100})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sampling", [GREEDY, Sampling()])
def test_no_guess_changes_a_draft_or_an_outcome(seed, sampling):
    chance = random.Random(seed)
    guessed = steps_with(lambda *_: chance.randrange(1, len(PIECES)), endless(sampling))
    plain = steps_with(lambda *_: None, endless(sampling))
    drafts, outcomes = seen(guessed)
    plain_drafts, plain_outcomes = seen(plain)
    assert drafts == plain_drafts
    assert set(outcomes) == set(plain_outcomes)


def test_guesses_that_come_true_halve_the_passes():
    plain = steps_with(lambda *_: None, endless(GREEDY))
    answers = {}
    for round_ in (round_ for step in plain for round_ in step.rounds):
        for depth, node in enumerate(round_.draft.nodes):
            answers[round_.request.prompt, round_.depth + 1, depth] = node.token

    def oracle(view, path):
        return answers.get((view.request.prompt, len(view.tokens), len(path)))

    def passes(steps):
        return sum(len(step.draft_passes) for step in steps)

    assert passes(steps_with(oracle, endless(GREEDY))) < 0.65 * passes(plain)


def test_a_guess_is_dropped_where_the_drafts_context_is_full():
    steps = steps_with(lambda *_: 3, endless(GREEDY), draft_size=40)
    assert sum(step.tokens for step in steps) == 120
