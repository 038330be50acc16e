import ctypes
from functools import partial

import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import Graph, quantise
from spectune.runtime.backends.llama.library import ggml
from support.kernels import FLOATS, TYPES, InGgml, block_of, dequantised, random_blocks

types = pytest.mark.parametrize("type_name", TYPES)
few = settings(max_examples=12)
randoms = st.integers(0, 2**32).map(np.random.default_rng)
row_counts = st.integers(1, 50)
widths = st.integers(1, 13) | st.integers(14, 100)
threads = st.integers(1, 3)


def whole_activations(random, width, columns):
    """Values that 8 bits hold exactly, so that only the rounding of floats is left."""
    groups = random.integers(-15, 16, (width, columns // 32, 32))
    groups[..., :2] = random.choice([-1, 1], (*groups.shape[:2], 1)) * [127, 0]
    groups = np.roll(groups, 2 * random.integers(16), -1)
    return np.float32(groups * 2.0 ** random.integers(-6, 3, (*groups.shape[:2], 1))).reshape(
        width, columns
    )


def largest_in_group(values, size=32):
    groups = abs(values).reshape(len(values), -1, size)
    return groups.max(-1).repeat(size, -1)


def rounding(weights, tokens, type_name):
    return 2e-6 * abs(tokens) @ largest_in_group(weights, block_of(type_name)[0]).T


@types
@few
@given(randoms, row_counts, st.integers(1, 5), widths, threads)
def test_a_product_is_float64s(kernels, type_name, random, rows, length, width, threads):
    blocks = random_blocks(random, type_name, rows, length)
    weights = dequantised(blocks, type_name)
    tokens = whole_activations(random, width, weights.shape[1])
    error = abs(kernels.multiply(type_name, blocks, tokens, threads) - tokens @ weights.T)
    assert (error <= rounding(weights, tokens, type_name)).all()


@types
@pytest.mark.parametrize("fill", [None, 0x00, 0x7F, 0x80, 0xFF])
def test_extreme_values_neither_saturate_nor_overflow(kernels, type_name, fill):
    random = np.random.default_rng(0)
    blocks = random_blocks(random, type_name, 17, 2, fill=fill, scales=(65504, -1, 6e-8, 0))
    weights = dequantised(blocks, type_name)
    noise = random.normal(size=weights.shape[1])
    ones, spike = np.ones_like(noise), np.arange(len(noise)) % 32 == 5
    patterns = [ones, -ones, 0 * ones, np.sign(noise), noise, noise**7, 1e4 * spike + noise]
    tokens = np.float32([size * each for each in patterns for size in (1e-25, 1, 1e15)])
    error = abs(kernels.multiply(type_name, blocks, tokens) - np.float64(tokens) @ weights.T)
    # An activation is off by at most half a step, and eight of them may share 250 steps.
    quantising = largest_in_group(np.float64(tokens)) / 62 @ abs(weights).T
    assert (error <= quantising + rounding(weights, tokens, type_name)).all()


@types
def test_a_token_that_is_not_finite_spoils_its_own_results_and_no_others(kernels, type_name):
    random = np.random.default_rng(0)
    blocks = random_blocks(random, type_name, 5, 2)
    tokens = np.float32(random.normal(size=(4, 2 * block_of(type_name)[0])))
    tokens[1, 7], tokens[2, 40] = np.nan, np.inf
    is_finite = np.isfinite(kernels.multiply(type_name, blocks, tokens))
    assert is_finite.tolist() == [[each] * 5 for each in (True, False, False, True)]


@types
@few
@given(randoms, row_counts, widths, threads)
def test_a_tokens_results_do_not_depend_on_width_or_threads(
    kernels, type_name, random, rows, width, threads
):
    blocks = random_blocks(random, type_name, rows, 3)
    tokens = np.float32(random.normal(size=(width, 3 * block_of(type_name)[0])))
    together = kernels.multiply(type_name, blocks, tokens, threads)
    for at in {0, width // 2, width - 1}:
        assert np.array_equal(kernels.multiply(type_name, blocks, tokens[[at]])[0], together[at])


def test_tokens_may_have_any_number_of_dimensions(instructions):
    random, kernels = np.random.default_rng(0), InGgml(instructions)
    blocks, tokens = random_blocks(random, "q8_0", 20, 2), np.float32(random.normal(size=(24, 64)))
    stacked = kernels.multiply("q8_0", blocks, tokens.reshape(2, 3, 4, 64))
    assert np.array_equal(stacked.reshape(24, 20), kernels.multiply("q8_0", blocks, tokens))


@types
@few
@given(randoms, row_counts, st.integers(2, 6), widths, threads, st.booleans())
def test_each_token_meets_its_own_experts(
    instructions, type_name, random, rows, experts, width, threads, shares_input
):
    blocks = random_blocks(random, type_name, experts * rows, 2)
    weights = dequantised(blocks, type_name)
    inputs = whole_activations(random, 2 * width, weights.shape[1]).reshape(width, 2, -1)
    inputs = inputs[:, :1] if shares_input else inputs
    chosen = random.integers(-1, experts, (width, 2), np.int32)  # With -1, a token has no expert.
    with Graph(instructions, threads) as graph:
        packed = graph.weights(blocks.reshape(experts, rows, -1), type_name)
        product = graph.call("mul_mat_id", packed, graph.tensor(inputs), graph.tensor(chosen))
        results = graph.evaluate(product).reshape(width, 2, rows)
        assert type_name == "f32" or graph.buffer_names == {native.BUFFER_NAME}
    for (token, place), expert in np.ndenumerate(chosen):
        own = weights.reshape(experts, rows, -1)[expert] * (expert >= 0)
        activations = inputs[token, [place % inputs.shape[1]]]
        error = abs(results[token, place] - activations @ own.T)
        assert (error <= rounding(own, activations, type_name)).all()


@pytest.mark.parametrize("type_name", native.TYPES)
def test_a_packed_embedding_gives_back_the_files_own_rows(instructions, type_name):
    random = np.random.default_rng(0)
    blocks, ids = random_blocks(random, type_name, 37, 3), np.int32([36, 0, 16, 15, 16])
    with Graph(instructions, 2) as graph:
        packed = graph.weights(blocks, type_name, "token_embd.weight")
        own, stock = (
            graph.evaluate(graph.call("get_rows", table, graph.tensor(ids)))
            for table in (packed, graph.tensor(blocks, type_name))
        )
        assert graph.buffer_names == {native.BUFFER_NAME}
    assert np.array_equal(own, stock)


@pytest.mark.parametrize("type_name", FLOATS)
@few
@given(randoms, row_counts, st.integers(1, 1100), widths)
def test_a_row_of_floats_may_have_any_length(kernels, type_name, random, rows, columns, width):
    blocks = quantise(np.float32(random.normal(size=(rows, columns))), type_name)
    weights = dequantised(blocks, type_name)
    tokens = np.float32(random.normal(size=(width, columns)))
    results = kernels.multiply(type_name, blocks, tokens)
    assert (abs(results - tokens @ weights.T) <= 1e-6 * abs(tokens) @ abs(weights).T).all()
    assert np.array_equal(kernels.multiply(type_name, blocks, tokens[-1:]), results[-1:])


@pytest.mark.parametrize("type_name", ["f16", "bf16", "f8_e4m3"])
def test_every_float_is_read_exactly(kernels, type_name):
    every = np.arange(2**16, dtype=np.uint16) if "16" in type_name else np.uint8(range(256))
    blocks = every[:, None].view(np.uint8)
    results = kernels.multiply(type_name, blocks, np.ones((1, 1), np.float32))
    with np.errstate(invalid="ignore"):
        assert np.array_equal(results.T, dequantised(blocks, type_name), equal_nan=True)


@pytest.mark.parametrize("type_name", ["q4_K", "mxfp4", "f16", "f32"])
@few
@given(randoms, row_counts, st.integers(2, 5), st.integers(1, 3), st.integers(1, 60), threads)
def test_each_head_meets_its_own_matrix_of_a_stack(
    instructions, type_name, random, rows, matrices, sharing, width, threads
):
    blocks = random_blocks(random, type_name, matrices * rows, 2).reshape(matrices, rows, -1)
    columns = 2 * block_of(type_name)[0]
    tokens = np.float32(random.normal(size=(matrices, sharing * width, columns)))
    with Graph(instructions, threads) as graph:
        heads = graph.tensor(tokens.reshape(matrices * sharing, width, columns))
        results = graph.evaluate(graph.call("mul_mat", graph.weights(blocks, type_name), heads))
    multiply = partial(InGgml(instructions).multiply, type_name)
    assert np.array_equal(results, np.ravel(list(map(multiply, blocks, tokens))))


@few
@given(randoms, st.integers(0, 40), row_counts)
def test_a_view_of_some_rows_is_multiplied_as_they_would_be_alone(
    instructions, random, first, rows
):
    blocks = random_blocks(random, "q5_0", 90, 2)
    tokens = np.float32(random.normal(size=(3, 64)))
    row_size = blocks.shape[1]
    with Graph(instructions, 2) as graph:
        whole = graph.weights(blocks, "q5_0")
        view = graph.call("view_2d", whole, 64, rows, row_size, first * row_size)
        results = graph.evaluate(graph.call("mul_mat", view, graph.tensor(tokens)))
    alone = InGgml(instructions).multiply("q5_0", blocks[first : first + rows], tokens)
    assert np.array_equal(results, alone.ravel())


def test_every_type_that_ggml_can_multiply_is_ours():
    """Q8_1 and Q8_K are only for activations, and ggml multiplies no integers and no doubles."""
    name_of = ggml("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    names = [name_of(number).decode() for number in range(llama_cpp.GGML_TYPE_COUNT + 1)]
    live = {name for name in names if "REMOVED" not in name and name != "DEPRECATED"}
    assert live - {"q8_1", "q8_K", "i8", "i16", "i32", "i64", "f64"} == set(TYPES)


def test_a_type_that_we_do_not_know_stays_with_stock(instructions):
    with Graph(instructions) as graph:
        graph.weights(np.zeros((16, 292), np.uint8), "q8_K")
        assert native.BUFFER_NAME not in graph.buffer_names
