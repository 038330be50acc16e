from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Removal:
    numbers: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


P = "tuner.policy."
B = "bandit."


def N(**k):
    return Removal({a.replace("__", "."): v for a, v in k.items()})


def R(*p):
    return Removal(dict(zip(p[::2], p[1::2])))


def M(n, f):
    return Removal(methods={n: f})


NUMBERS = {}
MECHANISMS = {
    "guards": R(
        P + "adaptive._MIN_RATE",
        1,
        P + "adaptive._CAUTION",
        0,
        P + "proposer._BORROWED_GAIN_DISCOUNT",
        0,
    ),
    "tile": R(B + "curve._TILE_SD", 0),
    "bend": R(B + "curve._BEND_SD", 0),
    "drifts": R(B + "curve._WIDTH_DRIFT_SD", 0, B + "curve._DEPTH_DRIFT_SD", 0),
    "outlier": R(B + "curve._OUTLIER_SDS", 1e9),
    "pace jump": R(B + "curve._MAX_PACE_JUMP", 0),
    "warm": R(B + "cost._WARM_UP_RATIO", 1e9),
    "retry sd": R(B + "cost._RETRY_SD", 0),
    "prefill sd": R(B + "cost._PREFILL_SD", 0),
    "sample s": R(B + "cost._SAMPLE_SECONDS", 0),
    "likeness": R(B + "length._PROMPT_LIKENESS_SD", 1e9),
    "stake": R(B + "length._FIRST_STAKE_TOKENS", 1e9),
    "lengths": M(B + "length.AnswerLengths.observe", lambda *a: None),
    "runs": R(B + "stopping._EASY_PROBABILITY", 0),
    "hoped": R(B + "policy._HOPED_SPEEDUP", 1.001),
    "kept on reset": R(B + "policy._SAMPLES_KEPT_ON_RESET", 0),
    "cheap probe": R(B + "policy._CHEAP_PROBE_SHARE", 0),
    "upset ratio": R(B + "policy._UPSET_RATIO", 1),
    "sharp": R(B + "epsilon._SHARPNESS", 0),
    "sample sd": R(B + "estimate._PRIOR_SAMPLE_SD", 0),
    "offset": R(P + "acceptance._OFFSET_RATE", 0),
    "rise": R(P + "chain._RISE", 0),
    "good": R(P + "chain._GOOD_PROBABILITY", 0),
    "sure": R(P + "proposer._SURE_PROBABILITY", 1),
    "asked": R(P + "proposer._MAX_ASKED_TOKENS", 99),
    "hope": R(P + "tree._HOPE", 1),
    "hope0": R(P + "tree._HOPE", 0),
    "caught": R(P + "tuner._CAUGHT_UP_TOKENS", 2),
    "backoff": M(P + "backoff.Backoff.observe", lambda *a: None),
    "recycle": Removal(settings={"recycle": False}),
    "precision": R(B + "logistic._PRIOR_PRECISION", 4),
}
