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

MIN_SHARE = 0.01
"""The target's less likely choices are left out of the loss."""
_STATE_WEIGHT = 10.0
"""This weighs the predicted state's error. A state says far more than a token's few choices do."""


def loss_and_gradients(
    network: Network, positions: Positions, at: Indices, batch: Batch, tokens: NDArray[np.int32]
) -> tuple[float, Parameters]:
    """Returns the loss at the positions `at`, and its gradient for each parameter.

        loss = cross-entropy with the target's choices
               + _STATE_WEIGHT × mean squared error of the predicted final state

    The softmax runs over `tokens` alone, which are sorted and hold the target's choices.
    """
    count = len(at)
    result = run(network, batch)
    output_matrix = positions.rows.outputs[tokens]
    rows, columns, kinds = positions.mentions_among(at, tokens)
    logits = network.final_state(result.forecast) @ output_matrix.T
    logits[rows, columns] += result.bonuses[rows, kinds]
    logits -= logits.max(axis=1, keepdims=True)
    exponentials = np.exp(logits)
    totals = exponentials.sum(axis=1, keepdims=True)

    shares = positions.shares[at]
    is_chosen = shares >= MIN_SHARE
    chosen_rows = is_chosen.nonzero()[0]
    chosen = (chosen_rows, tokens.searchsorted(positions.choices[at][is_chosen]))
    chosen_shares = shares[is_chosen]
    row_shares = (shares * is_chosen).sum(axis=1, keepdims=True)
    true_states = network.standardised(positions.states(at))[:, -network.width :]
    errors = result.forecast - true_states
    loss = (chosen_shares * (np.log(totals[chosen_rows, 0]) - logits[chosen])).sum() / count
    loss += _STATE_WEIGHT * np.square(errors).mean()

    grad_logits = exponentials  # The array is large, so it is reused in place.
    grad_logits *= row_shares / (totals * count)
    grad_logits[chosen] -= chosen_shares / count
    state_scale = network.sharpness * network.spread[-network.width :]
    grad_forecast = (grad_logits @ output_matrix) * state_scale
    grad_forecast += 2 * _STATE_WEIGHT / errors.size * errors
    sums_by_kind = np.bincount(
        rows * KINDS + kinds, weights=grad_logits[rows, columns], minlength=count * KINDS
    )
    grad_bonuses = sums_by_kind.reshape(count, KINDS).astype(grad_forecast.dtype)
    gradients = _backward(
        network, batch, result, grad_forecast=grad_forecast, grad_bonuses=grad_bonuses
    )
    return float(loss), gradients


def _backward(
    network: Network,
    batch: Batch,
    result: Activations,
    *,
    grad_forecast: Floats,
    grad_bonuses: Floats,
) -> Parameters:
    """Goes through `forward` in reverse. Each `grad_x` is the loss's gradient by `x`."""
    parameters = network.parameters
    grad_carry = grad_forecast * batch.final
    grad_carry_gate = CARRY_SCALE * (grad_carry @ parameters["carry"])[:, None]
    grad_exit = np.concatenate([grad_forecast, grad_carry_gate, BONUS_SCALE * grad_bonuses], axis=1)
    grad_mixed = _through_unit(result.mixed, grad_exit @ parameters["exit"])

    gate, value = np.split(result.opened, 2, axis=1)
    gate_sigmoid = sigmoid(gate)
    silu_slope = gate_sigmoid * (1 + gate * (1 - gate_sigmoid))
    grad_product = grad_mixed @ parameters["down"]
    grad_gate = grad_product * value * silu_slope
    grad_value = grad_product * gate * gate_sigmoid
    grad_opened = np.concatenate([grad_gate, grad_value], axis=1)
    grad_entered = grad_mixed + _through_unit(result.entered, grad_opened @ parameters["up"])

    one_hot_kinds = np.eye(KINDS, dtype=grad_entered.dtype)[batch.best_kinds]
    return {
        "entry": grad_entered.T @ batch.inputs,
        "best_kind": one_hot_kinds.T @ grad_entered,
        "up": grad_opened.T @ unit(result.entered),
        "down": grad_mixed.T @ (gate * gate_sigmoid * value),
        "exit": grad_exit.T @ result.last,
        "exit_bias": grad_exit.sum(axis=0),
        "carry": (result.carried * grad_carry).sum(axis=0),
    }


def _through_unit(rows: Floats, grad_scaled: Floats) -> Floats:
    """Returns the gradient by `rows`, given the gradient by `unit(rows)`."""
    scaled = unit(rows)
    along: Floats = scaled * (grad_scaled * scaled).mean(axis=1, keepdims=True)
    return (grad_scaled - along) / size_of(rows)
