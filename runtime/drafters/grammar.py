"""Drafts the tokens that a request's grammar forces, which are certain to be accepted."""

from contextlib import suppress

from spectune.runtime.errors import RequestError
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import DraftToken, Outcome, Pass


class GrammarDrafter:
    """It has no state: the request's constraint follows the text."""

    def start(self, sequence: Sequence) -> None:
        pass

    def backlog(self, sequence: Sequence) -> int | None:
        return 0 if sequence.request.constraint else None

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        """It is never behind."""

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> DraftToken | None:
        constraint = sequence.request.constraint
        with suppress(RequestError):  # If the grammar has failed, verifying will say so.
            if constraint and (token := constraint.forced(after)) is not None:
                return DraftToken("grammar", token, 1.0)
        return None

    def grade(self, sequence: Sequence) -> list[Outcome]:
        return []

    def finish(self, sequence: Sequence) -> None:
        pass
