"""A long text gets the tokens that one call to llama.cpp would give it."""

import random

import pytest

from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
from spectune.runtime.backends.llama.model.vocabulary import TooManyTokensError
from spectune.runtime.sandbox.cancellation import checking
from support.daemon import ROOT

UNITS = ["w1", " w2", " ", "  ", "\n", "'s", "漢字", "🦊", "123", "<s>", "<|im_end|>", "the", "."]


@pytest.fixture(scope="module", params=["tiny_model", "small_model"], ids=["SPM", "BPE"])
def vocabulary(request):
    tokenizer = Tokenizer(request.getfixturevalue(request.param))
    yield tokenizer.vocabulary
    tokenizer.close()


@pytest.mark.parametrize("seed", range(8))
def test_chunks_join_to_the_tokens_of_the_whole(vocabulary, seed):
    chance = random.Random(seed)
    units = [*chance.sample(UNITS, chance.randint(2, 8)), "a", ",", "\t"]
    text = "".join(chance.choices(units, k=20_000))
    if not seed:
        text = "".join(each.read_text() for each in sorted((ROOT / "runtime").glob("*.py")))
    parses = seed % 4 != 3
    whole = vocabulary._tokenize(text, True, parses)
    assert vocabulary.tokenize(text, add_special=True, parse_special=parses) == whole


def test_text_past_the_limit_is_left_unread_and_estimated(vocabulary):
    checks, unit = [], "one two three. "
    each = len(vocabulary.tokenize(unit * 100, add_special=False)) / 100
    with checking(lambda: checks.append(1)), pytest.raises(TooManyTokensError) as refusal:
        vocabulary.tokenize(unit * 10**6, add_special=False, limit=100)
    assert refusal.value.estimate == pytest.approx(each * 10**6, rel=0.02)
    assert 0 < len(checks) < 10
