import math
from collections import Counter

import numpy as np
import pytest

from spectune.bandit.bandit import OFF, ArmTable, Bandit, Situation
from spectune.bandit.change import ChangeDetector
from spectune.bandit.epsilon import Explorer
from spectune.bandit.estimate import Scoreboard
from spectune.bandit.probe import ProbeSchedule
from spectune.bandit.quarantine import Quarantine


def behind(passes):
    return np.array([0, passes, passes, passes])


CAUGHT_UP = Situation(behind(0), tokens_left=100, can_probe=True)


def make(favourite=None):
    model_of = np.array([0, 1, 1, favourite is None])
    return Bandit(
        ArmTable(model_of, first=favourite or 1, favourite=favourite),
        Scoreboard(4, half_life_samples=8),
        Explorer(epsilon=0.15, seed=0),
        Quarantine(4, below=0.9, min_samples=3, errors=1),
        ProbeSchedule(interval_steps=128, max_share=0.02),
        ChangeDetector(weight=0.05, margin=0.3, patience=30, patience_tokens=0, cooldown=50),
    )


def score(bandit, speedups, samples):
    for _ in range(samples):
        bandit.board.add(bandit.board.open(), np.full(4, 16.0), 16 / np.array(speedups))
        bandit.review()


def play(bandit, situation, steps):
    choices = []
    for _ in range(steps):
        choices.append(choice := bandit.choose(situation))
        if choice.motive == "probe":
            bandit.probes.probed(situation.catch_up_passes[choice.arm])
        else:
            bandit.probes.served(1)
    return choices


def test_speed_is_total_tokens_over_total_cost_and_not_a_mean_of_ratios():
    board = Scoreboard(2, half_life_samples=1e3)
    for tokens, passes in (8, 1), (1, 11):
        board.add(board.open(), np.array([tokens, tokens]), np.array([tokens, passes]))
    assert board.compare(OFF).ratio[1] == pytest.approx(0.75, rel=0.01)


def test_the_texts_luck_cancels_between_arms_scored_on_the_same_samples():
    bandit = make()
    for luck in [0.6, 2.5] * 4:
        score(bandit, [1, 1.5 * luck, 1.2 * luck, 1.45 * luck], 1)
    assert bandit.leader == 1
    assert bandit.quarantine.held[1:].tolist() == [False, True, False]


def test_no_arm_is_judged_on_too_few_samples():
    bandit = make()
    score(bandit, [1, 2, 0.2, 2], 2)
    assert not bandit.quarantine.held.any()


def test_exploration_takes_its_share_and_keeps_out_of_quarantine():
    bandit = make()
    score(bandit, [1, 2, 1.2, 1.99], 10)
    explored = Counter(
        each.arm for each in play(bandit, CAUGHT_UP, 4000) if each.motive == "explore"
    )
    assert set(explored) == {1, 3}
    assert explored.total() == pytest.approx(600, rel=0.1)


def test_quarantined_arm_recovers_after_a_probe():
    bandit = make()
    score(bandit, [1, 0.6, 0.7, 0.5], 5)
    assert bandit.quarantine.held[1:].all()
    assert [each for each in play(bandit, CAUGHT_UP, 129) if each.motive == "probe"] == [
        (2, "probe")
    ]
    score(bandit, [1, 1.8, 2.5, 1.7], 8)
    assert bandit.leader == 2
    assert bandit.quarantine.recoveries >= 1


@pytest.mark.parametrize("passes", [5, 40])
def test_probes_keep_within_their_share_of_the_time(passes):
    bandit = make()
    score(bandit, [1, 0.6, 0.7, 0.5], 5)
    choices = play(bandit, CAUGHT_UP._replace(catch_up_passes=behind(passes)), 20_000)
    assert 0.01 < passes * sum(each.motive == "probe" for each in choices) / 20_000 <= 0.02


@pytest.mark.parametrize(("passes", "tokens_left", "arm"), [(20, 10, OFF), (20, 100, 1)])
def test_the_draft_model_is_caught_up_only_if_the_rest_of_the_answer_pays(passes, tokens_left, arm):
    bandit = make()
    score(bandit, [1, 2, 1, 1], 5)
    choices = play(bandit, Situation(behind(passes), tokens_left, False), 50)
    assert {each.arm for each in choices if each.motive == "exploit"} == {arm}


def test_no_arm_needs_a_draft_model_that_cannot_draft():
    bandit = make()
    score(bandit, [1, 2, 2, 2], 5)
    situation = Situation(behind(math.inf), 100, True)
    assert {bandit.choose(situation).arm for _ in range(500)} == {OFF}


def test_the_favourite_yields_only_to_clear_evidence_and_is_given_another_turn():
    bandit = make(favourite=3)
    score(bandit, [1, 1.55, 1, 1.5], 10)
    assert bandit.leader == 3
    score(bandit, [1, 2.5, 1, 1.5], 20)
    assert bandit.leader == 1
    assert play(bandit, CAUGHT_UP, 129)[-1] == (3, "probe")
    assert bandit.leader == 3


@pytest.mark.parametrize("after", [0.8, 4.0])
def test_a_change_for_the_worse_or_the_better_resets_once(after):
    bandit = make()
    score(bandit, [1, 2, 1.85, 1.85], 40)
    for speedup in [2.0] * 200 + [after] * 400:
        bandit.watch(speedup, 1)
    assert bandit.resets == 1
    assert np.count_nonzero(bandit.board.tokens) == 0
