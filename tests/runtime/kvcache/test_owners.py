"""Nothing that a request sees depends on the text of another owner's."""

import random
from dataclasses import replace

import pytest

from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import FixedRule
from support import families, heads
from support.engines import BUSHY, fixed, letter_engine, one_step, run, run_together
from support.exact import ENDLESS, words


def seen_in(rounds):
    """The cached tokens, the prefill, each draft and each token."""
    return [(e.depth, e.prefill_tokens, e.draft.nodes, e.tokens) for e in rounds]


def letters(chance, count):
    return tuple(chance.choices(range(1, 10), k=count))


@pytest.mark.parametrize("seed", range(12))
def test_an_owner_sees_the_same_whether_or_not_another_has_sent_its_text(seed):
    chance = random.Random(seed)
    secret, other = letters(chance, 80), letters(chance, 80)
    slots, ram_bytes = chance.choice([1, 2, 4]), chance.choice([0, 2**20])
    endless = replace(GREEDY, logit_bias={0: -100})
    turns = [(chance.choice("ab"), chance.choice([20, 50, 80])) for _ in range(10)]

    def second_owner_sees(first_owners_text):
        engine, seen = letter_engine(slots=slots, ram_bytes=ram_bytes), []
        for owner, length in [("a", 80), *turns, ("b", 80)]:
            text = first_owners_text if owner == "a" else secret
            rounds = run(engine, Request(text[:length], 12, endless, owner=owner), BUSHY)
            seen += seen_in(rounds) if owner == "b" else []
        return seen

    assert second_owner_sees(secret) == second_owner_sees(other)


def test_a_running_request_shares_its_cells_only_with_its_owner():
    prompt = letters(random.Random(0), 60)
    requests = [Request(prompt, 30, replace(GREEDY, logit_bias={0: -100}), owner=o) for o in "aba"]
    rounds = run_together(letter_engine(slots=3), requests, lambda _: fixed(), every=3)
    assert [rounds[each][0].depth for each in requests] == [0, 0, 59]


def test_a_request_that_wants_no_cache_starts_afresh_and_leaves_its_own():
    engine, request = letter_engine(), Request(letters(random.Random(0), 60), 4, GREEDY)
    depths = [
        run(engine, replace(request, reuses_cache=reuses), fixed())[0].depth
        for reuses in (False, False, True)
    ]
    assert depths == [0, 0, 59]


PAIRS = {name: (write, write) for name, write in families.WRITERS.items()} | heads.PAIRS


@pytest.mark.parametrize("name", PAIRS)
def test_no_family_and_no_head_carries_a_text_to_another_owner(tmp_path, name):
    write_target, write_draft = PAIRS[name]
    config = Config(
        model=write_target(tmp_path / "target.gguf"),
        model_draft=write_draft and write_draft(tmp_path / "draft.gguf"),
        state_dir=tmp_path,
        ctx_size=512,
        threads=1,
        parallel=1,
    )
    secret = Request((1, *words(0, 90)), 12, ENDLESS, owner="b")

    def second_owner_sees(first_owners_prompt):
        engine = models.load(config).engine(config)
        plan = Plan("fixed", FixedRule(next(iter(engine.drafters)), 3, 0.0))
        run(engine, replace(secret, prompt=first_owners_prompt, owner="a"), plan)
        engine.add(secret)
        steps = []
        while engine.sequences:
            steps.append(one_step(engine, plan))
        widths = [each.width for step in steps for each in step.draft_passes]
        rounds = [each for step in steps for each in step.rounds]
        drafts = [[node.token for node in each.draft.nodes] for each in rounds]
        return rounds[0].depth, widths, drafts, [each.tokens for each in rounds]

    seen = second_owner_sees(secret.prompt)
    assert seen[0] == 0
    assert seen == second_owner_sees((1, *words(1, 90)))
