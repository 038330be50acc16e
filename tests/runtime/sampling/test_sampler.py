from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.sampling.logits import LogitRow, TopRow
from spectune.runtime.sampling.sampler import Sampler, top_tokens
from spectune.runtime.sampling_params import BANNED, GREEDY, Sampling

LOGITS = np.random.default_rng(3).normal(0, 2.5, 3000).astype(np.float32)


def llama_cpp_distribution(logits, sampling, history):
    """What llama.cpp's own chain of samplers leaves to be drawn from."""
    import llama_cpp as c

    chain = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
    penalties = sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty
    for stage in [
        c.llama_sampler_init_penalties(len(logits), sampling.repeat_last_n, *penalties),
        c.llama_sampler_init_top_k(sampling.top_k),
        c.llama_sampler_init_top_p(sampling.top_p, 0),
        c.llama_sampler_init_min_p(sampling.min_p, 0),
        c.llama_sampler_init_temp(sampling.temperature),
        c.llama_sampler_init_dist(0),
    ]:
        c.llama_sampler_chain_add(chain, stage)
    for token in history:
        c.llama_sampler_accept(chain, token)
    data = (c.llama_token_data * len(logits))(*((t, each, 0) for t, each in enumerate(logits)))
    candidates = c.llama_token_data_array(data, len(logits), -1, False)
    c.llama_sampler_apply(chain, candidates)
    c.llama_sampler_free(chain)
    return {each.id: each.p for each in candidates.data[: candidates.size]}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 1.7, "top_k": 8, "min_p": 0},
        {"top_k": 0, "top_p": 1, "min_p": 0.2},
        {"top_k": 0, "top_p": 0.4, "min_p": 0},
        {"repeat_penalty": 1.2, "frequency_penalty": 0.4, "presence_penalty": -0.5},
    ],
)
def test_draws_follow_llama_cpps_own_distribution(changes):
    best = np.argsort(-LOGITS).tolist()
    history, draws = [best[0], best[0], best[2]], 4000
    expected = llama_cpp_distribution(LOGITS, Sampling(**changes), history)
    samplers = (Sampler(Sampling(seed=seed, **changes)) for seed in range(draws))
    seen = Counter(sampler.sample(LOGITS, history) for sampler in samplers)
    assert seen.keys() <= expected.keys()
    assert (
        max(abs(seen[token] / draws - probability) for token, probability in expected.items())
        < 0.025
    )


def test_one_seed_draws_independently_at_each_position():
    sampler, even = Sampler(Sampling(seed=7, top_p=1)), np.zeros(4, np.float32)
    draws = [sampler.sample(even, [0] * position) for position in range(4000)]
    pairs = Counter(pairwise(draws))
    assert len(pairs) == 16
    assert all(190 < count < 310 for count in pairs.values())


@given(st.integers(0, 999), st.integers(1, 5000), st.integers(1, 1100), st.booleans())
def test_the_top_tokens_are_those_of_a_full_sort(seed, size, count, has_ties):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    logits = logits.round() if has_ties else logits
    tokens, values = top_tokens(logits, count)
    assert tokens.tolist() == np.argsort(-logits, kind="stable")[:count].tolist()
    assert values.tolist() == logits[tokens].tolist()


def test_confidence_is_measured_among_the_ten_best_as_in_llama_cpp():
    logits = np.zeros(5000, np.float32)
    logits[1234] = np.log(9)
    proposal = LogitRow(logits).proposal("model", Sampler(GREEDY), 0)
    assert (proposal.token, proposal.confidence) == (1234, pytest.approx(0.5))


def test_a_draft_that_is_shown_the_draw_proposes_it_more_often():
    sampler, draft = (
        Sampler(Sampling(seed=1)),
        LogitRow(LOGITS + np.float32(0.2) * LOGITS[::-1] / 2.5),
    )
    plain = drawn = 0
    for position in range(500):
        token, proposal = (
            sampler.sample(LOGITS, [0] * position),
            draft.proposal("model", sampler, position),
        )
        plain, drawn = plain + (proposal.token == token), drawn + (proposal.coupled.token == token)
    assert drawn > 1.15 * plain


def test_a_bias_can_ban_or_force_a_token_without_touching_the_models_row():
    best, before = int(LOGITS.argmax()), LOGITS.copy()
    assert Sampler(Sampling(temperature=0, logit_bias={best: -np.inf})).sample(LOGITS, []) != best
    assert Sampler(Sampling(logit_bias={5: 100})).sample(LOGITS, []) == 5
    assert (before == LOGITS).all()


wide_samplings = st.builds(
    Sampling,
    temperature=st.floats(0.3, 2),
    top_k=st.sampled_from([0, 1500, 10**6]),
    top_p=st.sampled_from([0.0, 0.3, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 1.0]),
    seed=st.integers(0, 99),
)


@given(st.integers(0, 999), st.sampled_from([0.01, 1, 8]), st.booleans(), wide_samplings)
def test_a_wide_top_k_draws_what_a_full_sort_would(seed, spread, has_ties, sampling):
    logits = np.random.default_rng(seed).normal(0, spread, 4000).astype(np.float32)
    logits, sampler = logits.round(1) if has_ties else logits, Sampler(sampling)
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    for position in range(5):
        expected = sampler.draw(order, logits[order].astype(float), position)
        assert sampler.sample(logits, [0] * position) == expected


@pytest.mark.parametrize("top_p", [0.95, 1.0])
def test_no_top_k_sorts_no_more_than_a_sliver_of_the_vocabulary(monkeypatch, top_p):
    logits, sizes = np.random.default_rng(0).normal(size=150_000).astype(np.float32), [0]
    argsort = np.argsort
    monkeypatch.setattr(np, "argsort", lambda a, **k: sizes.append(len(a)) or argsort(a, **k))
    Sampler(Sampling(top_k=0, top_p=top_p, min_p=0)).sample(logits, [])
    assert max(sizes) < 1500


@given(st.integers(0, 999), st.sampled_from([1, 5, 64]), st.sampled_from([0, 0.8]))
def test_a_rows_likeliest_tokens_in_any_order_give_what_the_whole_row_gives(
    seed, top_k, temperature
):
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 2, 3000).round(1).astype(np.float32)
    logits[generator.integers(3000)] = logits.max()
    tokens = generator.permutation(np.argsort(-logits)[:100]).astype(np.int32)
    top, whole = TopRow(tokens, logits[tokens]), LogitRow(logits)
    sampler = Sampler(Sampling(temperature, top_k, seed=seed))
    assert top.sample(sampler, [1]) == whole.sample(sampler, [1])
    assert top.proposal("model", sampler, 1) == whole.proposal("model", sampler, 1)


@given(st.integers(0, 999), st.sampled_from([1, 5, 60]), st.sampled_from([0, 0.8]))
def test_a_few_bans_need_only_the_likeliest_tokens(seed, top_k, temperature):
    logits = np.random.default_rng(seed).normal(0, 2, 3000).astype(np.float32)
    tokens = np.argsort(-logits)[:80].astype(np.int32)
    bans = dict.fromkeys(tokens[[0, 2, 3]].tolist(), BANNED)
    sampler = Sampler(Sampling(temperature, top_k, logit_bias=bans, seed=seed))
    drawn = TopRow(tokens, logits[tokens]).sample(sampler, [1])
    assert (sampler.needs_whole_rows, drawn) == (False, LogitRow(logits).sample(sampler, [1]))
    assert drawn not in bans
