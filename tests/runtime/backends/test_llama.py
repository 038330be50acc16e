"""The engine on real llama.cpp and real models."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.errors import DecodeError, RequestError
from spectune.runtime.model import Feed, path_to
from spectune.runtime.request import Request
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.tuner import Tuner
from support import tiny
from support.engines import BUSHY, fixed, one_step, run, run_together, run_tuned, tokens_of
from support.exact import ROUNDING_LOGITS, is_near_tie

pytestmark = pytest.mark.device

NEAR_TIE_LOGITS = 0.5
"""Stock kernels' logits move by up to about this much with the width of the batch."""
LIST_PROMPT = "List the twelve months of the year, with one short sentence about each."
TINY_ENDLESS = replace(GREEDY, logit_bias={2: -100})


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    return lambda **settings: models.load(Config(state_dir=state_dir, ctx_size=1024, **settings))


@pytest.fixture(scope="module")
def pair(load, medium_model, small_model):
    return load(model=medium_model, model_draft=small_model)


@pytest.fixture(scope="module")
def tiny_target(load, tiny_model):
    return load(model=tiny_model, threads=1, backend_sampling=False).target


def ask(loaded, prompt, max_tokens, sampling):
    tokens = Composer(Config(), loaded.target.weights).prompt([{"role": "user", "content": prompt}])
    ends = dict.fromkeys(loaded.target.weights.vocabulary.end_tokens, -100)
    return Request(tuple(tokens), max_tokens, replace(sampling, logit_bias=ends))


def assert_is_the_targets_own(target, request, output, constraint=None):
    """Each token is what target-only draws after the same text, or on stock a near-tie of it."""
    sampler, history, differences = Sampler(request.sampling, constraint), list(request.prompt), 0
    target.keep(0, 0)
    target.want_whole_rows(0, True)
    for token in output:
        ((row,),) = target.decode([Feed(0, history[len(target.cached[0]) :], 1)])
        if row.sample(sampler, history) != token:
            assert is_near_tie(sampler, row.logits, token, history, NEAR_TIE_LOGITS), len(history)
            differences += 1
        history.append(token)
        if constraint:
            constraint.accept(token)
    assert differences <= (0 if target.weights.instructions else len(output) // 10)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=11)], ids=["greedy", "seeded"])
@pytest.mark.heavy
def test_every_fixed_arm_gives_the_targets_own_text(pair, sampling):
    engine, request = pair.engine(Config()), ask(pair, LIST_PROMPT, 1000, sampling)
    engine.add(request)
    rounds = list(one_step(engine, fixed()).rounds)
    for setting in Tuner(Config(), engine.traits).arms.fixed:
        rounds += one_step(engine, fixed(setting.n_max, setting.p_min)).rounds
    engine.remove(request)
    assert 10 < sum(each.accepted for each in rounds) < sum(len(r.draft.nodes) for r in rounds)
    assert_is_the_targets_own(pair.target, request, tokens_of(rounds))


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=12)], ids=["greedy", "seeded"])
@pytest.mark.heavy
def test_the_adaptive_arm_gives_the_targets_own_text(pair, sampling):
    prompt = "Repeat this three times: The quick brown fox jumps over the lazy dog by the river."
    engine, request = pair.engine(Config()), ask(pair, prompt, 64, sampling)
    rounds = run_tuned(engine, request, Tuner(Config(tuner_seed=0), engine.traits))
    assert sum(each.accepted for each in rounds) > 0
    assert_is_the_targets_own(pair.target, request, tokens_of(rounds))


@pytest.mark.heavy
def test_trees_give_the_targets_own_text_under_a_grammar_and_beside_other_requests(pair):
    compiler = Compiler(pair.target.weights)
    fields = {"city": {"type": "string"}, "population": {"type": "integer"}}
    schema = Schema({"type": "object", "properties": fields, "required": list(fields)})
    structured = ask(pair, "Describe a large city in JSON.", 30, GREEDY)
    batch = [
        ask(pair, LIST_PROMPT, 30, GREEDY),
        replace(structured, constraint=compiler.compile(schema)),
        ask(pair, "Invent a proverb.", 30, Sampling(seed=13)),
    ]
    rounds = run_together(pair.engine(Config()), batch, lambda _: BUSHY)
    for request, own in rounds.items():
        assert any(each.path and not each.draft.is_chain for each in own)
        constraint = compiler.compile(schema) if request.constraint else None
        assert_is_the_targets_own(pair.target, request, tokens_of(own), constraint)
    assert any(each.path[:1] > (0,) for own in rounds.values() for each in own)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=20), st.integers(0, 99))
def test_each_row_of_a_tree_is_its_own_paths_and_only_the_path_that_is_followed_stays(
    tiny_target, choices, followed
):
    def logits_after(tokens):
        tiny_target.keep(1, 0)
        return tiny_target.decode([Feed(1, tokens, 1)])[0][0].logits

    parents = (-1, *(choice % (node + 1) for node, choice in enumerate(choices)))
    prompt, tokens = [1, 270, 271], list(range(280, 280 + len(parents)))
    texts = [
        prompt + [tokens[each] for each in path_to(node, parents)] for node in range(len(tokens))
    ]
    tiny_target.keep(0, 0)
    tiny_target.decode([Feed(0, prompt, 0)])
    (rows,) = tiny_target.decode([Feed(0, tokens, len(tokens), parents)])
    found, node = [row.logits.copy() for row in rows], followed % len(tokens)
    tiny_target.follow(0, node)
    assert tiny_target.cached[0] == texts[node]
    found.append(tiny_target.decode([Feed(0, [300], 1)])[0][0].logits.copy())
    for logits, text in zip(found, [*texts, [*texts[node], 300]], strict=True):
        np.testing.assert_allclose(logits, logits_after(text), atol=ROUNDING_LOGITS / 2)


def test_a_model_that_drafts_for_itself_has_its_confident_drafts_accepted(load, small_model):
    loaded = load(model=small_model, model_draft=small_model)
    rounds = run(loaded.engine(Config()), ask(loaded, LIST_PROMPT, 48, GREEDY), fixed(5, 0.6))
    assert sum(each.accepted for each in rounds) == sum(len(r.draft.nodes) for r in rounds) > 15


def test_a_padded_draft_vocabulary_works_and_its_padding_is_never_proposed(
    load, tiny_model, tmp_path
):
    padded = tiny.write_llama(tmp_path / "padded.gguf", padding=64)
    request = Request((1, 270), 40, TINY_ENDLESS)
    assert (
        max(tokens_of(run(load(model=padded).engine(Config()), request, fixed())))
        >= tiny.VOCABULARY
    )

    engine = load(model=tiny_model, model_draft=padded).engine(Config())
    rounds = run(engine, request, fixed(4))
    assert max(node.token for each in rounds for node in each.draft.nodes) < tiny.VOCABULARY
    assert tokens_of(rounds) == tokens_of(run(engine, request, fixed()))


def test_a_padded_target_may_write_tokens_that_its_draft_lacks(load, tiny_model, tmp_path):
    padded = tiny.write_llama(tmp_path / "padded.gguf", padding=64)
    engine = load(model=padded, model_draft=tiny_model).engine(Config())
    request = Request((1, 270), 40, TINY_ENDLESS)
    tokens = tokens_of(run(engine, request, fixed(4)))
    assert max(tokens) >= tiny.VOCABULARY
    assert tokens == tokens_of(run(engine, request, fixed()))


def test_what_would_abort_llama_cpp_is_refused_first(load, tiny_model):
    target = load(model=tiny_model).target
    with pytest.raises(DecodeError, match="over the limit"):
        target.decode([Feed(0, [1] * 513, 1)])
    with pytest.raises(RequestError, match="outside the vocabulary"):
        target.weights.vocabulary.piece(tiny.VOCABULARY)


@pytest.mark.heavy
def test_the_chat_template_comes_from_the_gguf(pair):
    tokens = Composer(Config(), pair.target.weights).prompt([{"role": "user", "content": "Hi"}])
    spelled = "".join(map(pair.target.weights.vocabulary.token_text, tokens))
    assert spelled.endswith("<|im_start|>userĊHi<|im_end|>Ċ<|im_start|>assistantĊ")


@pytest.mark.parametrize("token", [-1, 10**6])
def test_an_id_outside_the_vocabulary_is_an_error_and_is_not_cached(tiny_target, token):
    tiny_target.keep(0, 0)
    with pytest.raises(DecodeError, match=f"Token {token} is outside the vocabulary"):
        tiny_target.decode([Feed(0, [1, token], rows=1)])
    assert tiny_target.cached[0] == []
