"""Gated delta-net layers on our kernels, which take a draft back from a journal."""

import random
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.model import Feed
from support import families
from support.exact import words

SLOTS = 3


@pytest.fixture(scope="module", params=[16, 48])
def model(request, tmp_path_factory):
    return families.write_qwen(tmp_path_factory.mktemp("delta") / "qwen.gguf", state=request.param)


@pytest.fixture
def open_context(model, instructions, request):
    def open_context(instructions=instructions, threads=1, **options):
        weights = Weights(model, instructions=instructions)
        request.addfinalizer(weights.close)
        options = {"size": 1024, "flash_attention": "on", "slots": SLOTS, "snapshots": 4} | options
        context = LlamaContext(weights, threads=threads, **options)
        request.addfinalizer(context.close)
        return context

    return open_context


def last_logits(context, tokens):
    context.keep(0, 0)
    return context.decode([Feed(0, list(tokens), 1)])[0][0].logits.copy()


def test_the_logits_are_stocks_but_for_rounding(open_context):
    text = words(0, 50)
    own, stock = (last_logits(context, text) for context in (open_context(), open_context(None)))
    assert own == pytest.approx(stock, abs=0.02)


def test_a_draft_of_any_length_is_taken_back_with_no_pass_and_no_snapshot(
    open_context, monkeypatch
):
    context, passes, decode = open_context(), [], llama_cpp.llama_decode
    monkeypatch.setattr(
        llama_cpp, "llama_decode", lambda *given: passes.append(1) or decode(*given)
    )
    monkeypatch.setattr(llama_cpp, "llama_state_seq_get_data_ext", None)
    for width, rejected in (2, 1), (8, 5), (context.max_rows, context.max_rows - 1):
        wanted = len(context.cached[0]) + width - rejected
        context.decode([Feed(0, words(width, width), width)])
        context.keep(0, wanted)
        assert len(context.cached[0]) == wanted
    assert len(passes) == 3
    assert llama_cpp.llama_n_rs_seq(context.handle) == 0


@pytest.mark.parametrize("seed", range(4))
def test_drafts_side_by_side_copies_and_saves_move_no_logit(open_context, seed):
    """Feeds of unequal widths run as several passes, between which states change rows."""
    context, reference, rng = open_context(threads=2), open_context(), random.Random(seed)
    for _ in range(30):
        feeds = []
        for slot in rng.sample(range(SLOTS), rng.randint(1, SLOTS)):
            tokens = words(rng.random(), rng.randint(1, 12))
            feeds.append(Feed(slot, tokens, rng.choice([len(tokens), rng.randint(1, len(tokens))])))
        for feed, rows in zip(feeds, context.decode(feeds), strict=True):
            expected = last_logits(reference, context.cached[feed.slot])
            assert np.array_equal(rows[-1].logits, expected)
        for feed in feeds:
            wanted = len(context.cached[feed.slot]) - rng.randrange(feed.rows)
            context.keep(feed.slot, wanted)
            assert len(context.cached[feed.slot]) == wanted
        source, slot = feeds[0].slot, rng.randrange(SLOTS)
        tokens = list(context.cached[source])
        match rng.choice(["save", "copy", "clear", None, None, None]):
            case "save":
                context.load(slot, tokens, context.save(source))
                assert context.cached[slot] == tokens
            case "copy" if slot != source:
                context.copy(source, slot, len(tokens))
                assert context.cached[slot] == tokens
            case "clear":
                context.keep(slot, 0)


def test_a_saved_state_is_whole_and_stock_can_go_on_from_it(open_context):
    context, stock, text = open_context(), open_context(None), words(1, 30)
    context.decode([Feed(0, [*text, *words(2, 5)], 12)])
    context.keep(0, len(text))
    stock.load(0, text, context.save(0))
    continued = stock.decode([Feed(0, [7], 1)])[0][0].logits.copy()
    assert continued == pytest.approx(last_logits(stock, [*text, 7]), abs=0.02)


def test_heads_that_our_loops_cannot_take_keep_snapshots(tmp_path, instructions):
    path = families.write_qwen(tmp_path / "odd.gguf", state=24)
    with (
        closing(Weights(path, instructions=instructions)) as weights,
        closing(LlamaContext(weights, size=64, threads=1, snapshots=4)) as context,
    ):
        assert llama_cpp.llama_n_rs_seq(context.handle) == 4
        assert context.can_roll_back
