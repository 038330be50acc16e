"""One gated block that predicts the target's next final state, and which tokens will recur.

It reads the target's state at the last verified token, the embedding of the token after that and,
deeper in a draft, its own last activations. The target's output matrix turns its forecast into
logits. Training and serving share this code, and differ only in how they multiply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.learned.mentions import KINDS
from spectune.runtime.sampling.logits import TopRow

Floats = NDArray[np.float32]
Parameters = dict[str, Floats]

MATRICES = ("entry", "up", "down", "exit")
# These two set how fast the carry's gate and the bonuses learn beside the rest.
CARRY_SCALE = 0.3
BONUS_SCALE = 2.0


@dataclass(frozen=True, slots=True)
class Network:
    parameters: Parameters
    mean: Floats
    spread: Floats
    """Each number in a state has a mean and a spread. The last `width` are the final state's."""
    embedding_mean: Floats
    sharpness: Floats
    """This scales a final state of unit size so that it gives the target's own logits."""
    vocabulary: NDArray[np.int32]
    """The tokens that it may propose even if the text has not mentioned them, in order."""

    @property
    def width(self) -> int:
        return len(self.parameters["carry"])

    @property
    def inner(self) -> int:
        return len(self.parameters["entry"])

    def standardised(self, states: NDArray[Any]) -> Floats:
        """Returns the states with a mean of 0 and a spread of 1. Their taps must have unit size."""
        return (states.astype(np.float32) - self.mean) / self.spread

    def inputs(self, states: Floats, embeddings: Floats, previous: Floats) -> Floats:
        return np.concatenate([states, unit(embeddings - self.embedding_mean), previous], axis=1)

    def final_state(self, forecast: Floats) -> Floats:
        """Turns a standardised forecast into the state that the output matrix takes."""
        state: Floats = self.mean[-self.width :] + self.spread[-self.width :] * forecast
        return state * self.sharpness


class Question(NamedTuple):
    """Asks what follows `text`. `state` is the target's, at the last token that it has verified."""

    text: NDArray[np.int32]
    state: Floats
    previous: Floats | None
    """What the head made of the token before, unless that is the verified one."""
    wants_row: bool = True


class Answer(NamedTuple):
    row: TopRow | None
    last: Floats


class Activations(NamedTuple):
    forecast: Floats
    """The predicted final state, standardised."""
    bonuses: Floats
    """These are added to a token's logit, by its kind of mention."""
    last: Floats
    """This is an input for the next token of the same draft."""
    entered: Floats
    opened: Floats
    mixed: Floats
    carried: Floats
    """These four are for the gradients."""


def shapes(state: int, width: int, embedding: int, inner: int) -> dict[str, tuple[int, ...]]:
    return {
        "entry": (inner, state + embedding + inner),
        "best_kind": (KINDS, inner),
        "up": (2 * inner, inner),
        "down": (inner, inner),
        "exit": (width + 1 + KINDS, inner),
        "exit_bias": (width + 1 + KINDS,),
        "carry": (width,),
    }


def forward(
    network: Network,
    multiply: Callable[[str, Floats], Floats],
    inputs: Floats,
    final: Floats,
    best_kinds: NDArray[np.integer[Any]],
) -> Activations:
    """Runs the block. `final` is the end of the standardised states.

    A gate carries it straight through, since it already leans towards the words that are coming.
    """
    parameters = network.parameters
    width = network.width
    entered = multiply("entry", inputs) + parameters["best_kind"][best_kinds]
    opened = multiply("up", unit(entered))
    gate = opened[:, : network.inner]
    value = opened[:, network.inner :]
    mixed = entered + multiply("down", gate * sigmoid(gate) * value)
    last = unit(mixed)
    exits = multiply("exit", last) + parameters["exit_bias"]
    carried = CARRY_SCALE * exits[:, width, None]
    forecast = exits[:, :width] + carried * parameters["carry"] * final
    bonuses = BONUS_SCALE * exits[:, width + 1 :]
    return Activations(
        forecast=forecast,
        bonuses=bonuses,
        last=last,
        entered=entered,
        opened=opened,
        mixed=mixed,
        carried=carried,
    )


def sigmoid(values: Floats) -> Floats:
    result: Floats = 0.5 + 0.5 * np.tanh(0.5 * values)
    return result


def size_of(rows: Floats) -> Floats:
    sizes: Floats = np.sqrt(np.square(rows).mean(axis=-1, keepdims=True) + 1e-12)
    return sizes


def unit(rows: Floats) -> Floats:
    """Scales each row to a mean square of 1."""
    return rows / size_of(rows)


def unit_taps(states: Floats, taps: int) -> Floats:
    """Scales each tapped layer's part of each state to a mean square of 1."""
    by_tap = states.reshape(*states.shape[:-1], taps, -1)
    return unit(by_tap).reshape(states.shape)
