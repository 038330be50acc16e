"""On our kernels, a row of logits depends on the text before it and on nothing else."""

import random
from contextlib import closing

import numpy as np
import pytest

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.model import Feed
from support import families

TOKENS = 70
WRITERS = families.WRITERS | {"latent": families.write_latent}


@pytest.fixture(scope="module", params=["135M", "135M Q4_K_M", *WRITERS])
def model(request, small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("same")
    if request.param == "135M":
        return small_model
    if request.param == "135M Q4_K_M":
        return request.getfixturevalue("small_q4_model")
    written = WRITERS[request.param](folder / "floats.gguf")
    library.quantise(written, folder / "quantised.gguf", "Q8_0")
    return folder / "quantised.gguf"


@pytest.fixture(scope="module")
def weights(model):
    with closing(Weights(model, instructions=best_instruction_set())) as loaded:
        yield loaded


def open_context(weights, threads, **options):
    options = {"size": 512, "flash_attention": "on", "slots": 2, "trees": True} | options
    return closing(LlamaContext(weights, threads=threads, **options))


def words(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def one_at_a_time(weights, text, **options):
    with open_context(weights, 1, **options) as context:
        return [context.decode([Feed(0, [token], 1)])[0][0].logits.copy() for token in text]


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_width_threads_and_another_request_move_no_logit(weights, cache):
    if cache == "q8_0" and weights.architecture == "deepseek2":
        pytest.skip("its keys are no multiple of a block")
    text, widths, rows = words(0, TOKENS), random.Random(1), []
    with open_context(weights, 2, cache_types=(cache, cache)) as context:
        while len(rows) < len(text):
            feed = text[len(rows) :][: widths.choice([1, 2, 3, 7, 20])]
            other = Feed(0, words(len(rows), widths.choice([1, len(feed), 5])), 1)
            own = context.decode([other, Feed(1, feed, len(feed))])[1]
            rows += [row.logits.copy() for row in own]
            if not weights.is_recurrent and widths.random() < 0.3:  # Later cells fill its holes.
                context.keep(0, len(context.cached[0]) // 2)
    assert np.array_equal(rows, one_at_a_time(weights, text, cache_types=(cache, cache)))


def test_trees_and_swapping_out_move_no_logit(weights):
    if weights.is_recurrent:
        pytest.skip("a recurrent state cannot fork")
    text, rows = words(2, TOKENS), []
    with open_context(weights, 2) as context:
        for at in range(0, len(text), 2):
            # The true path is the last branch, so it leaves holes before its cells.
            tree = Feed(0, [text[at], *words(at, 3), text[at + 1]], 5, (-1, 0, 1, 0, 0))
            own = context.decode([tree])[0]
            rows += [own[0].logits.copy(), own[4].logits.copy()]
            context.follow(0, 4)
            if at == 40:
                context.load(0, list(context.cached[0]), context.save(0))
    assert np.array_equal(rows, one_at_a_time(weights, text))


def test_predictions_are_stocks_but_for_rounding(model, weights):
    vocabulary = weights.vocabulary
    text = vocabulary.tokenize("The capital of France is Paris, on the Seine.", add_special=False)

    def probabilities(loaded):
        with open_context(loaded, 2) as context:
            logits = np.array([row.logits for row in context.decode([Feed(0, text, len(text))])[0]])
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    with closing(Weights(model)) as stock:
        expected, own = probabilities(stock), probabilities(weights)
    assert (expected * np.log(expected / own)).sum(axis=1).mean() < 0.02
