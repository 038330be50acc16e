from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.backends.llama.ggml.graph import Graph, quantise
from support.kernels import Attention, InGgml, dequantised

few = settings(max_examples=20)
sizes = st.sampled_from([1, 6, 32, 64, 80, 136])


def random_attention(random, heads, sharing, tokens, cells, key_size, value_size, seen=0.7):
    return Attention(
        np.float32(random.normal(0, 3, (heads * sharing, tokens, key_size))),
        np.float16(random.normal(size=(heads, cells, key_size))),
        np.float16(random.normal(size=(heads, cells, value_size))),
        np.float16(np.where(random.random((tokens, cells)) < seen, 0, -np.inf)),
    )


@st.composite
def attentions(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    counts = [draw(st.integers(1, most)) for most in (3, 3, 60, 150)]
    if draw(st.booleans()):  # So many cells are summed in parts, and not as many by every token.
        counts[2:] = draw(st.integers(1, 6)), draw(st.sampled_from([1080, 2050, 4100]))
    seen = draw(st.sampled_from([0.02, 0.5, 0.95, 1]))
    case = random_attention(random, *counts, draw(sizes), draw(sizes), seen)
    case.softcap = draw(st.sampled_from([0.0, 5.0]))
    if draw(st.booleans()):
        case.sinks = np.float32(random.normal(0, 4, len(case.queries)))
    if draw(st.booleans()):  # Without positions, a repeated token repeats its key.
        case.keys[:, ::2] = case.keys[:, :1]
    return case


@few
@given(attentions(), st.integers(1, 4))
def test_attention_is_float64s(kernels, case, threads):
    assert abs(kernels.attend(case, threads) - case.reference()).max() < 2e-5


@pytest.mark.parametrize("sharpness", [0, 1e-20, 30, 1e20])
def test_attention_takes_extreme_scores_and_values(kernels, sharpness):
    case = random_attention(np.random.default_rng(0), 1, 2, 3, 70, 32, 32)
    case.queries *= sharpness
    case.values[:] = 65504 * np.sign(case.values)
    case.mask[0, ::2] = -3
    assert abs(kernels.attend(case) - case.reference()).max() < 65504 * 1e-4


@few
@given(attentions(), st.integers(1, 4), st.randoms())
def test_a_tokens_result_depends_only_on_what_it_sees(kernels, case, threads, random):
    """Alone, on one thread, with its cells in another order and nobody else's between them."""
    together, token = kernels.attend(case, threads), random.randrange(len(case.mask))
    cells = np.flatnonzero(case.mask[token] == 0).tolist() or [0]
    random.shuffle(cells)
    alone = replace(
        case,
        queries=case.queries[:, [token]],
        keys=case.keys[:, cells],
        values=case.values[:, cells],
        mask=case.mask[[token]][:, cells],
    )
    assert np.array_equal(kernels.attend(alone)[0], together[token])


def test_a_long_prompt_gives_what_its_tokens_give_one_at_a_time(instructions):
    """It passes 4,096 cells, where the parts double. Its 48 heads take two rounds."""
    kernels = InGgml(instructions)
    case = random_attention(np.random.default_rng(0), 1, 48, 60, 4130, 16, 16)
    case.mask = np.triu(np.full_like(case.mask, -np.inf), 4071)
    together = kernels.attend(case, 3)
    assert abs(together - case.reference()).max() < 2e-5
    for token in 0, 24, 25, 59:
        alone = replace(case, queries=case.queries[:, [token]], mask=case.mask[[token]])
        assert np.array_equal(kernels.attend(alone, 2)[0], together[token])


@pytest.mark.parametrize("type_name", ["f32", "bf16", "q8_0", "q4_0"])
def test_requests_read_their_own_cells_of_any_type_of_cache(instructions, type_name):
    random = np.random.default_rng(0)
    cases = [random_attention(random, 2, 2, 3, 40, 64, 32) for _ in range(2)]
    stored = [quantise(np.float32(random.normal(size=(2, 90, n))), type_name) for n in (64, 32)]
    cells = np.int32(random.permutation(90)[:80].reshape(2, 40))
    cells[1, 30:] = -1
    with Graph(instructions, 2) as graph:
        result = graph.call(
            "flash_attn_ext_rows",
            graph.tensor(np.stack([case.queries for case in cases])),
            *(graph.tensor(each, type_name) for each in stored),
            graph.tensor(np.stack([case.mask[None] for case in cases])),
            graph.tensor(cells),
            *(Attention.scale, 0.0, 0.0),
        )
        results = graph.evaluate(result).reshape(2, 3, 4, 32)
    for case, own, result in zip(cases, cells, results, strict=True):
        case.keys, case.values = (dequantised(each, type_name)[:, own] for each in stored)
        case.mask[:, own < 0] = -np.inf
        assert abs(result - case.reference()).max() < 2e-5
