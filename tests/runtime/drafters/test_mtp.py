"""The head inside a model. A wrong one still gives the right text, so these check its proposals."""

import json
import re
from dataclasses import replace

import pytest

from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import FixedRule
from spectune.tuner.policy.tuner import Tuner
from support import families, peer
from support.daemon import spectune
from support.engines import fixed, one_step, run, run_tuned, tokens_of

pytestmark = pytest.mark.device

ENDLESS = replace(GREEDY, logit_bias={2: -100})
ROUNDING = 0.03 if local_gpus() else 0.002
"""In a confidence. A GPU multiplies in half precision."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_qwen(tmp_path_factory.mktemp("mtp") / "mtp.gguf", head=True)


@pytest.fixture
def load(tmp_path, model):
    defaults = {"model": model, "ctx_size": 512, "ubatch_size": 64, "threads": 1}
    return lambda **settings: models.load(Config(state_dir=tmp_path, **defaults | settings))


def request(length=90, max_tokens=60, step=7):
    return Request((1, *(3 + step * at % 311 for at in range(length))), max_tokens, ENDLESS)


def drafts_of(rounds):
    """By the position in the answer at which each was made."""
    return {each.index: each.draft.nodes for each in rounds if each.draft.nodes}


def assert_propose_alike(ours, theirs):
    both = ours.keys() & theirs.keys()
    assert len(both) >= 5
    for index in both:
        for mine, yours in zip(ours[index], theirs[index], strict=False):
            assert mine.confidence == pytest.approx(yours.confidence, abs=ROUNDING)
            assert mine.token == yours.token


def test_it_is_on_when_the_file_has_a_head_and_no_draft_model_is_named(load, tmp_path, tiny_model):
    listed = families.write_qwen(tmp_path / "listed.gguf", lists_head=True)
    assert load().head
    assert not any(
        each.head for each in (load(model_draft=tiny_model), load(mtp=False), load(model=listed))
    )
    assert load().setup.key() != load(mtp=False).setup.key()


@pytest.mark.parametrize("n_max", [1, 3, 8])
def test_its_proposals_are_accepted_and_the_text_is_the_targets_own(load, n_max):
    rounds = run(load().engine(Config()), request(), fixed(n_max))
    assert 10 < sum(each.accepted for each in rounds) < sum(len(r.draft.nodes) for r in rounds)
    assert tokens_of(rounds) == tokens_of(run(load(mtp=False).engine(Config()), request(), fixed()))


def test_it_drafts_beside_a_draft_model_when_both_types_are_named(load, tiny_model):
    engine = load(model_draft=tiny_model, spec_type="draft-simple,draft-mtp").engine(Config())
    plans = [Plan(name, FixedRule(name, 3, 0.0)) for name in ("model", "mtp")]
    rounds = run(engine, request(), *plans)
    assert {node.drafter for each in rounds for node in each.draft.nodes} == {"model", "mtp"}
    plain = tokens_of(run(load(mtp=False).engine(Config()), request(), fixed()))
    assert tokens_of(rounds) == plain
    tuner = Tuner(Config(tuner_seed=0), engine.traits)
    assert tokens_of(run_tuned(engine, request(), tuner)) == plain
    assert all(curve.is_timed for curve in tuner.costs.model.draft.values())


def test_the_tuner_uses_it_as_it_would_a_draft_model(load):
    engine = load().engine(Config())
    tuner = Tuner(Config(tuner_seed=0, arms="fixed"), engine.traits)
    rounds = run_tuned(engine, request(), tuner)
    assert any(
        outcomes.proposal.drafter == "model" for each in rounds for outcomes in each.outcomes
    )
    assert tokens_of(rounds) == tokens_of(run(engine, request(), fixed()))


@pytest.mark.parametrize("idle_steps", [0, 2, 10])
def test_it_proposes_as_a_fresh_head_would_after_idling_and_on_a_reused_prefix(load, idle_steps):
    engine, asked = load().engine(Config()), request(max_tokens=90)
    run(engine, replace(asked, prompt=asked.prompt[:-20]), fixed(3))
    rounds = run(engine, asked, *[fixed()] * idle_steps, fixed(3))
    ours, answer, fresh = drafts_of(rounds), tokens_of(rounds), {}
    for index in list(ours)[:6]:
        so_far = Request((*asked.prompt, *answer[: index - 1]), 5, ENDLESS)
        fresh[index] = drafts_of(run(load().engine(Config()), so_far, fixed(3)))[1]
    assert_propose_alike(ours, fresh)


def test_it_proposes_the_same_for_each_of_several_requests(load):
    engine, requests = load().engine(Config()), [request(10 + 9 * n, step=n) for n in (3, 5, 11)]
    for each in requests:
        engine.add(each)
    rounds = []
    while engine.sequences:
        rounds += one_step(engine, fixed(3, 0.5)).rounds
    for each in requests:
        alone = drafts_of(run(load().engine(Config()), each, fixed(3, 0.5)))
        assert_propose_alike(alone, drafts_of(one for one in rounds if one.request is each))


def test_it_goes_on_when_conversations_are_parked_and_fill_the_context(load):
    engine, plain = load(ctx_size=256).engine(Config()), load(mtp=False).engine(Config())
    for asked in [request(150, 90, step) for step in (7, 5, 7, 3, 5)]:
        rounds = run(engine, asked, fixed(4))
        assert sum(each.accepted for each in rounds) > 10
        assert tokens_of(rounds) == tokens_of(run(plain, asked, fixed()))


def test_its_proposals_are_llama_servers(load, model, llama_server, tmp_path):
    asked, log = request(), tmp_path / "server.log"
    flags = "-c 512 -np 1 -t 1 -fa off -v --spec-type draft-mtp --spec-draft-n-max 3"
    with peer.running(llama_server, log, "-m", model, *flags.split()) as http:
        body = {"prompt": asked.prompt, "n_predict": asked.max_tokens, "temperature": 0}
        http.post("/completion", json=body | {"ignore_eos": True, "stream": True})
    pattern = rb"draft candidate +0, pos +\d+: +(\d+) \( *([\d.]+)\)"
    theirs = [(int(token), float(p)) for token, p in re.findall(pattern, log.read_bytes())]
    rounds = run(load().engine(Config()), asked, fixed(3))
    ours = [
        (proposal.token, proposal.confidence) for each in rounds for proposal in each.draft.nodes
    ]
    assert min(len(ours), len(theirs)) > 45
    for mine, yours in zip(ours[:45], theirs, strict=False):
        assert mine == pytest.approx(yours, abs=ROUNDING)


def test_the_daemon_drafts_with_it_and_best_exports_it(serve, model):
    daemon = serve("-m", model, "-t", 1, "--no-tune")
    answer = daemon.complete("w1 w2 w3", max_tokens=300, ignore_eos=True)
    assert answer["timings"]["draft_n_accepted"] > 30
    daemon.stop()
    exported = spectune("best", "--state-dir", daemon.state_dir, "--format", "json")
    assert json.loads(exported.stdout)["draft_kind"] == "mtp"


def test_it_goes_on_for_a_request_that_had_to_wait_for_room(load):
    engine, plain = load(ctx_size=256).engine(Config()), load(mtp=False).engine(Config())
    requests, rounds = [request(30, 150, step) for step in (3, 5, 7)], []
    for each in requests:
        engine.add(each)
    while engine.sequences:
        rounds += one_step(engine, fixed(20)).rounds
    for each in requests:
        own = [one for one in rounds if one.request is each]
        assert any(one.draft.nodes for one in own[-5:])
        assert tokens_of(own) == tokens_of(run(plain, each, fixed()))
