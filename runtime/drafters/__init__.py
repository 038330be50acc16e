"""Sources of draft tokens, one a file, behind one interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spectune.runtime.draft import (
    MAX_DRAFT_TOKENS,
    NO_DRAFT,
    Draft,
    DraftToken,
    Outcome,
    Pass,
    Work,
)
from spectune.runtime.kvcache.slots import DrafterCache
from spectune.runtime.model import Row
from spectune.runtime.sampling.sequence import Sequence

_MIN_DOUBT = 0.002


class Features(NamedTuple):
    """What is known of a draft token before it is verified."""

    kind: str
    """Tokens of one kind share an acceptance model, which is saved under this name."""
    values: list[float]
    """Until the weights are learned, the first stands for the log odds of acceptance."""


def log_odds(probability: float) -> float:
    if not _MIN_DOUBT < probability < 1 - _MIN_DOUBT:
        probability = min(max(probability, _MIN_DOUBT), 1 - _MIN_DOUBT)
    return math.log(probability / (1 - probability))


def confidence_features(proposal: DraftToken, is_alternative: bool) -> Features:
    kind = f"{proposal.drafter} rival" if is_alternative else proposal.drafter
    return Features(kind, [log_odds(proposal.confidence)])


@dataclass(frozen=True, slots=True)
class Traits:
    """Holds all that the tuner, the saved state and the export know of a drafter."""

    runs_model: bool = False
    """A drafter that runs a model may fall behind the text, has its passes timed, and is asked only
    where that pays. It also gets a grid of fixed arms. Any other is asked at every position."""
    block_tokens: int = 1
    """How many tokens one pass of its model yields."""
    max_depth: int = MAX_DRAFT_TOKENS
    """How far beyond the text it can propose."""
    takes_guesses: bool = False
    """Whether it answers the next query with no pass, if this one's `guess` comes true."""
    needs_logits: bool = False
    """Whether it is shown the target's rows."""
    is_certain: bool = False
    """Whether its tokens are always accepted."""
    is_optional: bool = False
    """Whether it sits requests out when it takes more time than it saves."""
    max_draft_tokens: int = MAX_DRAFT_TOKENS
    """The most nodes that it may have in one tree."""
    spec_type: str | None = None
    """llama-server's nearest `--spec-type`, if it has one."""
    features: Callable[[DraftToken, bool], Features] = confidence_features
    """Describes one of its tokens, given whether that is an alternative to its favourite."""


class Query(NamedTuple):
    """Asks for the token that follows a request's text and then `after`."""

    sequence: Sequence
    after: list[int]
    idle_work: Work | None = None
    """Work that does not depend on the answer. A drafter may call it while its model runs."""
    width: int = 1
    """A drafter may fill a narrower pass out to this, so that its shape stays the same."""
    length: int = MAX_DRAFT_TOKENS
    """The most tokens that this step will ask it for along one path."""
    guess: int | None = None
    """A token that may well be the answer. Two tokens cost a small model little more than one."""


class Drafter(DrafterCache, ABC):
    """A drafter that keeps state for each conversation also overrides `DrafterCache`'s methods."""

    name: str
    """The name appears on its tokens, in the metrics and in the saved state."""
    traits: Traits = Traits()

    @abstractmethod
    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        """Answers one query for each of several requests. Runs of a model are added to `passes`."""

    def start(self, sequence: Sequence) -> None:
        """Takes on a request. Anything slow waits for the first query, which may never come."""

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        """Returns what it must process before it proposes, or None if it cannot draft at all."""
        return 0

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        """Processes up to `count` of those tokens in one pass, and proposes nothing."""

    def whole_draft(self, sequence: Sequence, *, room: int, max_depth: int, forks: int) -> Draft:
        """Returns a tree of its own shape, if it is the kind that no rule asks token by token."""
        return NO_DRAFT

    def update(self, sequence: Sequence) -> list[Outcome]:
        """Follows a step, and returns the outcomes that it has settled."""
        return []

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        """Takes the rows that followed the first `known` tokens, and then each node."""

    def finish(self, sequence: Sequence) -> None:
        """Lets go of a request."""
