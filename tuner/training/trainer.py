"""A head in training: its start, a step of AdamW, and its marks on held-out text."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.learned.mentions import KINDS
from spectune.runtime.drafters.learned.network import MATRICES, Network, shapes
from spectune.tuner.training.batches import Positions, run
from spectune.tuner.training.gradients import loss_and_gradients

BATCH = 320

_DEPTH_SHARES = (0.7, 0.22, 0.08)
"""Each depth in a draft gets this share of a batch."""
_MOMENTUM, _MEMORY, _DECAY, _DROPOUT = 0.9, 0.95, 0.1, 0.1
_COMMON_TOKENS, _RANDOM_TOKENS, _ROWS_WITH_ALL_MENTIONS, _FIRST_MATCH_KIND = 1024, 256, 24, 4
"""What the softmax runs over in training, besides the target's choices."""
_MOST_VOCABULARY, _VOCABULARY_SHARE = 16384, 0.03
"""The second is of the target's bytes."""
_SAMPLE = 8192
_MOST_MARKED = 8192


def new_network(
    positions: Positions, taps: int, target_bytes: int, random: np.random.Generator
) -> Network:
    at = random.integers(len(positions), size=min(_SAMPLE, 8 * len(positions)))
    states, (embeddings, outputs) = positions.states(at).astype(np.float32), positions.rows
    width = states.shape[1] // taps
    inner = max(32, width // 128 * 32)
    parameters = {
        name: np.zeros(shape, np.float32)
        for name, shape in shapes(states.shape[1], width, embeddings.width, inner).items()
    }
    for name in "entry", "up", "down":
        parameters[name] += random.normal(
            0, 0.7 / parameters[name].shape[1] ** 0.5, parameters[name].shape
        )
    parameters["carry"] += 1
    first, second = (outputs[positions.choices[at, rank]] for rank in (0, 1))
    gaps, shares = ((first - second) * states[:, -width:]).sum(axis=1), positions.shares[at] + 1e-7
    sharpness = np.median(np.log(shares[:, 0] / shares[:, 1]) / np.maximum(gaps, 1e-6))
    size = int(_VOCABULARY_SHARE * target_bytes / outputs.blocks.shape[1])
    return Network(
        parameters,
        states.mean(axis=0),
        states.std(axis=0) + 1e-3,
        embeddings[random.integers(len(embeddings.blocks), size=len(at))].mean(axis=0),
        np.array(sharpness, np.float32),
        _commonest(positions, min(max(size, _COMMON_TOKENS), _MOST_VOCABULARY)),
    )


class Trainer:
    def __init__(self, network: Network, random: np.random.Generator) -> None:
        self.network = copied(network)
        self.steps = 0
        self._random = random
        self._moments = {n: np.zeros((2, *e.shape), "f4") for n, e in network.parameters.items()}
        self._common: tuple[Positions, NDArray[np.int32]] | None = None

    def step(self, positions: Positions, pace: float) -> float:
        """Returns the loss. `pace` is the share of the full learning rate."""
        network, random = self.network, self._random
        if not self._common or self._common[0] is not positions:
            self._common = positions, _commonest(positions, _COMMON_TOKENS)
        at = random.choice(positions.earlier.nonzero()[0], BATCH)
        depths = 1 + random.choice(len(_DEPTH_SHARES), BATCH, p=_DEPTH_SHARES)
        batch = positions.batch(network, at, np.minimum(depths, positions.earlier[at]))
        is_kept = random.integers(256, size=batch.inputs.shape, dtype=np.uint8) >= 256 * _DROPOUT
        batch.inputs[:] *= is_kept * np.float32(1 / (1 - _DROPOUT))
        mentioned, kinds = positions.mentioned[at], positions.kinds[at]
        parts = [
            self._common[1],
            positions.choices[at],
            mentioned[(kinds >= _FIRST_MATCH_KIND) & (kinds < KINDS)],
            mentioned[:_ROWS_WITH_ALL_MENTIONS],
            random.choice(network.vocabulary, _RANDOM_TOKENS),
        ]
        tokens = np.unique(np.concatenate(parts, axis=None))
        loss, gradients = loss_and_gradients(network, positions, at, batch, tokens)
        self.steps += 1
        rate = pace * min(1 / network.inner, 0.004)
        unbias = (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        for name, gradient in gradients.items():
            mean, square = self._moments[name]
            mean *= _MOMENTUM
            mean += (1 - _MOMENTUM) * gradient
            square *= _MEMORY
            square += (1 - _MEMORY) * np.square(gradient, out=gradient)
            change = np.divide(mean, np.sqrt(square, out=gradient) + 1e-10, out=gradient)
            network.parameters[name] *= 1 - rate * _DECAY * (name in MATRICES)
            network.parameters[name] -= rate * unbias * change
        return loss


def acceptance(network: Network, positions: Positions) -> list[float]:
    """How often each position of a draft is the target's favourite, once those before came true."""
    at, shares = positions.earlier.nonzero()[0], list[float]()
    at = at[:: len(at) // _MOST_MARKED + 1]
    while len(at) and len(shares) < len(_DEPTH_SHARES):
        parts = np.array_split(at, len(at) // BATCH + 1)
        best = np.concatenate([_favourites(network, positions, e, len(shares) + 1) for e in parts])
        shares.append(round(float((best == positions.choices[at, 0]).mean()), 4))
        after = np.minimum(at + 1, len(positions) - 1)
        at = after[
            (best == positions.tokens[after]) & (positions.earlier[after] > positions.earlier[at])
        ]
    return shares


def copied(network: Network) -> Network:
    return replace(network, parameters={n: e.copy() for n, e in network.parameters.items()})


def _favourites(
    network: Network, positions: Positions, at: NDArray[np.intp], depth: int
) -> NDArray[np.int32]:
    """Among the same tokens as when it serves."""
    result = run(network, positions.batch(network, at, np.full(len(at), depth)))
    tokens = np.union1d(network.vocabulary, positions.mentioned[at])
    rows, places, kinds = positions.mentions_among(at, tokens)
    logits = network.final_state(result.forecast) @ positions.rows.outputs[tokens].T
    raised = logits[rows, places] + result.bonuses[rows, kinds]
    logits[:, ~np.isin(tokens, network.vocabulary)] = -np.inf
    logits[rows, places] = raised
    favourites: NDArray[np.int32] = tokens[logits.argmax(axis=1)]
    return favourites


def _commonest(positions: Positions, count: int) -> NDArray[np.int32]:
    """In order. Those never chosen go by id, which most tokenizers give by frequency."""
    size = len(positions.rows.outputs.blocks)
    votes = np.bincount(positions.choices.ravel(), positions.shares.ravel(), size)
    return np.sort(np.argsort(-votes, kind="stable")[:count]).astype(np.int32)
