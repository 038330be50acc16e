import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
from rich.console import Console

from spectune.runtime.draft import PADDING, WINDOW, Draft, DraftToken
from spectune.runtime.request import Pinned, Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.cli.status_display import render
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.history import Counts, History
from spectune.tuner.telemetry.status import HeadStatus, Restored, Status
from support import families, tiny
from support.daemon import Daemon, eventually
from support.engines import fixed, letter_engine, one_step


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1, "--arms", "fixed"]
    started = Daemon(tmp_path_factory.mktemp("status"), *flags)
    yield started
    started.kill()


def ask(daemon, route="/status"):
    response = daemon.http.request("GET" if route == "/status" else "POST", route)
    assert response.status_code == 200, response.text
    return Status.model_validate_json(response.content)


def watched(requests, pinned=None, **settings):
    engine = letter_engine()
    tuner = Tuner(TunerConfig(tuner_seed=0, **settings), engine.traits)
    history, rounds = History(tuner), []
    for number in range(requests):
        prompt = (1 + number % 9, 1 + number // 9 % 9, 3)
        engine.add(Request(prompt, 200, GREEDY, pinned=pinned))
        while engine.sequences:
            step = one_step(engine, tuner.choose(engine.tuned_requests()))
            tuner.observe(step)
            history.observe(step)
            rounds += step.rounds
    return tuner, history, rounds


def test_the_status_model_loads_without_llama_cpp():
    code = "import sys, spectune.tuner.telemetry.status; sys.exit('llama_cpp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_status_agrees_with_what_was_served(serve, tiny_model):
    """The setting is held, since a tuner would seldom use a draft model as large as its target."""
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1, "--no-tune")
    daemon.complete("w3", max_tokens=8)
    ask(daemon, "/reset")
    answer = daemon.complete("w1 w2", max_tokens=200, ignore_eos=True)
    status = ask(daemon)
    greedy, drafters = status.regimes["greedy"], {each.name: each for each in status.drafters}
    assert (status.target.name, status.draft.name) == ("tiny.gguf", "tiny.gguf")
    assert (status.load.running, status.load.waiting) == (0, 0)
    assert (greedy.tokens, status.regimes["sampled"].tokens) == (199, 0)
    assert sum(arm.pulls for arm in greedy.arms) == greedy.steps
    assert greedy.leader in {arm.name for arm in greedy.arms if not arm.is_quarantined}
    assert drafters["model"].drafted_tokens == answer["timings"]["draft_n"]
    assert drafters["model"].seconds > 0
    assert sum(each.accepted for each in status.positions) == answer["timings"]["draft_n_accepted"]
    assert status.speed.speedup == pytest.approx(daemon.metric("speedup_ratio"))
    assert status.costs.verify[0] == 1
    assert (drafters["model"].gain_share, status.restored) == (1, None)


def test_a_terminal_shows_what_was_restored_the_head_and_the_gains(daemon):
    daemon.complete("w1 w2", max_tokens=50, ignore_eos=True)
    status, console = ask(daemon), Console(width=200)
    status.restored = Restored(steps=9, tokens=1234)
    status.head = HeadStatus(taught_tokens=5000, acceptance=[0.5, 0.25])
    with console.capture() as printed:
        console.print(render(status))
    for words in "from 1,234 tokens", "5,000 tokens; 50% 25%", "share of accepted":
        assert words in printed.get()


def test_a_head_in_the_targets_file_is_shown_as_the_draft(serve, tmp_path):
    daemon = serve("-m", families.write_qwen(tmp_path / "headed.gguf", head=True), "-t", 1)
    result = daemon.post("/generate", prompt="a", mode="speculative", max_new_tokens=16)
    status = ask(daemon)
    assert any(each["proposed"] for each in result["rounds"])
    assert status.draft.name == "MTP head"
    assert status.costs.draft


def test_freeze_and_unfreeze_answer_with_the_status_and_are_noted_once(daemon):
    before = len(ask(daemon).events)
    assert ask(daemon, "/freeze").is_frozen
    assert ask(daemon, "/freeze").is_frozen
    status = ask(daemon, "/unfreeze")
    assert not status.is_frozen
    assert [each.kind for each in status.events[before:]] == ["freeze", "unfreeze"]


def test_a_reset_answers_with_a_cold_status(daemon):
    daemon.complete("w1 w2", max_tokens=50, ignore_eos=True)
    status = ask(daemon, "/reset")
    assert (status.speed, status.recent_speed, status.costs) == (None, None, None)
    assert (status.positions, status.events[-1].kind) == ([], "forget")
    assert {(arm.pulls, arm.speedup) for arm in status.regimes["greedy"].arms} == {(0, None)}


@pytest.mark.parametrize("route", ["/freeze", "/unfreeze", "/reset"])
def test_following_a_link_controls_nothing(daemon, route):
    assert daemon.http.get(route).status_code == 405


def test_the_events_replay_to_the_bandits_present_state():
    tuner, history, _ = watched(12, arms="fixed", probe_steps=40, probe_share=0.5)
    bandit, names = tuner.regimes["greedy"].bandit, tuner.arms.names
    held, leader = set(), names[tuner.arms.table.first]
    for event in history.events:
        if event.kind == "quarantine":
            held |= set(event.arms)
        elif event.kind in ("recovery", "reset"):
            held -= set(event.arms or names)
        elif event.kind == "leader":
            (leader,) = event.arms
    assert [each.number for each in history.events] == list(range(1, len(history.events) + 1))
    assert {"quarantine", "probe"} <= {each.kind for each in history.events}
    assert held == {name for arm, name in enumerate(names) if bandit.quarantine.held[arm]}
    assert leader == names[bandit.leader]


def test_a_change_of_task_is_a_reset_and_not_a_recovery():
    tuner, history, _ = watched(12, arms="fixed")
    bandit, last = tuner.regimes["greedy"].bandit, history.events[-1].number
    assert bandit.quarantine.held.any()
    resets = bandit.resets
    for tokens in [1] * 200 + [30] * 200:
        if bandit.resets == resets:
            bandit.watch(tokens, 1)
    history.look()
    kinds = [each.kind for each in history.events if each.number > last]
    assert kinds[0] == "reset"
    assert "recovery" not in kinds


def test_what_was_restored_is_no_event():
    tuner, _, rounds = watched(12, arms="fixed")
    tuner.freeze()
    history = History(tuner)
    history.look()
    assert tuner.regimes["greedy"].bandit.quarantine.held.any()
    assert not history.events
    tokens = sum(len(each.tokens) for each in rounds if not each.prefill_tokens)
    assert history.restored == Restored(steps=tuner.steps, tokens=tokens)


@pytest.mark.parametrize("requests", [1, 2, 3])
def test_the_drafters_savings_add_up_to_the_targets(requests):
    engine = letter_engine(slots=requests)
    tuner, counts = Tuner(TunerConfig(tune=False, spec_draft_n_max=4), engine.traits), Counts()
    for number in range(requests):
        engine.add(Request((1 + number, 2, 3), 60, GREEDY))
    expected = 0.0
    while engine.sequences:
        step = one_step(engine, tuner.choose(engine.tuned_requests()))
        tuner.observe(step)
        if not step.is_prefill:
            counts.add_savings(step, list(step.rounds), tuner.costs.expected)
            if step.width > len(step.rounds):
                expected += tuner.target_only_seconds(step) - step.target_seconds
    assert sum(map(counts.saved_seconds, engine.drafters)) == pytest.approx(expected)
    assert expected


def savings_of_a_rejected_draft(labels, passes):
    """Returns the counts after one step that took so many passes, and a pass's seconds."""
    engine = letter_engine()
    tuner = Tuner(TunerConfig(), engine.traits)
    engine.add(Request((1, 2, 3), 60, GREEDY))
    one_step(engine, fixed())
    step = one_step(engine, fixed())
    tuner.observe(step)
    costs = tuner.costs.expected
    draft = Draft.chain([DraftToken(label, 1, 0.0) for label in labels])
    rounds = (replace(step.rounds[0], draft=draft),)
    phase_seconds = {"verify": passes * costs.pass_seconds}
    step = replace(step, rounds=rounds, width=1 + len(labels), phase_seconds=phase_seconds)
    counts = Counts()
    counts.add_savings(step, list(rounds), costs)
    return counts, costs.pass_seconds


@pytest.mark.parametrize(("label", "drafter"), [(WINDOW, "lookahead"), ("suffix", "suffix")])
def test_a_quick_pass_saves_no_time_for_a_drafter_with_nothing_accepted(label, drafter):
    counts, _ = savings_of_a_rejected_draft([label] * 3, passes=0.5)
    assert counts.saved_seconds(drafter) == 0


def test_a_draft_pays_for_its_padding():
    counts, pass_seconds = savings_of_a_rejected_draft(["suffix", PADDING, PADDING], passes=1.5)
    assert counts.saved_seconds("suffix") == pytest.approx(-0.5 * pass_seconds)


def test_a_terminal_shows_no_gain_for_an_idle_drafter(daemon):
    status = ask(daemon, "/reset")
    console = Console(width=200)
    with console.capture() as printed:
        console.print(render(status))
    assert ["model", "0", "0.0", "0.0"] in [line.split() for line in printed.get().splitlines()]


def test_steps_that_serve_another_request_disturb_a_run_after_its_first_token():
    engine = letter_engine(slots=2)
    splits = History(Tuner(TunerConfig(), engine.traits)).time_splits
    followed = Request((1, 2, 3), 60, GREEDY)
    other = Request((2, 3), 60, GREEDY)
    split = splits.follow(followed)

    def disturbed_after_a_step():
        splits.observe(one_step(engine, fixed()))
        return split.disturbed_steps

    engine.add(other)
    engine.add(followed)
    assert disturbed_after_a_step() == 0, "their prefill"
    engine.remove(other)
    assert disturbed_after_a_step() == 0, "alone"
    engine.add(Request((3, 2), 60, GREEDY))
    assert disturbed_after_a_step() == 1, "a newcomer's prefill"
    assert disturbed_after_a_step() == 2, "a shared batch"


def test_only_a_request_whose_split_is_held_is_followed():
    engine = letter_engine()
    tuner = Tuner(TunerConfig(), engine.traits)
    splits, (held, dropped) = History(tuner).time_splits, (Request((1, 2), 9) for _ in "ab")
    split, steps = splits.follow(held), []
    forgotten = weakref.ref(splits.follow(dropped))
    for request in held, dropped:
        engine.add(request)
        while engine.sequences:
            steps.append(one_step(engine, tuner.choose(engine.tuned_requests())))
            splits.observe(steps[-1])
    own = [each.phase_seconds for each in steps if each.rounds[0].request is held]
    assert split.verify_seconds == pytest.approx(sum(each.get("verify", 0) for each in own))
    assert forgotten() is None


def test_a_position_counts_only_drafts_that_reached_it():
    _, history, rounds = watched(6, tune=False, spec_draft_n_max=4)
    for at in range(4):
        reached = [each for each in rounds if len(each.draft.nodes) > at <= each.accepted]
        assert history.counts.reached[at] == len(reached) > 0
        assert history.counts.accepted[at] == sum(each.accepted > at for each in reached)


def test_a_pinned_request_is_not_counted_as_the_tuners():
    _, history, rounds = watched(2, Pinned(3))
    assert any(each.accepted for each in rounds)
    counts = history.counts
    assert not any([counts.pulls, counts.reached, counts.drafted_by, counts.recent.tokens])


def test_the_counters_of_a_speed_cover_the_same_steps(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-t", 1)
    request = {"prompt": "a", "max_tokens": 21, "ignore_eos": True}
    daemon.complete(**request)
    counters = "decode_tokens_total", "decode_seconds_total"
    eventually(lambda: daemon.metric("generation_tokens_total") == 21)
    tokens, seconds = map(daemon.metric, counters)
    assert tokens == 20  # The first comes from the prefill.
    daemon.complete(**request, speculative={"n_max": 0})
    eventually(lambda: daemon.metric("generation_tokens_total") == 42)
    assert tuple(map(daemon.metric, counters)) == (tokens, seconds)


def test_a_long_prefills_progress_is_in_the_status_and_on_a_terminal(serve, tmp_path):
    model = tiny.write_llama(tmp_path / "long.gguf", context=65536)
    daemon = serve("-m", model, "-t", 1, "-c", 65536)
    daemon.complete([5] * 1000, max_tokens=1)
    body = {"prompt": [5] * 60000, "stream": True, "return_progress": True}
    with daemon.http.stream("POST", "/completion", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        status = ask(daemon)
    (prefill,) = status.load.prefills
    assert (prefill.prompt_tokens, prefill.cached_tokens) == (60000, 1000)
    assert 1000 < prefill.ready_tokens < 60000
    console = Console(record=True, width=120)
    console.print(render(status))
    assert f"{prefill.ready_tokens:,} of 60,000 tokens" in console.export_text()
    eventually(lambda: not ask(daemon).load.prefills)
