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
    """It knew one drafter that runs a model, one load, and no price for a change of shape."""
    return state | {
        "version": 2,
        "verify_costs": _curve(state["verify_costs"]),
        "draft_costs": {_ONLY_MODEL: _curve(state["draft_costs"])},
        "learners": {name: _regime(each) for name, each in state["learners"].items()},
    }


def _curve(curve: dict[str, Any]) -> dict[str, Any]:
    """The two new terms come before the last three, unlearned."""
    mean, rows = curve["mean"], curve["matrix"]
    rows = [[*row[:-3], 0.0, 0.0, *row[-3:]] for row in rows]
    new = [[0.0] * (len(mean) + 2) for _ in range(2)]
    new[0][-5], new[1][-4] = _CHANGE_VARIANCES
    return {"mean": [*mean[:-3], 0.0, 0.0, *mean[-3:]], "matrix": [*rows[:-3], *new, *rows[-3:]]}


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
