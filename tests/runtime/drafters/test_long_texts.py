"""A draft model reads only the end of a long text."""

import pytest

from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.request import Request
from support.engines import (
    UNENDING,
    Letters,
    fixed,
    letter_engine,
    letters,
    one_step,
    run,
    tokens_of,
)

RECENT = 20


def engine_with_a_short_memory(**settings):
    """Both models' logits depend only on the last two tokens, so that every draft is right."""
    plain = letter_engine(blur=0, **settings)
    draft = plain.drafters["model"]._context
    for context in plain.target, draft:
        context._logits = lambda text, logits=context._logits: logits(text[-2:])
    drafter = ModelDrafter(draft, plain.clock, 32, RECENT)
    return Engine(plain.target, Letters(), [drafter], plain.clock, 10**6), draft


@pytest.mark.parametrize("draft_size", [4096, 50])
def test_it_stays_near_the_end_and_its_outcomes_keep_their_places(draft_size):
    engine, draft = engine_with_a_short_memory(draft_size=draft_size)
    request = Request(letters(0, 1000), 200, UNENDING)
    engine.add(request)
    rounds = []
    while engine.sequences:
        rounds += one_step(engine, fixed(3)).rounds
        assert len(draft.cached[0]) <= 4 * RECENT + 3
    answer = tokens_of(rounds)
    outcomes = [outcome for round_ in rounds for outcome in round_.outcomes]
    assert draft.cached[0][:4] == list(request.prompt[:4])
    assert sum(round_.accepted for round_ in rounds) >= 140
    assert len(outcomes) > 140
    assert all(answer[index] == token for index, _, token in outcomes)


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("kept_tokens", [2, 500, 985, 1010, 1030])
def test_what_it_holds_is_true_after_a_swap_or_a_fork_anywhere(slots, kept_tokens):
    engine, draft = engine_with_a_short_memory(slots=slots)
    prompt = letters(0, 1000)
    history = (*prompt, *tokens_of(run(engine, Request(prompt, 30, UNENDING), fixed(3))))
    run(engine, Request(letters(1, 300), 5, UNENDING), fixed(3))
    engine.add(Request((*history[:kept_tokens], 10, 11), 5, UNENDING))
    (sequence,) = engine.sequences.values()
    while engine.sequences:
        one_step(engine, fixed(3))
    opening, recent = draft.cached[sequence.slot][:4], draft.cached[sequence.slot][4:]
    assert opening == sequence.tokens[:4]
    assert bytes(recent) in bytes(sequence.tokens[-len(recent) - 3 :])
