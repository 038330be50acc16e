"""Brings state that an earlier release saved up to today's format."""

from typing import Any

_ONLY_MODEL = "model"
_RENAMED_KINDS = {
    "both": ["model agreed"],
    "outvoted copy": ["model outvoted"],
    "pooled copy": ["pooled suffix"],
    "pooled": ["pooled datastore", "pooled recycled"],
}


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It knew one drafter that runs a model, and only the load of one request."""
    return state | {
        "version": 2,
        "draft_costs": {_ONLY_MODEL: state["draft_costs"]},
        "learners": {name: _regime(each) for name, each in state["learners"].items()},
    }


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
