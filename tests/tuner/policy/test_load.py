"""The tuner with several requests at once, and under an operator's hand. Costs are modelled."""

from collections import Counter

import pytest

from spectune.bandit.bandit import OFF
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.drafting import adaptive
from spectune.tuner.tools.replay import FixedSearch, Replay
from spectune.tuner.tools.traces import CostTable
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, JAGGED, edits, prose, recorded

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arms", ["all", "fixed"])
@pytest.mark.parametrize("clients", [4, 16])
@pytest.mark.parametrize(
    "costs", [CHEAP_WIDTH, JAGGED, COSTLY_WIDTH], ids=["cheap", "jagged", "costly"]
)
def test_total_speed_is_not_below_target_only_at_the_same_load(costs, clients, arms):
    replay = Replay(costs, TunerConfig(arms=arms), clients=clients)
    floor = 0.98 - 0.01 * (arms == "fixed")  # Without the adaptive arm, probes may take 2%.
    assert replay.run(prose(32, answer=100, acceptance=0.65)).speedups()["all"] > floor


def test_under_load_it_beats_the_best_fixed_setting():
    traces = recorded()
    tuned = Replay(JAGGED, TunerConfig(), clients=4).run(traces).speedups()["all"]
    assert tuned > FixedSearch(traces, JAGGED, clients=4).without_lookup().score.speedups()["all"]


def test_drafting_that_pays_for_one_client_stops_when_the_batch_is_full():
    def drafted_a_round(clients):
        steps = Replay(JAGGED, TunerConfig(), clients=clients).steps(prose(16, acceptance=0.7))
        rounds = [each for step in steps if len(step.rounds) == clients for each in step.rounds]
        return sum(len(each.draft.nodes) for each in rounds) / len(rounds)

    assert drafted_a_round(16) < 0.1 < 1 < drafted_a_round(1)


def test_an_edit_gets_the_width_and_does_not_upset_the_prose_beside_it():
    replay = Replay(JAGGED.model_copy(update={"draft_ms": None}), TunerConfig(), clients=4)
    drafted = Counter()
    for step in replay.steps(prose(3, answer=600) + edits(6)):
        for each in step.rounds:
            drafted[len(each.request.prompt) > 100] += len(each.draft.nodes)
    assert drafted[True] > 5 * drafted[False]
    assert replay.tuner.regimes["greedy"].bandit.resets == 0


@pytest.mark.parametrize("arms", ["all", "fixed"])
def test_under_load_the_bandit_explores_probes_quarantines_and_resets(arms):
    replay, motives = Replay(CHEAP_WIDTH, TunerConfig(arms=arms), clients=4), Counter()
    for traces in prose(8, answer=400), edits(16):
        for step in replay.steps(traces):
            if len(step.rounds) == 4 and not step.is_prefill and not step.plan.retry:
                motives[step.plan.motive] += 1
    bandit = replay.tuner.regimes["greedy"].loads[4].bandit
    assert motives["explore"] == pytest.approx(0.15 * motives.total(), rel=0.4)
    assert motives["probe"] > 1
    assert bandit.quarantine.quarantines > 10
    assert bandit.resets >= 1


def test_each_load_has_a_leader_of_its_own():
    replay = Replay(JAGGED, TunerConfig(arms="fixed"), clients=16)
    for trace in prose(3, acceptance=0.75):
        replay.run([trace])
    steps = replay.steps(prose(32, seed=1, acceptance=0.75))
    played = Counter(step.arm for step in steps if len(step.rounds) == 16 and not step.is_prefill)
    assert played["off"] > 0.8 * played.total()
    assert replay.tuner.regimes["greedy"].loads[1].bandit.leader != OFF


def test_freezing_holds_at_a_load_that_has_not_been_seen():
    replay = Replay(CHEAP_WIDTH, TunerConfig(arms="fixed"), clients=4)
    replay.run(prose(1, acceptance=0.75))
    replay.tuner.freeze()
    leader = replay.tuner.arms.names[replay.tuner.regimes["greedy"].bandit.leader]
    assert {step.arm for step in replay.steps(edits(4)) if not step.is_prefill} == {leader}


def test_a_frozen_tuner_plays_its_leader_alone_until_it_is_unfrozen():
    replay = Replay(JAGGED, TunerConfig(arms="fixed"))
    replay.run(prose(3, acceptance=0.75))
    replay.tuner.freeze()
    leader = replay.tuner.arms.names[replay.tuner.regimes["greedy"].bandit.leader]
    assert {step.arm for step in replay.steps(edits(4)) if not step.is_prefill} == {leader}
    replay.tuner.unfreeze()
    assert len({step.arm for step in replay.steps(edits(4, seed=1))}) > 2


def test_a_reset_in_mid_answer_forgets_everything_and_the_answer_goes_on():
    replay, tokens = Replay(JAGGED, TunerConfig()), 0
    replay.run(prose(3))
    for number, step in enumerate(replay.steps(prose(1, seed=1))):
        tokens += step.tokens
        if number == 30:
            replay.tuner.reset()
            before = tokens
            assert not replay.tuner.costs.model.verify.is_timed
    regime = replay.tuner.regimes["greedy"]
    assert (tokens, regime.served.tokens, regime.bandit.resets) == (160, 160 - before, 1)


def test_a_short_request_is_not_slowed_to_a_crawl_by_long_drafts(monkeypatch):
    costs = CostTable(verify_ms={1: 60, 4: 70, 8: 105, 16: 205, 32: 400})
    long = edits(6)
    short = prose(1, answer=24)
    traces = long[:3] + short + long[3:]

    def speedups():
        return Replay(costs, TunerConfig(), clients=4, noise=0.03).run(traces).speedups()

    fair = speedups()
    monkeypatch.setattr(adaptive, "fair_weights", lambda requests: [1.0] * len(requests))
    greedy = speedups()
    assert fair["prose"] > 1.08 * greedy["prose"]
    assert fair["all"] > 0.85 * greedy["all"]
