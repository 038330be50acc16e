"""The loss, and its gradients by hand: one block is too little to need a framework."""

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.learned.mentions import KINDS
from spectune.runtime.drafters.learned.network import (
    BONUS_SCALE,
    CARRY_SCALE,
    Activations,
    Floats,
    Network,
    Parameters,
    sigmoid,
    size_of,
    unit,
)
from spectune.tuner.training.batches import Batch, Indices, Positions, run

_STATE_WEIGHT = 10.0
"""Of the error in the foretold state, which says far more of a token than its few choices do."""


def loss_and_gradients(
    network: Network, positions: Positions, at: Indices, batch: Batch, tokens: NDArray[np.int32]
) -> tuple[float, Parameters]:
    """The softmax runs over `tokens` alone, which are sorted and hold all the target's choices."""
    result, outputs, count = run(network, batch), positions.rows.outputs[tokens], len(at)
    rows, places, kinds = positions.mentions_among(at, tokens)
    logits = network.final_state(result.forecast) @ outputs.T
    logits[rows, places] += result.bonuses[rows, kinds]
    logits -= logits.max(axis=1, keepdims=True)
    slopes = np.exp(logits)
    totals = slopes.sum(axis=1, keepdims=True)
    chosen, shares = (
        (np.arange(count)[:, None], tokens.searchsorted(positions.choices[at])),
        positions.shares[at],
    )
    errors = result.forecast - network.standardised(positions.states(at))[:, -network.width :]
    loss = (shares * (np.log(totals) - logits[chosen])).sum() / count
    loss += _STATE_WEIGHT * np.square(errors).mean()

    slopes *= shares.sum(axis=1, keepdims=True) / (totals * count)
    slopes[chosen] -= shares / count
    by_forecast = slopes @ outputs * (network.sharpness * network.spread[-network.width :])
    by_forecast += 2 * _STATE_WEIGHT / errors.size * errors
    sums = np.bincount(rows * KINDS + kinds, slopes[rows, places], count * KINDS)
    by_bonus = sums.reshape(count, KINDS).astype(by_forecast.dtype)
    return float(loss), _backward(network, batch, result, by_forecast, by_bonus)


def _backward(
    network: Network, batch: Batch, result: Activations, by_forecast: Floats, by_bonus: Floats
) -> Parameters:
    parameters, by_carry = network.parameters, by_forecast * batch.final
    by_gate = CARRY_SCALE * (by_carry @ parameters["carry"])[:, None]
    by_exit = np.concatenate([by_forecast, by_gate, BONUS_SCALE * by_bonus], axis=1)
    by_mixed = _through_unit(result.mixed, by_exit @ parameters["exit"])
    gate, value = np.split(result.opened, 2, axis=1)
    openness, by_product = sigmoid(gate), by_mixed @ parameters["down"]
    slope = openness * (1 + gate * (1 - openness))
    by_opened = np.concatenate([by_product * value * slope, by_product * gate * openness], axis=1)
    by_entered = by_mixed + _through_unit(result.entered, by_opened @ parameters["up"])
    return {
        "entry": by_entered.T @ batch.inputs,
        "best_kind": np.eye(KINDS, dtype=by_entered.dtype)[batch.best_kinds].T @ by_entered,
        "up": by_opened.T @ unit(result.entered),
        "down": by_mixed.T @ (gate * openness * value),
        "exit": by_exit.T @ result.last,
        "exit_bias": by_exit.sum(axis=0),
        "carry": (result.carried * by_carry).sum(axis=0),
    }


def _through_unit(rows: Floats, slopes: Floats) -> Floats:
    scaled = unit(rows)
    along: Floats = scaled * (slopes * scaled).mean(axis=1, keepdims=True)
    return (slopes - along) / size_of(rows)
