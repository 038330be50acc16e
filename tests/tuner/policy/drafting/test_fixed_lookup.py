"""`--no-tune` with llama-server's `ngram-simple`, alone and beside a draft model."""

from collections import Counter

import pytest
from pydantic import ValidationError

from spectune.tuner.config import Config
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.tools.replay import FixedSearch, Replay
from support.traces import JAGGED, edits, prose

SIZES = {"spec_ngram_simple_size_n": 3, "spec_ngram_simple_size_m": 7}


def held(**settings):
    return Config(tune=False, spec_type="ngram-simple,draft-simple", **SIZES, **settings)


def drafts(replay, traces):
    rounds = [step.rounds[0] for step in replay.steps(traces) if not step.is_prefill]
    return [[node.drafter for node in round_.draft.nodes] for round_ in rounds]


def test_a_match_is_copied_and_the_draft_model_does_the_rest():
    replay = Replay(JAGGED, held(spec_draft_n_max=2))
    kinds = Counter(map(tuple, drafts(replay, edits(2))))
    assert kinds["model", "model"] > 2
    assert kinds[("suffix",) * 7] > 20
    assert all(len(set(kind)) <= 1 and len(kind) <= 7 for kind in kinds)
    assert replay.tuner.arms.names[replay.tuner.regimes["greedy"].bandit.leader] == "n2-p0+ngram3x7"


@pytest.mark.parametrize("costs", [JAGGED, JAGGED.model_copy(update={"draft_ms": None})])
def test_with_no_length_or_no_model_it_only_copies_and_only_from_this_request(costs):
    replay = Replay(costs, held(spec_draft_n_max=0 if costs.draft_ms else 3))
    assert not any(drafts(replay, prose(1) * 2))
    assert {name for draft in drafts(replay, edits(1)) for name in draft} == {"suffix"}


@pytest.mark.parametrize("clients", [1, 3])
def test_replay_plays_the_same_setting_as_the_flags(clients):
    traces = edits(2) + prose(2)
    setting = Setting(2, 0.5, ngram_n=3, ngram_m=7)
    by_flags = Replay(JAGGED, held(spec_draft_n_max=2, spec_draft_p_min=0.5), clients=clients)
    by_setting = Replay(JAGGED, Config(), fixed=setting, clients=clients)
    assert by_flags.run(traces).speedups() == pytest.approx(by_setting.run(traces).speedups())


@pytest.mark.slow
def test_the_search_finds_that_lookup_helps_edits():
    search = FixedSearch(edits(2), JAGGED)
    plain, combined = search.without_lookup(), search.with_lookup()
    assert combined.setting.ngram_n
    assert combined.score.speedups()["all"] > 1.1 * plain.score.speedups()["all"]


@pytest.mark.parametrize(
    "settings",
    [{"tune": False, "spec_type": "ngram-mod"}, {"arms": "fixed", "spec_type": "ngram-simple"}],
)
def test_other_ways_to_hold_a_lookup_are_refused(settings):
    with pytest.raises(ValidationError, match="Only ngram-simple can be held with --no-tune"):
        Config(**settings)
