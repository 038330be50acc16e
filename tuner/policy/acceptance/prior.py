"""What is believed of acceptance before any text has been seen. `scripts/fit_prior.py` writes it.

Confidence predicts acceptance in much the same way for any pair of models. So one pair's figures
are the start for every drafter that runs a model, and a few answers' evidence outweighs them.
"""

from importlib.resources import files

from pydantic import BaseModel, TypeAdapter

FILE = files(__package__) / "prior.json"
ANY_MODEL = "*"
"""In the names of kinds, this stands for whichever drafter runs a model."""


class Prior(BaseModel):
    weights: dict[str, list[float]]
    """Of each kind of token's regression."""
    histogram: list[float]
    """The shares of an `AcceptanceHistogram`'s cells."""


PRIORS = TypeAdapter(dict[str, Prior])
"""The keys are the regimes."""


def prior_of(regime: str) -> Prior:
    return PRIORS.validate_json(FILE.read_bytes())[regime]
