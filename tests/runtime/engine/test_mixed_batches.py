"""Whatever runs beside it, a request gets the tokens that it gets alone. On real llama.cpp."""

import itertools
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from spectune.runtime.model import Feed
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling.logits import LogitRow
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling_params import Sampling
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import FixedRule, NoDraft
from spectune.tuner.policy.tuner import Tuner
from support import families, heads
from support.engines import BUSHY, fixed, one_step, run_pipelined, tokens_of
from support.exact import ENDLESS, ROUNDING_LOGITS, words

pytestmark = pytest.mark.device

LIST = Schema({"type": "array", "items": {"enum": [1, "two", None]}, "minItems": 30})
KINDS = ["greedy", "sampled", "widely sampled", "penalised", "constrained", "scored"]
MODELS = {name: (write, write) for name, write in families.WRITERS.items()}
MODELS["dense"] = families.write_deep, families.write_deep
MODELS["mtp"] = partial(families.write_qwen, head=True), None
MODELS |= {name: heads.PAIRS[name] for name in ("eagle3", "dflash")}
"""A writer for the target, and one for its draft model or head."""


@pytest.fixture(scope="module", params=MODELS)
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_target, write_draft = MODELS[request.param]
    return {
        "state_dir": folder,
        "model": write_target(folder / "target.gguf"),
        "model_draft": write_draft and write_draft(folder / "draft.gguf"),
    }


def load(files, **settings):
    return models.load(
        Config(**files | {"ctx_size": 512, "ubatch_size": 64, "threads": 1} | settings)
    )


def request_of(kind, chance, opening, compiler):
    prompt = (1, *opening[: chance.choice([0, 25, 70])], *words(chance.random(), 5))
    drawn = replace(Sampling(), seed=chance.randrange(1000), logit_bias=ENDLESS.logit_bias)
    plain = Request(prompt, chance.randint(12, 24), replace(ENDLESS, logit_bias={2: -1e9}))
    match kind:
        case "sampled":
            return replace(plain, sampling=replace(drawn, logit_bias={2: -1e9}))
        case "widely sampled":
            return replace(plain, sampling=replace(drawn, top_k=0, temperature=2.0))
        case "penalised":
            return replace(plain, sampling=replace(ENDLESS, repeat_penalty=1.5))
        case "constrained":
            return replace(plain, constraint=compiler.compile(LIST))
        case "scored":
            return replace(plain, logprobs=2)
    return plain


def is_a_near_tie(sampler, logits, history, token):
    """Whether logits that differ by no more than rounding would have given that token."""
    chance = np.random.default_rng(0)
    signs = [-np.ones(len(logits)), *chance.choice([-1, 1], (30, len(logits)))]
    for each in signs:
        each[token] = 1
    nudged = (logits + np.float32(ROUNDING_LOGITS / 2) * each.astype("f4") for each in signs)
    return any(sampler.sample(each, history) == token for each in nudged)


def near_ties_in(rounds, request, alone, compiler):
    """Decodes the answer a token at a time, by itself. Fails at a token that it would not get."""
    constraint = request.constraint and compiler.compile(LIST)
    sampler, history, count = Sampler(request.sampling, constraint), list(request.prompt), 0
    logprobs = iter([logprob for each in rounds for logprob in each.logprobs])
    alone.keep(0, 0)
    alone.want_whole_rows(0, True)
    for token in tokens_of(rounds):
        while unread := history[len(alone.cached[0]) :][:64]:
            ((row,),) = alone.decode([Feed(0, unread, 1)])
        if sampler.sample(row.logits, history) != token:
            assert is_a_near_tie(sampler, row.logits, history, token), f"at {len(history)}"
            count += 1
        if request.logprobs:
            expected = LogitRow(row.logits).logprob(token, 0).logprob
            assert next(logprobs).logprob == pytest.approx(expected, abs=ROUNDING_LOGITS)
        if constraint:
            constraint.accept(token)
        history.append(token)
    return count


@pytest.mark.parametrize("backend_sampling", [False, True], ids=["host", "backend"])
@pytest.mark.parametrize("seed", range(2))
def test_each_request_of_a_mixture_gets_the_tokens_that_it_gets_alone(
    files, backend_sampling, seed
):
    chance, loaded = random.Random(seed), load(files, backend_sampling=backend_sampling)
    for context in loaded.by_role.values():
        context.is_async |= backend_sampling  # As on a GPU, so that passes overlap the rest.
    engine, compiler = loaded.engine(Config()), Compiler(loaded.target.weights)
    opening, kinds = words(seed, 70), chance.sample(2 * KINDS, 2 * len(KINDS))
    requests = [request_of(kind, chance, opening, compiler) for kind in kinds]

    drafter = next(name for name, traits in engine.traits.items() if traits.runs_model)
    plans = [Plan("off", NoDraft()), BUSHY]
    plans += [Plan("fixed", FixedRule(drafter, length, 0.0)) for length in (1, 3, 7)]
    tuner = Tuner(Config(tuner_seed=seed), engine.traits)
    if seed:
        rounds = run_pipelined(engine, requests, tuner.choose, tuner.observe)
    else:
        turns = itertools.cycle(plans)
        rounds = run_pipelined(engine, requests, lambda _: next(turns))
        assert sum(len(each.draft.nodes) for own in rounds.values() for each in own) > 50

    alone = load(files | {"model_draft": None}, backend_sampling=False, mtp=False).target
    near_ties = [near_ties_in(rounds[each], each, alone, compiler) for each in requests]
    assert [len(tokens_of(rounds[each])) for each in requests] == [e.max_tokens for e in requests]
    assert sum(near_ties) <= 5


@pytest.mark.parametrize("max_tokens", [20, 70], ids=["they fit", "they outgrow the context"])
def test_answers_to_one_prompt_share_its_cells(files, max_tokens):
    loaded = load(files, parallel=4)
    engine = loaded.engine(Config())
    prompt = (1, *words(0, 330))
    requests = [
        Request(prompt, max_tokens, replace(Sampling(), seed=seed, logit_bias={2: -1e9}))
        for seed in range(4)
    ]
    engine.add(requests[0])
    rounds = []
    while not tokens_of(rounds):
        rounds += one_step(engine, fixed()).rounds
    for request in requests[1:]:
        engine.add(request)
    widths = []
    while engine.sequences:
        step = one_step(engine, BUSHY)
        widths.append(len(step.rounds))
        rounds += step.rounds
    # A state cannot go back, so there a copy starts at a checkpoint, 64 tokens from the end.
    assert max(widths) >= (2 if loaded.target.is_recurrent else 4)
    alone = load(files | {"model_draft": None}, mtp=False).target
    for request in requests:
        own = [each for each in rounds if each.request is request]
        assert len(tokens_of(own)) == max_tokens
        assert near_ties_in(own, request, alone, None) <= 3
