"""The drafters that look tokens up in a datastore, and in the target's own runners-up."""

import numpy as np
import pytest

from spectune.runtime.backends.recorded import RecordedVocabulary
from spectune.runtime.draft import Draft, DraftToken
from spectune.runtime.drafters.datastore import Datastore
from spectune.runtime.drafters.datastore.drafter import DatastoreDrafter
from spectune.runtime.drafters.recycled import RecycledDrafter
from spectune.runtime.request import Request
from spectune.runtime.sampling.logits import LogitRow
from spectune.runtime.sampling.sequence import Sequence
from spectune.tuner.config import TunerConfig
from spectune.tuner.tools.replay import Replay
from support.stores import write_store
from support.traces import JAGGED, prose

NO_MODEL = JAGGED.model_copy(update={"draft_ms": None})


def started(drafter, prompt, owner=""):
    sequence = Sequence(
        Request(tuple(prompt), owner=owner or "", uses_memory=owner is not None),
        0,
        RecordedVocabulary(),
        10**6,
    )
    drafter.start(sequence)
    return sequence


def choices(drafter, sequence, after=()):
    proposal = drafter.follow(sequence, list(after))
    return [each.token for each in (proposal, *proposal.alternatives)] if proposal else []


def row(*tokens):
    logits = np.full(50, -20, np.float32)
    logits[list(tokens)] = -np.arange(len(tokens))
    return LogitRow(logits)


def test_the_datastore_offers_the_longest_matchs_continuations_and_then_shorter_ones(tmp_path):
    documents = [[1, 2, 3, 4, 5, 6, 7]] * 30 + [[1, 2, 3, 4, 8]] * 15 + [[4, 9]] * 200
    drafter = DatastoreDrafter(Datastore.open(write_store(tmp_path / "s", documents)), 5000, 2, 64)
    sequence = started(drafter, [0, 1, 2, 3, 4])
    assert choices(drafter, sequence)[:2] == [5, 8]
    assert choices(drafter, sequence, [5]) == [6]
    assert choices(drafter, sequence, [4])[0] == 9  # Off the trie, it looks again.
    assert choices(drafter, sequence, [5, 6]) == []  # Beyond the longest continuation.


def test_a_datastore_is_used_from_the_first_step_and_a_useless_one_is_left(tmp_path):
    traces = prose(4)
    useful = write_store(tmp_path / "useful", [each.output_tokens for each in traces])
    noise = np.random.default_rng(0).integers(30_000, size=200_000).tolist()
    useless = write_store(tmp_path / "useless", [noise])
    steps = list(Replay(NO_MODEL, TunerConfig(datastore=useful)).steps(traces[:1]))
    rounds = [step.rounds[0] for step in steps[:8]]
    assert {each.draft.nodes[node].drafter for each in rounds for node in each.path} == {
        "datastore"
    }
    assert Replay(NO_MODEL, TunerConfig(datastore=useful)).run(traces).speedups()["all"] > 2
    assert Replay(NO_MODEL, TunerConfig(datastore=useless)).run(traces).speedups()["all"] > 0.98


@pytest.mark.parametrize(("owner", "remembers"), [("a", True), ("b", False), (None, False)])
def test_runners_up_come_back_for_their_owner_from_rejected_rows_too(owner, remembers):
    drafter = RecycledDrafter()
    sequence = started(drafter, [1, 2], "a" if owner else None)
    sequence.append(3)
    assert drafter.update(sequence) == []
    drafter.observe_logits(
        sequence, 2, Draft.chain([DraftToken("suffix", 9, 1.0)]), [row(3, 4, 5), row(7, 8)]
    )
    drafter.finish(sequence)
    sequence = started(drafter, [6, 2], owner)
    assert choices(drafter, sequence) == [3, 4, 5] * remembers
    assert choices(drafter, sequence, [9]) == [7, 8] * remembers


def test_what_followed_two_tokens_outweighs_what_followed_one():
    drafter = RecycledDrafter()
    for prompt, following in [([1, 2], 3), ([5, 2], 4), ([6, 2], 4)]:
        sequence = started(drafter, prompt)
        drafter.observe_logits(sequence, 2, Draft(), [row(following)])
        drafter.finish(sequence)
    assert choices(drafter, started(drafter, [1, 2])) == [3, 4]
    assert choices(drafter, started(drafter, [7, 2])) == [4, 3]


@pytest.mark.parametrize("is_useful", [False, True])
def test_a_slow_drafter_rests_unless_it_pays(tmp_path, is_useful):
    traces = prose(40, answer=60)
    store = write_store(
        tmp_path / "s", [each.output_tokens for each in traces[: 40 if is_useful else 1]]
    )
    replay = Replay(NO_MODEL, TunerConfig(datastore=store, recycle=False))
    drafter = replay.engine.drafters["datastore"]
    search = drafter.search
    drafter.search = lambda *arguments: replay.clock.spend(0.008) or search(*arguments)
    assert replay.run(traces).speedups()["all"] > (1.5 if is_useful else 0.98)
