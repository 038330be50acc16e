"""Draft tokens, the trees that they form, and what became of them."""

from collections.abc import Callable
from typing import NamedTuple

MAX_DRAFT_TOKENS = 63
"""With the token before it, a draft then fills the rows of logits that a context sets aside."""
MIN_SHARE = 0.02
"""An alternative with less of its drafter's vote is not worth the time to weigh it."""
PADDING = "padding"
"""Stands for the drafter of a token that only fills a batch out."""
WINDOW = "window"
"""Stands for the drafter of a token in the lookahead window."""

Work = Callable[[], object]
"""Something to do while a model runs."""

_CHAIN = tuple(range(-1, MAX_DRAFT_TOKENS))


class DraftToken(NamedTuple):
    """What one drafter proposes at one position."""

    drafter: str
    token: int
    confidence: float
    """A model's probability among its ten best tokens; otherwise its share of the vote."""
    match_tokens: int = 0
    """For a token that was looked up, how many tokens before it matched."""
    support: int = 0
    """For a token that was looked up, how many earlier uses stand behind it."""
    from_memory: bool = False
    """For a copy, whether it comes from an earlier request's output."""
    coupled: "DraftToken | None" = None
    """For a sampled request, what a model proposes once it is given the target's random noise."""
    alternatives: "tuple[DraftToken, ...]" = ()
    """The drafter's next choices for the same position, likeliest first."""


class Draft(NamedTuple):
    """A tree to verify. Each node has its parent's index, where -1 is the last true token."""

    nodes: tuple[DraftToken, ...] = ()
    parents: tuple[int, ...] = ()

    @classmethod
    def chain(cls, nodes: list[DraftToken]) -> "Draft":
        return cls(tuple(nodes), _CHAIN[: len(nodes)])

    @property
    def is_chain(self) -> bool:
        return self.parents == _CHAIN[: len(self.parents)]

    @property
    def forks(self) -> int:
        return len(self.parents) - len(set(self.parents))


NO_DRAFT = Draft()


class Outcome(NamedTuple):
    """What a drafter proposed after the true text, drafted or not, beside the target's token."""

    position: int
    """The token's index in the request's output."""
    proposal: DraftToken
    target_token: int

    @property
    def is_hit(self) -> bool:
        return self.proposal.token == self.target_token


class Pass(NamedTuple):
    """One run of a drafter's model."""

    drafter: str
    width: int
    seconds: float
    repeats: int
    """How often its shape has been repeated, as `ShapeHistory` counts it."""


class WindowSizes(NamedTuple):
    """W, N and G of lookahead decoding."""

    columns: int
    ngram: int
    guesses: int

    @property
    def rows(self) -> int:
        return (self.columns + self.guesses) * (self.ngram - 1) - 1
