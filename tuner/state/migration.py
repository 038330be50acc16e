"""Brings state that an earlier release saved up to today's format."""

from typing import Any

_ONLY_MODEL = "model"
_CHANGE_VARIANCES = 0.15**2, 0.075**2
_RENAMED_KINDS = {
    "both": ["model agreed"],
    "outvoted copy": ["model outvoted"],
    "pooled copy": ["pooled suffix"],
    "pooled": ["pooled datastore", "pooled recycled"],
}


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state in format 2.

    Format 1 has one drafter that runs a model, one load, and no price for a change of shape.
    """
    return state | {
        "version": 2,
        "verify_costs": _curve(state["verify_costs"]),
        "draft_costs": {_ONLY_MODEL: _curve(state["draft_costs"])},
        "learners": {name: _regime(regime) for name, regime in state["learners"].items()},
    }


def _curve(curve: dict[str, Any]) -> dict[str, Any]:
    """Adds the two terms for a change of shape, unlearned, before the curve's last three."""
    mean = curve["mean"]
    rows = [_with_new_terms(row) for row in curve["matrix"]]
    new_rows = [[0.0] * (len(mean) + 2) for _ in range(2)]
    new_rows[0][-5] = _CHANGE_VARIANCES[0]
    new_rows[1][-4] = _CHANGE_VARIANCES[1]
    return {"mean": _with_new_terms(mean), "matrix": [*rows[:-3], *new_rows, *rows[-3:]]}


def _with_new_terms(values: list[float]) -> list[float]:
    return [*values[:-3], 0.0, 0.0, *values[-3:]]


def _regime(regime: dict[str, Any]) -> dict[str, Any]:
    return regime | {
        "gain": {_ONLY_MODEL: regime["gain"]},
        "outlook": {_ONLY_MODEL: regime["outlook"]},
        "calibrators": {
            name: regression
            for kind, regression in regime["calibrators"].items()
            for name in _RENAMED_KINDS.get(kind, [kind])
        },
    }
