"""How drafts are chosen."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spectune.runtime.draft import MAX_DRAFT_TOKENS, WindowSizes
from spectune.tuner.config.fields import (
    Count,
    Length,
    Positive,
    Section,
    Share,
    UserPath,
    Weight,
    split_commas,
)

LLAMA_SERVER_N_MAX = 3
NGRAM_SIZES = ((2, 3), (3, 7), (6, 7), (12, 31), (8, 15))
"""The (match, length) pairs of llama-server's ngram-simple that `spectune best` chooses among.
It copies at least what it matches. Every other pair is also scored beside each draft setting."""


def _sizes(text: str) -> WindowSizes | None:
    found = re.fullmatch(r"(\d{1,3}) *, *(\d{1,3}) *, *(\d{1,3})", text.strip())
    if not found:
        return None
    columns, ngram, guesses = map(int, found.groups())
    return WindowSizes(columns, ngram, guesses)


def _lookahead(text: str) -> str:
    if text in ("auto", "off"):
        return text
    sizes = _sizes(text)
    if not sizes or min(sizes) < 1 or sizes.ngram < 2:
        raise ValueError("it is auto, off or W,N,G: from 1, 2 and 1 up, as in 5,4,5")
    if sizes.rows > MAX_DRAFT_TOKENS:
        rows = sizes.rows + 1
        most = MAX_DRAFT_TOKENS + 1
        raise ValueError(f"that takes (W + G) × (N − 1) = {rows} rows, and a batch has {most}")
    return text


def _verifiable(length: int) -> int:
    return min(length, MAX_DRAFT_TOKENS)


class TunerConfig(Section):
    tune: bool = True
    """With --no-tune, the setting that the next four flags give is the only arm."""
    spec_draft_n_max: Annotated[Count, AfterValidator(_verifiable)] | None = None
    """A length for the grid; 63 at most is used. With --no-tune, 3 by default; 0 is target-only."""
    spec_draft_p_min: Share | None = None
    """A confidence threshold that joins the grid. With --no-tune, 0 by default."""
    spec_ngram_simple_size_n: Positive = 12
    """With --no-tune and --spec-type ngram-simple, the tokens that must match earlier text."""
    spec_ngram_simple_size_m: Annotated[Positive, AfterValidator(_verifiable)] = 48
    """How many tokens are then copied, in place of a model's draft; 63 at most is used."""
    arms: Literal["all", "fixed"] = "all"
    """With fixed, only target-only and the grid play: no adaptive arm, no suffix drafter."""
    draft_lengths: Annotated[
        tuple[Length, ...], Field(min_length=1, max_length=32), BeforeValidator(split_commas)
    ] = (1, 2, 3, 4, 5, 7, 11, 16)
    """The grid's lengths."""
    draft_thresholds: Annotated[
        tuple[Share, ...], Field(min_length=1, max_length=32), BeforeValidator(split_commas)
    ] = (0, 0.3, 0.5, 0.75, 0.9, 0.95)
    """The grid's thresholds."""
    adaptive_n_max: Annotated[Length, Field(ge=1)] = 31
    """The adaptive arm's longest draft. Only near-certain copies get this far."""
    tree_tokens: Length = MAX_DRAFT_TOKENS
    """The most tokens in one of its trees, all branches together; 0 drafts only chains."""
    memory_tokens: Count = 65536
    """Earlier output that the suffix drafter may copy from, for each API key; 0 turns it off."""
    recycle: bool = True
    """Draft from the target's own runner-up tokens."""
    lookahead: Annotated[str, AfterValidator(_lookahead)] = "auto"
    """With W,N,G, lookahead decoding at those sizes is the only arm. auto and off use none."""
    datastore: UserPath | None = None
    """A file from `spectune datastore build`, to draft from."""
    datastore_max_matches: Positive = 5000
    """The most uses of a suffix that one lookup reads."""
    datastore_max_draft_tokens: Positive = 64
    """The most tokens from the datastore in one draft."""
    datastore_continuation_tokens: Positive = 10
    """The longest continuation that is drafted from it."""
    epsilon: Share = 0.15
    """The share of steps that explore among the arms that are not quarantined."""
    optimism: Annotated[float, Field(ge=0, le=5)] = 0.25
    """Standard errors by which a batch width's cost is discounted, so doubtful ones get timed."""
    sample_tokens: Positive = 16
    """Tokens in one sample. A single step says too little to count as one."""
    half_life_tokens: Annotated[int, Field(ge=1, le=65536)] = 256
    """How soon a sample loses half its weight in choosing the leader."""
    min_samples: Positive = 3
    """Samples before an arm is judged."""
    quarantine_below: Share = 0.9
    """An arm is quarantined below this share of the leader's speed."""
    quarantine_errors: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Standard errors by which it must be below, so that bad luck is not enough."""
    probe_steps: Positive = 128
    """Steps between recovery probes."""
    probe_share: Share = 0.02
    """The most time that probes may take. An idle draft model's catch-up is costly."""
    adaptive_probe_share: Share = 0.0025
    """The same beside the adaptive arm, which has the draft model catch up when that pays."""
    probe_tokens: Annotated[Length, Field(ge=1)] = 32
    """Recent tokens that the draft model proposes for in hindsight as it catches up."""
    change_weight: Weight = 0.05
    """The weight of one step in the moving average that detects a task change."""
    change_margin: Annotated[float, Field(gt=0)] = 0.3
    """How far that average must stray from its reference."""
    change_steps: Positive = 30
    """For how many steps running."""
    change_tokens: Count = 176
    """And for how many tokens. Less is a passage of one answer, such as code after a quote."""
    change_cooldown_steps: Count = 50
    """Steps after a reset that only build the new reference."""
    tuner_seed: int | None = None
    """Seeds exploration. Random by default."""

    @property
    def is_adaptive(self) -> bool:
        return self.tune and self.arms == "all"

    @property
    def has_fixed_ngram(self) -> bool:
        """Whether the one arm of --no-tune copies from earlier text."""
        return False

    @property
    def pinned_lookahead(self) -> WindowSizes | None:
        return _sizes(self.lookahead)

    @model_validator(mode="before")
    @classmethod
    def _pins_lookahead(cls, values: Any) -> Any:
        if isinstance(values, dict) and _sizes(str(values.get("lookahead"))):
            return values | {"tune": False, "spec_draft_n_max": 0}
        return values
