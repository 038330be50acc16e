"""Heads of every kind. A wrong one still gives the right text, so these check its proposals too."""

import itertools
import json
import re
import shlex
from dataclasses import replace
from functools import partial

import pytest

from spectune.runtime.drafters.block import BlockDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import shared_prefix
from spectune.runtime.plan import Decision, Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import Config
from spectune.tuner.loading import fit, models
from spectune.tuner.policy.drafting.rules import FixedRule, NoDraft
from spectune.tuner.policy.tuner import Tuner
from support import families, heads, peer
from support.daemon import spectune
from support.engines import one_step, run, run_together, run_tuned, tokens_of
from support.exact import HAS_GPU, assert_is_drawn_from
from support.tiny import WORDS

pytestmark = pytest.mark.device

ENDLESS = replace(GREEDY, logit_bias={2: -100})
OFF = Plan("off", NoDraft())


class Pair:
    def __init__(self, folder, name):
        target, head = heads.PAIRS[name]
        self.kind, self.folder = name.partition("-")[0], folder
        self.target, self.head = target(folder / "target.gguf"), head and head(folder / "head.gguf")
        self.flags = ["-m", self.target, *(["-md", self.head] if head else [])]

    def config(self, **changes):
        settings = {"model": self.target, "model_draft": self.head, "ctx_size": 512, "threads": 1}
        return Config(state_dir=self.folder, ubatch_size=64, **settings | changes)

    def engine(self, **changes):
        return models.load(self.config(**changes)).engine(Config())

    def plain(self, request):
        return tokens_of(run(self.engine(model_draft=None, mtp=False), request, OFF))

    def assert_is_plain(self, request, rounds):
        """On a GPU, the width of a batch can tip a near-tie."""
        if HAS_GPU:
            target = self.engine(model_draft=None, mtp=False).target
            assert_is_drawn_from(target, request, tokens_of(rounds))
        else:
            assert tokens_of(rounds) == self.plain(request)


@pytest.fixture(scope="module", params=heads.PAIRS)
def pair(request, tmp_path_factory):
    return Pair(tmp_path_factory.mktemp(request.param), request.param)


def fixed(engine, n_max):
    return Plan("fixed", FixedRule(next(iter(engine.drafters)), n_max, 0.0))


def request(length=90, max_tokens=50, step=7):
    return Request((1, *(3 + step * at % 311 for at in range(length))), max_tokens, ENDLESS)


def drafts_of(rounds):
    """By the position in the answer at which each was made."""
    return {each.index: [e.token for e in each.draft.nodes] for each in rounds if each.draft.nodes}


def test_its_drafts_are_llama_servers(pair, llama_server, tmp_path):
    """Our second request reuses a prefix. Theirs does not, as it would then keep a stale state."""
    log, engine = tmp_path / "log", pair.engine(kernels="stock", flash_attn="off")
    flags = f"-c 512 -t 1 -fa off -np 1 -v --spec-type draft-{pair.kind} --spec-draft-n-max 3"
    for asked in request(), replace(request(), prompt=(*request().prompt[:70], 9, 8, 7)):
        with peer.running(llama_server, log, *pair.flags, *flags.split()) as http:
            body = {"prompt": asked.prompt, "n_predict": asked.max_tokens, "temperature": 0}
            http.post("/completion", json=body | {"ignore_eos": True, "stream": True})
        rounds, text = run(engine, asked, fixed(engine, 3)), log.read_text(errors="replace")
        drafts = [each for each in rounds if each.draft.nodes and each.index < 44]
        accepted = [int(each) for each in re.findall(r"accepted +(\d)/ *3 draft tokens", text)]
        assert [each.accepted for each in drafts] == accepted[: len(drafts)]
        assert len(drafts) > 8
        if pair.kind not in ("dflash2", "lilicorr"):  # It logs no token from a lattice.
            theirs = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", text)
            tokens = [node.token for each in drafts for node in each.draft.nodes]
            assert tokens == list(map(int, theirs[: len(tokens)]))


def test_several_requests_get_their_own_text_and_the_drafts_that_they_would_alone(pair):
    engine, requests = pair.engine(), [request(10 + 9 * n, step=n) for n in (3, 5, 11)]
    together = run_together(engine, requests, lambda _: fixed(engine, 3))
    agreements = []
    for each, rounds in together.items():
        pair.assert_is_plain(each, rounds)
        rounds_alone = run(pair.engine(), each, fixed(engine, 3))
        same_tokens = min(45, shared_prefix(tokens_of(rounds), tokens_of(rounds_alone)))
        alone, ours = drafts_of(rounds_alone), drafts_of(rounds)
        agreements += [ours[at] == alone[at] for at in alone if at in ours and at < same_tokens]
    assert len(agreements) > 24
    assert sum(agreements) / len(agreements) >= (0.8 if HAS_GPU else 1)
    rounds = [each for own in together.values() for each in own]
    assert 0 < sum(each.accepted for each in rounds) < sum(len(e.draft.nodes) for e in rounds)


def test_after_idling_and_on_a_reused_prefix_it_drafts_as_a_fresh_head_would(pair):
    engine, asked = pair.engine(), request(max_tokens=70)
    run(engine, replace(asked, prompt=asked.prompt[:-20]), fixed(engine, 3))
    rounds = run(engine, asked, *[OFF] * 10, fixed(engine, 3))
    answer, drafts = tokens_of(rounds), list(drafts_of(rounds).items())[:4]
    pair.assert_is_plain(asked, rounds)
    assert len(drafts) == 4
    for index, draft in drafts:
        so_far = Request((*asked.prompt, *answer[: index - 1]), 5, ENDLESS)
        assert drafts_of(run(pair.engine(), so_far, fixed(engine, 3)))[1] == draft


@pytest.mark.parametrize("on_device", [False, True])
def test_the_tuner_prices_it_and_mixes_it_with_the_free_drafters(pair, on_device):
    engine = pair.engine(ctx_size=256, backend_sampling=on_device)
    tuner, name = Tuner(Config(tuner_seed=0), engine.traits), next(iter(engine.drafters))
    sampled = replace(request(150, 90, 5), sampling=Sampling(seed=1))
    for each in request(150, 90), sampled, request(150, 90, 3), request(150, 100):
        pair.assert_is_plain(each, run_tuned(engine, each, tuner))
    assert tuner.costs.model.draft[name].is_timed
    assert max(each.n_max for each in tuner.arms.fixed) <= engine.traits[name].max_depth


def test_it_goes_on_for_requests_that_outgrow_the_context(pair):
    engine, requests = pair.engine(ctx_size=256), [request(30, 150, step) for step in (3, 5, 7)]
    for each, rounds in run_together(engine, requests, lambda _: fixed(engine, 4)).items():
        assert any(one.draft.nodes for one in rounds[-8:])
        pair.assert_is_plain(each, rounds)


def test_a_dry_run_counts_its_memory(pair):
    with_head, alone = pair.config(), pair.config(model_draft=None, mtp=False)
    needs = [fit.needs(each, models.settle(each)).total() for each in (with_head, alone)]
    assert needs[0] > needs[1]


def test_eagle_drafts_on_the_accepted_branch_of_a_tree(tmp_path):
    pair = Pair(tmp_path, "eagle3")
    engine, asked = pair.engine(), request(max_tokens=60)

    class Forked:
        def decide(self, views, drafters, width):
            (chain,) = fixed(engine, 1).rule.decide(views, drafters, width).drafts
            nodes = [chain.nodes[0]._replace(token=each) for each in heads.LIKELY if chain.nodes]
            return Decision([chain._replace(nodes=tuple(nodes), parents=(-1,) * len(nodes))])

    rounds = run(engine, asked, Plan("tree", Forked()), fixed(engine, 3))
    answer = tokens_of(rounds)
    pair.assert_is_plain(asked, rounds)
    assert sum(each.path > (0,) and not each.draft.is_chain for each in rounds) > 5
    for each in [e for e in rounds if e.draft.is_chain and len(e.draft.nodes) == 3][:5]:
        so_far = Request((*asked.prompt, *answer[: each.index - 1]), 5, ENDLESS)
        assert (
            drafts_of(run(pair.engine(), so_far, fixed(engine, 3)))[1]
            == drafts_of([each])[each.index]
        )


def test_a_block_is_paid_for_once_and_a_useless_one_is_quarantined(tmp_path):
    target, head = (
        families.write_deep(tmp_path / "deep.gguf"),
        heads.write_dflash(tmp_path / "h.gguf"),
    )
    loaded = models.load(Config(model=target, model_draft=head, threads=1, state_dir=tmp_path))
    clock = partial(next, itertools.count(0, 0.001))  # So that both models' passes take as long.
    engine = Engine(
        loaded.target, loaded.target.weights.vocabulary, [BlockDrafter(loaded.head, clock)], clock
    )
    engine.add(request(10))
    steps = [one_step(engine, fixed(engine, 5)) for _ in range(4)]
    assert [(e.width, len(e.draft_passes)) for e in steps[1:]] == [(6, 1)] * 3
    engine.remove(*engine.sequences)
    tuner = Tuner(Config(tuner_seed=0, arms="fixed"), engine.traits)
    run_tuned(engine, request(max_tokens=400), tuner)
    bandit = tuner.regimes["greedy"].bandit
    assert tuner.arms.names[bandit.leader] == "off"
    assert bandit.quarantine.held[tuner.arms.numbers["n5-p0"]]


@pytest.mark.parametrize(
    ("target", "head", "reason"),
    [
        (
            families.write_sliding,
            lambda p: heads.write_dflash(p, layers=(0, 1)),
            "cannot expose the hidden states of a gemma3",
        ),
        (
            heads.write_target,
            lambda p: heads.write_dflash(p, layers=(1, 4)),
            "reads layer 4, and the target has 4",
        ),
        (heads.write_target, lambda p: heads.write_dflash(p, layers=(-1, 2)), "names no layers"),
        (heads.write_target, lambda p: heads.write_dflash(p, block_size=99), "block of 99"),
        (
            heads.write_target,
            lambda p: heads.write_dflash(p, "dspark", block_size=None),
            "size of its block",
        ),
        (
            heads.write_target,
            lambda p: heads.write_dflash(p, **{"/tokenizer.ggml.mask_token_id": None}),
            "no mask token",
        ),
        (heads.write_target, lambda p: heads.write_eagle(p, layers=(0, 1, 4)), "cannot expose"),
        (
            heads.write_target,
            lambda p: heads.write_eagle(p, target_width=64),
            "width of 64, and the target's is 32",
        ),
        (heads.write_target, lambda p: heads.write_eagle(p, words=WORDS[:-1]), "vocabulary of 319"),
        (heads.write_target, lambda p: heads.write_eagle(p, words=WORDS[::-1]), "token 259 is"),
        (heads.write_target, heads.write_assistant, "for a gemma4 model, and this one is llama"),
        (heads.write_target, heads.PAIRS["mtp"][1], "cannot expose the hidden states of a llama"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, target, head, reason):
    config = Config(
        model=target(tmp_path / "t.gguf"), model_draft=head(tmp_path / "h.gguf"), state_dir=tmp_path
    )
    with pytest.raises(ConfigError, match=rf"h\.gguf cannot draft for .*t\.gguf: .*{reason}"):
        models.load(config)


def test_a_damaged_misplaced_or_misnamed_head_gets_a_clear_error(tmp_path):
    pair = Pair(tmp_path, "eagle3")
    for changes, message in [
        (
            {"model": pair.head, "model_draft": None},
            r"head\.gguf is a head \(eagle3\). Name it with -md",
        ),
        ({"spec_type": "draft-dflash"}, r"head\.gguf has no DFLASH head"),
        ({"spec_type": "draft-simple"}, r"head\.gguf is a head. Leave out"),
    ]:
        with pytest.raises(ConfigError, match=message):
            pair.engine(**changes)
    pair.head.write_bytes(pair.head.read_bytes()[:-4000])
    with pytest.raises(ConfigError, match=r"Could not load .*head\.gguf.*damaged"):
        pair.engine()


def test_a_whole_model_lends_its_head_only_if_asked(tmp_path):
    pair, whole = Pair(tmp_path, "mtp"), families.write_qwen(tmp_path / "whole.gguf", head=True)
    assert next(iter(pair.engine(model_draft=whole).drafters)) == "model"
    assert next(iter(pair.engine(model_draft=whole, spec_type="draft-mtp").drafters)) == "mtp"


@pytest.mark.parametrize(
    ("name", "kind"), [("mtp-gemma", "mtp"), ("eagle3", "eagle3"), ("dspark", "dflash")]
)
def test_the_daemon_drafts_with_it_and_best_exports_it(serve, tmp_path, name, kind):
    pair = Pair(tmp_path, name)
    daemon = serve(*pair.flags, "-t", 1, "--no-tune")
    assert daemon.complete("w1 w2 w3", max_tokens=300, ignore_eos=True)["timings"][
        "draft_n_accepted"
    ]
    assert daemon.metric("drafter_accepted_tokens_total", drafter=kind)
    daemon.stop()
    (path,) = daemon.state_dir.glob("tuner-*.json")
    state = json.loads(path.read_text())
    report = state["report"]  # A head is far too slow for so tiny a target, so it is made to win.
    entries = [report["winner"], *report["others"]]
    report["winner"], report["others"] = next(e for e in entries if e["name"] == "n3-p0"), entries
    path.write_text(json.dumps(state))
    flags, ik = (
        spectune("best", "--state-dir", daemon.state_dir, "--format", e).stdout
        for e in ("flags", "ik")
    )
    assert shlex.split(flags)[:4] == ["--spec-type", f"draft-{kind}", "-md", str(pair.head)]
    assert "--spec-type" in ik
    assert "-md" not in ik
