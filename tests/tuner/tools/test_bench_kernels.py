"""Results of races whose contenders run on different kernels."""

import json
import math
import re

import pytest
from rich.console import Console

from spectune.tuner.tools.bench.contender import SERVE, Contender, Result
from spectune.tuner.tools.bench.display import render
from spectune.tuner.tools.bench.probe import KernelSet
from spectune.tuner.tools.bench.prompts import Prompt
from spectune.tuner.tools.bench.race import Process, Race
from spectune.tuner.tools.bench.results import tally

ENTRANTS = {
    # Kernels, command, and the seconds to the first token and to the end.
    "target-only": ("own", [*SERVE, "--no-tune"], 2, 10),
    "tuned": ("own", [*SERVE, "-md", "draft"], 2, 6),
    "target-only-stock": ("stock", [*SERVE, "--no-tune"], 10, 20),
    "peer": ("stock", ["peer", "-md", "draft"], 11, 15),
    "ik-suffix-tuned": ("ik", ["ik", "--spec-type", "suffix"], 1, 5),
}


def race_of(*names):
    """Two prompts of 100 tokens each. A contender's text is the name of its kernels."""
    prompts = [Prompt(prompt=task, task=task) for task in ("chat", "code")]
    race = Race(contenders=[], prompts=prompts, max_tokens=100, temperature=0)
    for name in names or ENTRANTS:
        kernels, command, first, end = ENTRANTS[name]
        race.contenders += [Contender(name=name, command=command, has_draft_model="-md" in command)]
        race.processes[name] = Process(
            kernels=KernelSet(name=kernels), load_seconds=1.5, resident_memory_bytes=2**30
        )
        same = {"tokens": 100, "drafted_tokens": 0, "accepted_tokens": 0, "prompt_tokens": 30}
        same |= {"text": kernels, "first_token_seconds": first, "seconds": end}
        race.results += [
            Result(contender=name, prompt=at, task=each.task, peak_memory_bytes=2**31, **same)
            for at, each in enumerate(prompts)
        ]
    return race


def shown(standings):
    console = Console(width=80)
    with console.capture() as captured:
        console.print(render(standings))
    return captured.get()


def test_the_decode_clock_compares_only_contenders_on_the_same_kernels():
    contenders = json.loads(tally(race_of()).model_dump_json())["contenders"]
    decode = {name: each["clocks"]["decode"]["all"] for name, each in contenders.items()}
    assert [each["speedup"]["value"] for each in decode.values()] == [1, 2, None, None, None]
    assert [each["over_reference"]["value"] for each in decode.values()] == [1, 2, 1, 2, None]
    assert [each["tuned_over_it"]["value"] for each in decode.values()] == [2, 1, None, None, None]


def test_the_other_clocks_compare_everyone_with_the_baseline():
    standings = tally(race_of(), "target-only-stock")
    for clock, speedups in [
        ("from_first_token", [1.25, 2.5, 1, 2.5, 2.5]),
        ("with_prefill", [2, 20 / 6, 1, 20 / 15, 4]),
    ]:
        found = [each.clocks[clock]["all"].speedup.value for each in standings.contenders.values()]
        assert found == pytest.approx(speedups)
    assert re.search(r"\ntarget-only +1.25 +2.00 +- *\n", shown(standings))


def test_a_ratio_spreads_as_far_as_its_prompts_disagree():
    race = race_of("target-only", "ik-suffix-tuned")
    race.results[-1].seconds = 9
    assert re.search(r"tuned +1.33 \(1.00-2.00\) +1.43 \(1.11-2.00\)", shown(tally(race)))


def test_an_answer_that_was_held_back_counts_only_with_prefill():
    race = race_of("target-only", "ik-suffix-tuned")
    held = race.results[-1]
    held.first_token_seconds = held.seconds - 1e-4
    clocks = tally(race).contenders["ik-suffix-tuned"].clocks
    assert clocks["from_first_token"]["all"].speedup.value == pytest.approx(2)
    assert clocks["with_prefill"]["all"].speedup.value == pytest.approx(2)
    assert "ik-suffix-tuned" in shown(tally(race))


def test_texts_are_compared_with_no_draft_on_the_same_kernels():
    standings = tally(race_of())
    contenders = standings.contenders.values()
    assert [each.same_text for each in contenders] == [2, 2, 0, 0, 0]
    assert [each.same_text_as_reference for each in contenders] == [2, 2, 2, 2, None]
    assert re.search(r"peer +stock +2 of 2 +1.5 s +1024 MiB +2048 MiB", shown(standings))


def test_a_race_needs_neither_target_only_nor_the_tuner():
    standings = tally(race_of("peer", "ik-suffix-tuned"), "peer")
    ik = standings.contenders["ik-suffix-tuned"]
    assert (ik.clocks["with_prefill"]["all"].speedup.value, ik.same_text) == (3, None)
    assert math.isnan(ik.clocks["with_prefill"]["all"].tuned_over_it.value)
    assert "too noisy" not in shown(standings)


@pytest.mark.parametrize(
    ("flags", "is_target_only"),
    [("-fa off", True), ("--spec-type none", True), ("--spec-type ngram-simple", False)],
)
def test_a_peer_is_target_only_unless_its_flags_name_a_drafter(flags, is_target_only):
    peer = Contender(name="peer", command=["peer", *flags.split()], has_draft_model=False)
    assert peer.is_target_only == is_target_only
