"""Sliding-window, recurrent, hybrid and mixture-of-experts models, on real llama.cpp."""

import itertools
import random
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from structlog.testing import capture_logs

from spectune.runtime.draft import DraftToken
from spectune.runtime.drafters import Drafter
from spectune.runtime.model import Feed
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import Sampling
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.tuner import Tuner
from support import families
from support.engines import fixed, one_step, run, run_tuned, tokens_of
from support.exact import ENDLESS, ROUNDING_LOGITS, assert_is_the_targets_own, logits_after, words

pytestmark = pytest.mark.device


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    paths = {name: write(folder / f"{name}.gguf") for name, write in families.WRITERS.items()}

    def load(family, draft=None, **settings):
        settings = {"ctx_size": 512, "ubatch_size": 64, "threads": 1} | settings
        settings = {"backend_sampling": False} | settings  # These tests compare whole rows.
        draft = draft and paths[draft]
        return models.load(
            Config(state_dir=folder, model=paths[family], model_draft=draft, **settings)
        )

    return load


every_family = pytest.mark.parametrize("family", families.WRITERS)


@pytest.mark.parametrize(
    ("family", "kernels"),
    [*((family, "auto") for family in families.WRITERS), ("hybrid-with-snapshots", "stock")],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_slot_always_behaves_as_if_it_had_just_read_its_tokens(load, family, kernels, seed):
    context = load(family, ctx_size=256, kernels=kernels).target
    reference = load(family, kernels=kernels).target
    rng, parked = random.Random(seed), []
    for _ in range(120):
        slot, other = rng.sample(range(4), 2)
        cached = context.cached[slot]
        others = ["tree", "prompt", "keep", "copy", "checkpoint", "save", "load", "blocks"]
        match rng.choice(["verify"] * 4 + others):
            case _ if len(cached) > 40:
                context.keep(slot, rng.randrange(len(cached)))
            case "verify":
                slots = [each for each in range(4) if len(context.cached[each]) <= 40]
                slots = rng.sample(slots, rng.randint(1, len(slots)))
                drafts = [words(rng.random(), rng.randint(1, 9)) for _ in slots]
                feeds = [Feed(s, each, len(each)) for s, each in zip(slots, drafts, strict=True)]
                for feed, rows in zip(feeds, context.decode(feeds), strict=True):
                    expected = logits_after(reference, context.cached[feed.slot])
                    assert np.abs(rows[-1].logits - expected).max() < ROUNDING_LOGITS
                for feed in feeds:
                    count = len(context.cached[feed.slot]) - rng.randrange(feed.rows)
                    context.keep(feed.slot, count)
                    assert len(context.cached[feed.slot]) == count
            case "tree" if context.branches:
                parents = (-1, *(rng.randrange(node) for node in range(1, 12)))
                context.decode([Feed(slot, words(rng.random(), 12), 12, parents)])
                context.follow(slot, rng.randrange(12))
            case "prompt":
                context.decode([Feed(slot, words(rng.random(), rng.randint(2, 20)), 1)])
            case "keep":
                context.keep(slot, max(0, len(cached) - rng.randrange(12)))
            case "copy" if context.cached[other]:
                count = len(context.cached[other]) - rng.choice([0, 0, 1, 5])
                context.copy(other, slot, max(0, count))
            case "checkpoint":
                context.checkpoint(slot, False)
            case "save" if cached:
                parked.append((list(cached), context.save(slot), list(context.checkpoints[slot])))
                assert len(parked[-1][1]) == context.state_bytes(slot)
            case "load" if parked:
                tokens, state, checkpoints = rng.choice(parked)
                context.load(slot, tokens, state, checkpoints)
                assert context.cached[slot] == tokens
            case "blocks" if len(cached) > 2:
                move_in_blocks(context, slot, rng.choice([slot, other]), rng.randrange(len(cached)))


def move_in_blocks(context, source, slot, shared):
    """Shares the source's first cells, and copies the others out and in again."""
    tokens = list(context.cached[source])
    rest = context.save_rest(source)
    block = context.has_blocks and context.save_block(source, shared, len(tokens))
    context.begin_load(slot, source, shared)
    assert not block or context.load_block(slot, tokens[shared:], block)
    context.load_rest(slot, tokens, rest, [])
    assert context.cached[slot] == tokens


@every_family
def test_rejected_drafts_leave_the_text_exact_far_past_any_window(load, family):
    loaded, request = load(family, draft="experts"), Request(tuple(words(1, 20)), 90, ENDLESS)
    engine = loaded.engine(Config())
    engine.drafters["model"] = Oracle(tokens_of(run(engine, request, fixed())), len(request.prompt))
    rounds = run(engine, request, fixed(2), fixed(9), fixed(), fixed(4))
    assert 20 < sum(each.accepted for each in rounds) < sum(len(r.draft.nodes) for r in rounds)
    assert sum(each.prefill_tokens > 0 for each in rounds) == 1
    assert_is_the_targets_own(load(family).target, request, tokens_of(rounds))


class Oracle(Drafter):
    """Knows the answer, and gets every seventh token wrong."""

    name = "model"

    def __init__(self, answer, prompt_tokens):
        self._text = [0] * prompt_tokens + answer

    def propose(self, queries, passes):
        positions = [len(each.sequence.tokens) + len(each.after) for each in queries]
        return [DraftToken(self.name, self._text[at] if at % 7 else 3, 1.0) for at in positions]


@every_family
def test_several_requests_at_once_each_get_their_own_text(load, family):
    engine, opening = load(family, draft=family).engine(Config()), words(2, 30)
    requests = [Request((*opening, *words(each, 3 * each)), 40, ENDLESS) for each in range(1, 7)]
    waiting, rounds = list(requests), []
    for plan in itertools.cycle([fixed(3), fixed(8, 0.6), fixed()]):
        if waiting and engine.has_free_slot:
            engine.add(waiting.pop())
        if not engine.sequences:
            break
        rounds += one_step(engine, plan).rounds
    reference = load(family).target
    assert sum(each.accepted for each in rounds) > 60
    for request in requests:
        own = tokens_of(each for each in rounds if each.request is request)
        assert_is_the_targets_own(reference, request, own)


@every_family
def test_the_tuner_gives_the_targets_own_text(load, family):
    engine = load(family, draft="hybrid-with-snapshots").engine(Config())
    request = Request(tuple(words(3, 6) * 4), 120, ENDLESS)
    rounds = run_tuned(engine, request, Tuner(Config(tuner_seed=0), engine.traits))
    assert_is_the_targets_own(load(family).target, request, tokens_of(rounds))


@every_family
@pytest.mark.parametrize("is_parked", [False, True], ids=["in-place", "parked"])
def test_a_follow_up_is_exact_and_reads_only_its_new_end(load, family, is_parked):
    engine, first = load(family).engine(Config()), Request(tuple(words(4, 70)), 30, ENDLESS)
    answer = tokens_of(run(engine, first, fixed()))
    if is_parked:
        run(engine, Request(tuple(words(5, 40)), 5, ENDLESS), fixed())
    follow_up = Request((*first.prompt, *answer, *words(6, 10)), 20, ENDLESS)
    rounds = run(engine, follow_up, fixed())
    assert sum(each.prefill_tokens for each in rounds) == 11
    assert_is_the_targets_own(load(family).target, follow_up, tokens_of(rounds))


@every_family
@pytest.mark.parametrize("is_parked", [False, True], ids=["in-place", "parked"])
def test_a_follow_up_that_rewrites_the_answer_is_exact(load, family, is_parked):
    engine, first = load(family).engine(Config()), Request(tuple(words(4, 100)), 30, ENDLESS)
    run(engine, first, fixed())
    if is_parked:
        run(engine, Request(tuple(words(5, 40)), 5, ENDLESS), fixed())
    follow_up = Request((*first.prompt[:-3], *words(6, 10)), 20, ENDLESS)
    rounds = run(engine, follow_up, fixed())
    assert sum(each.prefill_tokens for each in rounds) <= 15
    assert_is_the_targets_own(load(family).target, follow_up, tokens_of(rounds))


@pytest.mark.parametrize("family", ["recurrent", "hybrid", "hybrid-with-snapshots"])
def test_a_recurrent_draft_model_does_not_start_over_after_a_rejection(load, family):
    engine = load("experts", draft=family).engine(Config())
    engine.add(Request(tuple(words(7, 50)), 40, replace(Sampling(seed=1), logit_bias={2: -100})))
    widths = []
    while engine.sequences:
        widths += [each.width for each in one_step(engine, fixed(4)).draft_passes]
    assert widths[0] == 51
    assert max(widths[1:]) <= 5


def test_snapshots_take_back_a_short_draft_without_another_pass(load, monkeypatch):
    target = load("hybrid-with-snapshots", kernels="stock").target
    passes, decode = [], llama_cpp.llama_decode
    monkeypatch.setattr(
        llama_cpp, "llama_decode", lambda *given: passes.append(1) or decode(*given)
    )
    for width, expected in (5, 1), (6, 2):
        passes.clear()
        target.decode([Feed(0, words(8, width), width)])
        target.keep(0, len(target.cached[0]) - 2)
        assert len(passes) == expected


def test_a_model_that_cannot_roll_back_runs_target_only_and_says_why(load, monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_state_seq_set_data_ext", lambda *_: 0)
    with capture_logs() as log:
        engine = load("recurrent", draft="experts").engine(Config())
    assert not engine.drafters
    assert any("cannot take back a rejected draft" in each["event"] for each in log)
    request = Request(tuple(words(9, 20)), 20, ENDLESS)
    for _ in range(2):
        output = tokens_of(run(engine, request, fixed(4)))
        assert_is_the_targets_own(load("recurrent").target, request, output)
