"""A sliding window whose cache is a ring, with hardly a cell to spare."""

import itertools
import random
import re

import numpy as np
import pytest

from spectune.runtime.backends.llama import library
from spectune.runtime.model import Feed
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from support import families, peer
from support.engines import Bushy, fixed, one_step, run, run_together, tokens_of
from support.exact import ENDLESS, ROUNDING_LOGITS, assert_is_the_targets_own, logits_after, words

pytestmark = pytest.mark.device

WINDOW = 48
"""With four slots and batches of 64 tokens, that makes a ring of exactly 256 cells."""


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return families.write_sliding(tmp_path_factory.mktemp("window") / "sliding.gguf", WINDOW)


@pytest.fixture
def load(sliding, tmp_path):
    defaults = {"model": sliding, "ctx_size": 4096, "ubatch_size": 64, "threads": 1}
    return lambda **settings: models.load(Config(state_dir=tmp_path, **defaults | settings))


def ring_cells(log):
    return [int(each) for each in re.findall(r"creating +SWA KV cache, size = (\d+)", log)]


def cache_mib(log):
    return sum(map(float, re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)))


@pytest.mark.parametrize(
    ("window", "flags", "settings"),
    [
        (1024, [], {}),
        (128, [], {}),
        (8, [], {}),
        (512, ["-np", 1, "-ub", 256], {"parallel": 1, "ubatch_size": 256}),
        (512, ["-np", 8], {"parallel": 8}),
        (512, ["--swa-full"], {"swa_full": True}),
    ],
)
def test_the_caches_are_no_larger_than_llama_servers(
    llama_server, load, tmp_path, window, flags, settings
):
    model, their_log = families.write_sliding(tmp_path / "model.gguf", window), tmp_path / "log"
    flags = ["-m", model, "-md", model, "--spec-type", "draft-simple", "-c", 4096 * 2, *flags]
    with peer.running(llama_server, their_log, *flags, "-t", 1, "-fit", "off", "-lv", 4):
        theirs = their_log.read_text(errors="replace")
    with library.listening() as log:
        settings = {"ubatch_size": 512, "fit": "off"} | settings
        load(model=model, model_draft=model, ctx_size=8192, **settings)
    ours = "".join(log)
    assert len(ring_cells(ours)) == len(ring_cells(theirs)) == 2
    assert 0 < cache_mib(ours) <= cache_mib(theirs)


@pytest.mark.parametrize(
    ("settings", "branches"),
    [({}, 3), ({"parallel": 1}, 3), ({"swa_full": True}, 60), ({"ctx_size": 256}, 60)],
)
def test_trees_have_the_ids_that_cost_no_memory_and_those_of_empty_slots(load, settings, branches):
    target = load(**settings).target
    assert target.branches == branches
    target.decode([Feed(0, words(0, 5), 1)])
    assert target.branches == branches


@pytest.mark.parametrize("seed", range(4))
def test_trees_and_copies_stay_exact_as_the_ring_goes_round(load, seed):
    context = load(backend_sampling=False).target
    reference = load(swa_full=True).target
    rng = random.Random(seed)
    forks = 0
    context.decode([Feed(0, words(seed, 60), 1)])
    for _ in range(150):
        used = [each for each in range(4) if context.cached[each]]
        slot, other = rng.choice(used), rng.randrange(4)
        match rng.choice(["tree"] * 4 + ["prompt"] * 2 + ["copy", "clear", "checkpoint"]):
            case "tree":
                leaves = 1 + context.branches
                parents = (-1, *[0] * leaves, *range(1, 1 + 4 * leaves))
                (rows,) = context.decode(
                    [Feed(slot, words(rng.random(), len(parents)), len(parents), parents)]
                )
                logits = rows[node := rng.randrange(len(parents))].logits.copy()
                context.follow(slot, node)
                expected = logits_after(reference, context.cached[slot])
                assert np.abs(logits - expected).max() < ROUNDING_LOGITS
                forks += leaves - 1
            case "prompt" if len(context.cached[slot]) < 900:
                context.decode([Feed(slot, words(rng.random(), 64), 1)])
            case "copy" if other != slot:
                count = len(context.cached[slot]) - rng.choice([0, 1, 30])
                context.copy(slot, other, max(count, 1))
                assert len(context.cached[other]) == count or count < context.floor(slot)
            case "clear" if len(used) > 1:
                context.keep(slot, 0)
            case "checkpoint":
                context.checkpoint(slot, False)
    assert forks > 30


@pytest.mark.parametrize("backend_sampling", [False, True])
def test_requests_on_one_opening_get_their_own_text_from_trees(load, sliding, backend_sampling):
    engine = load(model_draft=sliding, backend_sampling=backend_sampling).engine(Config())
    opening, lengths = words(1, 400), [900, 40, 300, 20, 60]
    requests = [Request((*opening, *words(n, 9)), n, ENDLESS) for n in lengths]
    plans = itertools.cycle([Plan("tree", Bushy())] * 3 + [fixed(6)])
    rounds = run_together(engine, requests, lambda _: next(plans), every=20)
    assert sum(not each.draft.is_chain for own in rounds.values() for each in own) > 50
    # The second goes back to the last batch's checkpoint, and takes one where the two part.
    assert [sum(e.prefill_tokens for e in rounds[each]) for each in requests] == [409, 72, 9, 9, 9]
    for request in requests:
        assert_is_the_targets_own(load(swa_full=True).target, request, tokens_of(rounds[request]))


def test_a_draft_model_never_starts_over_and_rereads_one_window_for_a_new_chat(load, sliding):
    engine, opening = load(model_draft=sliding).engine(Config()), words(2, 700)
    for seed in 3, 6:  # Where these two part, the target takes a checkpoint.
        run(engine, Request((*opening, *words(seed, 300)), 5, ENDLESS), fixed(3))
    run(engine, Request(tuple(words(4, 40)), 5, ENDLESS), fixed(3))
    engine.add(Request((*opening, *words(5, 10)), 400, ENDLESS))
    steps = []
    while engine.sequences:
        steps.append(one_step(engine, fixed(8)))
    first, *later = [each.width for step in steps for each in step.draft_passes]
    assert first == WINDOW + 11
    assert max(later) <= 2
    assert sum(each.accepted for step in steps for each in step.rounds) > 330
