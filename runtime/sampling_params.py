"""How a request's tokens are drawn. The names and the defaults are llama-server's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

STAGES = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
"""The samplers' names, by the letter that stands for each in a sampler sequence."""
USUAL_ORDER = tuple(STAGES[letter] for letter in "edskypmxt")
BANNED = -1e9
"""The bias that bans a token. It is finite, so that a grammar can still force the token."""
RANDOM_SEEDS = (-1, 2**32 - 1)
"""To llama.cpp, either asks for a random seed."""


class SamplerChain(Protocol):
    """Samplers with the state of one answer. It sees only true tokens, so it never rolls back."""

    def candidates(
        self, logits: NDArray[np.float32], history: list[int]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Returns the tokens that are left to draw from, and their logits after the temperature."""


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    samplers: tuple[str, ...] = USUAL_ORDER
    min_keep: int = 0
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    start_chain: Callable[["Sampling"], SamplerChain] | None = field(default=None, compare=False)
    """Makes llama.cpp's samplers. `samplers.with_chain` sets it if `needs_chain` is true."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 0 or self.top_k == 1

    @property
    def uses_dry(self) -> bool:
        is_on = self.dry_multiplier > 0 and self.dry_base >= 1 and self.dry_penalty_last_n != 0
        return is_on and "dry" in self.samplers

    @property
    def needs_chain(self) -> bool:
        """Says if it takes more than penalties, top-k, top-p, min-p and temperature, in order."""
        return (
            self.samplers != USUAL_ORDER
            or self.uses_dry
            or self.min_keep > 1
            or self.typical_p < 1
            or self.top_n_sigma > 0
            or self.xtc_probability > 0
            or self.dynatemp_range > 0
            or self.mirostat > 0
        )

    def settings(self) -> dict[str, Any]:
        return {
            setting.name: getattr(self, setting.name) for setting in fields(self) if setting.compare
        }


GREEDY = Sampling(temperature=0.0)
