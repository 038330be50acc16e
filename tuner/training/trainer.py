"""A head in training: its start, a step of AdamW, and its acceptance on held-out text."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.learned.mentions import KINDS
from spectune.runtime.drafters.learned.network import MATRICES, Floats, Network, Parameters, shapes
from spectune.tuner.training.batches import Indices, Positions, run
from spectune.tuner.training.gradients import MIN_SHARE, loss_and_gradients

BATCH = 320
MEMBERS = 4
"""Of a new head's ensemble."""

_RUN_TOKENS = 16
"""A batch is made of runs of a text, whose tokens mention much the same others."""
_DEPTH_SHARES = (0.7, 0.22, 0.08)
"""Each depth in a draft gets this share of a batch."""
_RATE_BY_WIDTH = 3.0
_MAX_RATE = 0.004
_BETA_1 = 0.9
_BETA_2 = 0.95
_WEIGHT_DECAY = 0.3
_DROPOUT = 0.2

# These three say what the softmax runs over in training, besides the target's choices.
_COMMON_TOKENS = 1024
_RANDOM_TOKENS = 256
_FIRST_MATCH_KIND = 4

_MAX_VOCABULARY = 16384
_VOCABULARY_SHARE = 0.03
"""The output rows of the head's vocabulary take about this share of the target's bytes."""
_SAMPLED_POSITIONS = 8192
_MAX_EVALUATED_POSITIONS = 8192


def new_members(
    positions: Positions, *, taps: int, target_bytes: int, random: np.random.Generator
) -> list[Network]:
    """Returns untrained networks, whose statistics come from a sample of the positions."""
    embeddings, outputs = positions.rows
    sample_size = min(_SAMPLED_POSITIONS, 8 * len(positions))
    indices = random.integers(len(positions), size=sample_size)
    states = positions.states(indices).astype(np.float32)
    width = states.shape[1] // taps
    inner = max(32, width // 256 * 32)
    parameter_shapes = shapes(
        state=states.shape[1], width=width, embedding=embeddings.width, inner=inner
    )
    sharpness = _sharpness(positions, indices, states[:, -width:])
    sampled_tokens = random.integers(len(embeddings.blocks), size=len(indices))
    affordable_tokens = int(_VOCABULARY_SHARE * target_bytes / outputs.blocks.shape[1])
    vocabulary_size = min(max(affordable_tokens, _COMMON_TOKENS), _MAX_VOCABULARY)
    network = Network(
        parameters={},
        mean=states.mean(axis=0),
        spread=states.std(axis=0) + 1e-3,
        embedding_mean=embeddings[sampled_tokens].mean(axis=0),
        sharpness=sharpness,
        vocabulary=_commonest(positions, vocabulary_size),
    )
    return [
        replace(network, parameters=_initial_parameters(parameter_shapes, random))
        for _ in range(MEMBERS)
    ]


def _initial_parameters(
    parameter_shapes: dict[str, tuple[int, ...]], random: np.random.Generator
) -> Parameters:
    parameters = {name: np.zeros(shape, np.float32) for name, shape in parameter_shapes.items()}
    for name in "entry", "up", "down":
        shape = parameter_shapes[name]
        fan_in = shape[1]
        parameters[name] += random.normal(0, 0.7 / fan_in**0.5, shape)
    parameters["carry"] += 1
    return parameters


def _sharpness(positions: Positions, indices: Indices, final_states: Floats) -> Floats:
    """Returns the scale at which those states give the target's gap between its best two logits."""
    outputs = positions.rows.outputs
    best_rows = outputs[positions.choices[indices, 0]]
    second_rows = outputs[positions.choices[indices, 1]]
    unscaled_gaps = ((best_rows - second_rows) * final_states).sum(axis=1)
    shares = positions.shares[indices] + 1e-7
    true_gaps = np.log(shares[:, 0] / shares[:, 1])
    scales = true_gaps / np.maximum(unscaled_gaps, 1e-6)
    return np.array(np.median(scales), np.float32)


class Trainer:
    """It changes its network in place."""

    def __init__(self, network: Network, positions: Positions, random: np.random.Generator) -> None:
        self.network = network
        self.steps = 0
        self._positions = positions
        self._random = random
        self._moments = {
            name: np.zeros((2, *weights.shape), np.float32)
            for name, weights in network.parameters.items()
        }
        self._common_tokens = _commonest(positions, _COMMON_TOKENS)
        self._batches = self._shuffled_batches()

    def step(self, rate_share: float) -> float:
        """Trains on one batch, at that share of the full learning rate. Returns the loss."""
        positions = self._positions
        indices = next(self._batches)
        depths = 1 + self._random.choice(len(_DEPTH_SHARES), BATCH, p=_DEPTH_SHARES)
        depths = np.minimum(depths, positions.earlier[indices])
        batch = positions.batch(self.network, indices, depths)
        self._apply_dropout(batch.inputs)
        tokens = self._softmax_tokens(indices)
        loss, gradients = loss_and_gradients(
            self.network, positions, at=indices, batch=batch, tokens=tokens
        )
        self.steps += 1
        full_rate = min(_RATE_BY_WIDTH / self.network.width, _MAX_RATE)
        self._apply_adamw(gradients, learning_rate=rate_share * full_rate)
        return loss

    def _shuffled_batches(self) -> Iterator[Indices]:
        """Yields every position once in each epoch, which cuts the runs at other places."""
        (usable,) = self._positions.earlier.nonzero()
        whole_batches = math.ceil(len(usable) / BATCH) * BATCH
        while True:
            rolled = np.roll(usable, self._random.integers(len(usable)))
            runs = np.resize(rolled, whole_batches).reshape(-1, _RUN_TOKENS)
            yield from self._random.permutation(runs).reshape(-1, BATCH)

    def _apply_dropout(self, inputs: Floats) -> None:
        is_kept = self._random.integers(256, size=inputs.shape, dtype=np.uint8) >= 256 * _DROPOUT
        inputs *= is_kept * np.float32(1 / (1 - _DROPOUT))

    def _softmax_tokens(self, indices: Indices) -> NDArray[np.int32]:
        """Returns the tokens that this batch's softmax runs over, in order."""
        positions = self._positions
        mentioned = positions.mentioned[indices]
        kinds = positions.kinds[indices]
        follows_match = (kinds >= _FIRST_MATCH_KIND) & (kinds < KINDS)
        parts = [
            self._common_tokens,
            positions.choices[indices][positions.shares[indices] >= MIN_SHARE],
            mentioned[follows_match],
            mentioned[_RUN_TOKENS - 1 :: _RUN_TOKENS],
            self._random.choice(self.network.vocabulary, _RANDOM_TOKENS),
        ]
        return np.unique(np.concatenate(parts, axis=None))

    def _apply_adamw(self, gradients: Parameters, learning_rate: float) -> None:
        """Updates the parameters. It overwrites the gradients, which serve as scratch space."""
        parameters = self.network.parameters
        bias_correction = (1 - _BETA_2**self.steps) ** 0.5 / (1 - _BETA_1**self.steps)
        for name, gradient in gradients.items():
            mean, mean_square = self._moments[name]
            mean *= _BETA_1
            mean += (1 - _BETA_1) * gradient
            mean_square *= _BETA_2
            mean_square += (1 - _BETA_2) * np.square(gradient, out=gradient)
            denominator = np.sqrt(mean_square, out=gradient) + 1e-10
            change = np.divide(mean, denominator, out=gradient)
            if name in MATRICES:
                parameters[name] *= 1 - learning_rate * _WEIGHT_DECAY
            parameters[name] -= learning_rate * bias_correction * change


def acceptance(network: Network, positions: Positions) -> list[float]:
    """Returns how often the head's token is the target's favourite, at each depth of a draft.

    A depth counts only where the draft's tokens before it came true.
    """
    indices = positions.earlier.nonzero()[0]
    stride = len(indices) // _MAX_EVALUATED_POSITIONS + 1
    indices = indices[::stride]
    rates: list[float] = []
    for depth in range(1, len(_DEPTH_SHARES) + 1):
        if not len(indices):
            break
        batches = np.array_split(indices, len(indices) // BATCH + 1)
        drafted = np.concatenate(
            [_favourites(network, positions, batch, depth=depth) for batch in batches]
        )
        is_favourite = drafted == positions.choices[indices, 0]
        rates.append(round(float(is_favourite.mean()), 4))

        next_indices = np.minimum(indices + 1, len(positions) - 1)
        came_true = drafted == positions.tokens[next_indices]
        is_same_example = positions.earlier[next_indices] > positions.earlier[indices]
        indices = next_indices[came_true & is_same_example]
    return rates


def _favourites(
    network: Network, positions: Positions, indices: Indices, *, depth: int
) -> NDArray[np.int32]:
    """Returns the head's best token at each position, among the same tokens as when it serves."""
    depths = np.full(len(indices), depth)
    result = run(network, positions.batch(network, indices, depths))
    tokens = np.union1d(network.vocabulary, positions.mentioned[indices])
    rows, columns, kinds = positions.mentions_among(indices, tokens)
    logits = network.final_state(result.forecast) @ positions.rows.outputs[tokens].T
    mentioned_logits = logits[rows, columns] + result.bonuses[rows, kinds]
    logits[:, ~np.isin(tokens, network.vocabulary)] = -np.inf
    logits[rows, columns] = mentioned_logits
    favourites: NDArray[np.int32] = tokens[logits.argmax(axis=1)]
    return favourites


def _commonest(positions: Positions, count: int) -> NDArray[np.int32]:
    """Returns the `count` tokens that the target chose most, sorted by id.

    Those that it never chose rank by id, which most tokenizers give by frequency.
    """
    vocabulary_size = len(positions.rows.outputs.blocks)
    votes = np.bincount(
        positions.choices.ravel(), weights=positions.shares.ravel(), minlength=vocabulary_size
    )
    ranked = np.argsort(-votes, kind="stable")
    return np.sort(ranked[:count]).astype(np.int32)
