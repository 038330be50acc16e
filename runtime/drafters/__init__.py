"""Sources of guesses, one a file, behind one interface."""

from abc import ABC, abstractmethod
from typing import Protocol

from spectune.runtime.model import Row
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Draft, DraftToken, Outcome, Pass


class Drafter(Protocol):
    def start(self, sequence: Sequence) -> None:
        """Takes on a request. Anything dear waits for the first guess, which may never come."""

    def backlog(self, sequence: Sequence) -> int | None:
        """Tokens to read before the next guess; None if it cannot draft for this request."""

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        """Reads up to `count` tokens of its backlog in one pass, and guesses nothing."""

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> DraftToken | None:
        """The token to follow the sequence and then `after`. Model runs are added to `passes`."""

    def grade(self, sequence: Sequence) -> list[Outcome]:
        """Catches up with a step, and returns the guesses whose truth has become known."""

    def finish(self, sequence: Sequence) -> None: ...


class Listener(ABC):
    """A drafter that learns from the target's own logits."""

    @abstractmethod
    def hear(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        """Takes the rows that followed the first `known` tokens, and then each guess."""
