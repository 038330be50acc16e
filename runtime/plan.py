"""What goes into a step: the rule that drafts for it, and all that a rule may see and do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from spectune.runtime.draft import MAX_DRAFT_TOKENS, Draft, DraftToken, Work
from spectune.runtime.request import Request


class RequestView(Protocol):
    """A running request, as a rule sees it. A rule can change nothing through it."""

    @property
    def request(self) -> Request: ...

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, and the answer so far."""

    @property
    def room(self) -> int:
        """The most tokens that its draft may have in this step."""

    @property
    def max_depth(self) -> int:
        """The most of those tokens that could be accepted."""

    @property
    def branches(self) -> int:
        """How many times this step's drafts may fork, all requests together."""

    @property
    def chain_length(self) -> int | None:
        """The length of its last draft, or None if that was a tree."""

    def catch_up_tokens(self, drafter: str) -> int | None:
        """Returns what the drafter must process before it proposes, or None if it cannot draft."""


class Drafters(Protocol):
    """What a rule may ask of the drafters. No token that it gets breaks the request's grammar."""

    def clock(self) -> float:
        """Returns the engine's time, in seconds."""

    def look_up(self, view: RequestView, names: list[str], after: list[int]) -> list[DraftToken]:
        """Returns what those drafters, which run no model, propose after the text and `after`."""

    def propose(
        self,
        name: str,
        paths: Mapping[RequestView, list[DraftToken]],
        *,
        idle_work: Mapping[RequestView, Work] | None = None,
        width: int = 1,
        length: int = MAX_DRAFT_TOKENS,
        guesses: Mapping[RequestView, int | None] | None = None,
    ) -> dict[RequestView, DraftToken]:
        """Returns one drafter's token after each request's path, where it has one.

        The requests share one pass of its model. `drafters.Query` explains the keywords.
        """

    def catch_up(self, view: RequestView, name: str, count: int) -> None:
        """Has a drafter process `count` of the tokens that it is behind by, in one pass."""

    def whole_draft(self, view: RequestView, name: str, forks: int) -> Draft:
        """Returns the tree of a drafter that shapes its own, with at most so many forks."""


class Decision(NamedTuple):
    drafts: list[Draft]
    """There is one draft for each request, in order."""
    idle_work: Sequence[Work] = ()
    """What the rule wants done while the target verifies them. Its time is charged to nobody."""


class Rule(Protocol):
    """Decides each draft. It asks the drafters for tokens, and after each whether to go on."""

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        """Drafts for those requests, in a batch that holds `width` tokens without their drafts."""


@dataclass(frozen=True, slots=True)
class Plan:
    arm: str
    rule: Rule
    motive: Literal["exploit", "explore", "probe"] = "exploit"
    retry: int | str | None = None
    """The batch width, or the drafter, that the step is there to time again."""

    @property
    def is_repeatable(self) -> bool:
        """Whether it may serve further steps of the same requests."""
        return self.motive != "probe"
