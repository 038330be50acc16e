"""What goes into a step: the rule that drafts for it, and why that one was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from spectune.runtime.draft import Draft
from spectune.runtime.drafters.pool import DraftContext


class Rule(Protocol):
    """Asks the drafters for tokens, deciding after each whether to go on and with which drafter."""

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        """A draft for each request, in a batch that holds `width` tokens without them."""


@dataclass(frozen=True, slots=True)
class Plan:
    arm: str
    rule: Rule
    motive: Literal["exploit", "explore", "probe"] = "exploit"
    retry: int | str | None = None
    """The batch width, or the drafter, that the step is there to time again."""
    is_once: bool = False

    @property
    def is_repeatable(self) -> bool:
        """Whether it may serve further steps of the same requests."""
        return not self.is_once and self.motive != "probe"
