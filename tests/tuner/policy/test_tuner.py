"""The real loop and tuner, on recorded and generated traces with modelled costs."""

import gc
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.tools.replay import FixedSearch, Replay
from support.engines import END, depth_of, letter_engine, run_tuned
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, JAGGED, edits, prose, recorded

pytestmark = pytest.mark.slow

CURVES = {"cheap width": CHEAP_WIDTH, "jagged": JAGGED, "costly width": COSTLY_WIDTH}
both_modes = pytest.mark.parametrize("arms", ["all", "fixed"])
SLOW_READER = JAGGED.model_copy(update={"draft_prefill_ms_per_token": 8})
"""Its draft model takes 40 of the target's passes to read the end of a long prompt."""


def start(costs, **settings):
    return Replay(costs, TunerConfig(**settings))


def bandit_of(replay):
    return replay.tuner.regimes["greedy"].bandit


def winner_of(replay):
    return make_report(replay.tuner, Path("target"), Path("draft")).winner


def drafting_share(steps):
    drafted = Counter(bool(step.draft_passes) for step in steps if not step.is_prefill)
    return drafted[True] / drafted.total()


@pytest.mark.parametrize("costs", CURVES.values(), ids=CURVES)
def test_the_tuner_is_ahead_of_the_best_fixed_setting_and_its_grid_is_close_behind(costs):
    traces = recorded()
    fixed = FixedSearch(traces, costs).without_lookup().score.speedups()["all"]
    assert start(costs).run(traces).speedups()["all"] > fixed
    assert start(costs, arms="fixed").run(traces).speedups()["all"] > 0.93 * fixed


def test_copying_alone_speeds_up_edits_and_leaves_prose_as_it_was():
    replay = start(JAGGED.model_copy(update={"draft_ms": None}))
    speedups = replay.run(prose(3) + edits(3)).speedups()
    assert speedups["edit"] > 2.2
    assert speedups["prose"] > 0.99
    assert winner_of(replay).ngram


@both_modes
def test_a_draft_model_that_slows_prose_is_left_and_the_export_says_off(arms):
    replay = start(COSTLY_WIDTH, arms=arms)
    replay.run(prose(4, acceptance=0.4))
    assert drafting_share(replay.steps(prose(16, seed=1, acceptance=0.4))) < 0.05
    assert replay.score.speedups()["all"] > 0.97
    assert winner_of(replay).name == "off"


def test_the_export_is_close_to_the_best_fixed_setting_while_the_adaptive_arm_leads():
    traces, replay = prose(10, acceptance=0.75), start(JAGGED)
    arms = Counter(step.arm for step in replay.steps(traces))
    winner, best = (
        winner_of(replay),
        FixedSearch(traces, JAGGED).without_lookup().score.speedups()["all"],
    )
    assert arms["adaptive"] > 0.8 * arms.total()
    exported = start(
        JAGGED, tune=False, spec_draft_n_max=winner.n_max, spec_draft_p_min=winner.p_min
    )
    achieved = exported.run(traces).speedups()["all"]
    assert achieved > 0.96 * best
    assert winner.speedup == pytest.approx(achieved, rel=0.07)


@both_modes
def test_a_long_prompt_is_read_by_the_draft_model_only_for_an_answer_that_pays(arms):
    def reads_prompt(traces):
        steps = replay.steps(traces)
        return any(each.width > 100 for step in steps for each in step.draft_passes)

    replay = start(SLOW_READER, arms=arms)
    replay.run(prose(3, acceptance=0.85))
    short = prose(5, seed=1, prompt=2000, answer=12, acceptance=0.85)
    assert not reads_prompt([each.model_copy(update={"max_tokens": 4000}) for each in short])
    assert reads_prompt(prose(1, seed=2, prompt=2000, answer=600, acceptance=0.85))


def test_reading_prompts_counts_against_the_exported_setting():
    replay = start(SLOW_READER, tune=False, spec_draft_n_max=3)
    speedup = replay.run(prose(20, prompt=3000, answer=24, acceptance=0.85)).speedups()["all"]
    assert speedup < 0.7
    assert winner_of(replay).name == "off"


@both_modes
def test_a_rollback_that_costs_more_than_the_draft_saves_is_in_the_reward(arms):
    replay = start(CHEAP_WIDTH, arms=arms)
    target, decode, keep = (
        replay.engine.target,
        replay.engine.target.run,
        replay.engine.target.keep,
    )
    widths = [1]

    def keep_from_a_checkpoint(slot, count):
        replay.clock.spend(0.2 if widths[-1] > 1 else 0)
        keep(slot, count)

    target.run = lambda feeds: widths.append(len(feeds[0].tokens)) or decode(feeds)
    target.keep = keep_from_a_checkpoint
    replay.run(prose(6, acceptance=0.6))
    steps = [step for step in replay.steps(prose(4, seed=1, acceptance=0.6)) if not step.is_prefill]
    assert sum(step.width > 1 for step in steps) < 0.05 * len(steps)


@both_modes
def test_drafting_resumes_within_500_tokens_when_edits_follow_prose(arms):
    replay, tokens, paying_steps = start(COSTLY_WIDTH, arms=arms), 0, 0
    replay.run(prose(8, acceptance=0.4))
    for step in replay.steps(edits(6)):
        tokens, paying_steps = tokens + step.tokens, paying_steps + (step.tokens > 2)
        if paying_steps == 5:
            break
    assert tokens < 500


@both_modes
def test_a_task_change_resets_once_each_way_and_keeps_the_totals(arms):
    replay, resets = start(CHEAP_WIDTH, arms=arms), []
    for traces in prose(4), edits(6), prose(4, seed=1):
        replay.run(traces)
        resets.append(bandit_of(replay).resets)
    assert resets == [0, 1, 2]
    assert replay.tuner.regimes["greedy"].totals.tokens[0] == 14 * 159


@both_modes
@pytest.mark.parametrize("costs", CURVES.values(), ids=CURVES)
def test_neither_steady_work_nor_a_machine_that_slows_down_is_a_task_change(costs, arms):
    replay = start(costs, arms=arms)
    for seed, slowdown in enumerate([1, 3, 1.5, 1]):
        replay.clock.slowdown = slowdown
        replay.run(prose(8, seed=seed, acceptance=0.7))
    assert bandit_of(replay).resets == 0


@both_modes
def test_one_very_slow_step_does_not_flip_the_winner(arms):
    def after_a_stall(slowdown):
        replay = start(JAGGED, arms=arms)
        replay.run(prose(6, acceptance=0.75))
        steps = replay.steps(prose(1, seed=1, answer=60, acceptance=0.75))
        for number, _ in enumerate(steps):
            replay.clock.slowdown = slowdown if number == 10 else 1
        report = make_report(replay.tuner, Path("target"), Path("draft"))
        return bandit_of(replay).leader, report

    (leader, calm), (stalled_leader, stalled) = after_a_stall(1), after_a_stall(5000)
    assert stalled_leader == leader
    speedups = {each.name: each.speedup for each in (calm.winner, *calm.others)}
    assert speedups[stalled.winner.name] == pytest.approx(calm.winner.speedup, rel=0.02)
    assert stalled.winner.tokens_per_second == pytest.approx(
        calm.winner.tokens_per_second, rel=0.03
    )
    assert stalled.tuned_speedup == pytest.approx(calm.tuned_speedup, rel=0.05)


def test_the_users_setting_joins_the_grid_and_with_no_tune_is_the_only_arm():
    own = {"spec_draft_n_max": 6, "spec_draft_p_min": 0.42}
    assert {"n6-p0.42", "n6-p0", "n3-p0.42", "off"} <= set(start(JAGGED, **own).tuner.arms.names)
    steps = start(JAGGED, tune=False, **own).steps(prose(3))
    assert {step.arm for step in steps if not step.is_prefill} == {"n6-p0.42"}


def test_fixed_arms_leave_out_the_adaptive_arm_and_the_suffix_drafter():
    replay = start(JAGGED, arms="fixed")
    assert "adaptive" not in replay.tuner.arms.names
    assert list(replay.engine.drafters) == ["model"]


def test_no_draft_goes_beyond_the_tokens_that_a_request_has_left():
    rounds = [each for step in start(CHEAP_WIDTH).steps(edits(3)) for each in step.rounds]
    assert max(each.index + depth_of(each.draft) + 1 for each in rounds) == 160


def test_greedy_and_sampled_requests_are_learned_apart():
    tuner = Tuner(TunerConfig(), letter_engine().traits)
    for sampling, tokens in (GREEDY, 30), (Sampling(seed=1), 50):
        endless = replace(sampling, logit_bias={END: -100})
        run_tuned(letter_engine(), Request((1, 2), tokens, endless), tuner)
    served = {regime: each.served.tokens for regime, each in tuner.regimes.items()}
    assert served == {"greedy": 29, "sampled": 49}


def test_a_seed_makes_a_replay_repeatable():
    runs = [Replay(JAGGED, TunerConfig(), seed=s).run(prose(2)).speedups() for s in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_nothing_is_kept_from_a_request_once_the_bounded_caches_are_full():
    replay, sizes = start(JAGGED, memory_tokens=200, recycle=False), []
    tracemalloc.start()
    for seed in range(4):
        replay.run(prose(100, seed=seed, prompt=20, answer=8))
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[3] - sizes[1] < 200 * 50
