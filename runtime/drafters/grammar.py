"""Drafts the tokens that a request's grammar forces, which are certain to be accepted."""

from contextlib import suppress

from spectune.runtime.draft import DraftToken, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.errors import RequestError
from spectune.runtime.sampling.sequence import Sequence


class GrammarDrafter(Drafter):
    """It has no state: the request's constraint follows the text."""

    name = "grammar"
    traits = Traits(is_certain=True)

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        return 0 if sequence.request.constraint else None

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        return [self._forced(query.sequence, query.after) for query in queries]

    def _forced(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        constraint = sequence.request.constraint
        if not constraint:
            return None
        with suppress(RequestError):  # If the grammar has failed, verifying will say so.
            token = constraint.forced(after)
            if token is not None:
                return DraftToken(self.name, token, 1.0)
        return None
