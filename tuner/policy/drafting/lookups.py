"""What one request's lookups offer after a path. Some of it is found before it is needed."""

from spectune.runtime.drafters.pool import DraftContext
from spectune.tuner.policy.acceptance.estimator import Candidate, RequestAcceptance
from spectune.tuner.policy.drafter_set import DrafterSet

Path = tuple[int, ...]

MIN_REACH = 0.3
"""Even a free place is not worth the search for a token that is reached less often."""


class Lookups:
    def __init__(self, drafters: DrafterSet, acceptance: RequestAcceptance) -> None:
        self._drafters = drafters
        self._acceptance = acceptance
        self._certain: list[str] = []
        self._lookups: list[str] = []
        self._foreseen: dict[Path, list[Candidate]] = {}
        self._foreseen_at = 0
        """The length of the text that those paths start from."""

    def prepare(self, context: DraftContext) -> None:
        ready = [name for name in context.drafters if context.catch_up_tokens(name) is not None]
        self._certain = [name for name in self._drafters.certain if name in ready]
        self._lookups = [name for name in self._drafters.lookups if name in ready]

    def after(self, context: DraftContext, path: Path, may_fork: bool) -> list[Candidate]:
        """Likeliest first."""
        if self._foreseen and not may_fork:
            since = tuple(context.sequence.tokens[self._foreseen_at :])
            if (found := self._foreseen.get(since + path)) is not None:
                return found
            if not path:
                self._foreseen = {}
        if self._certain and (forced := context.look_up(self._certain, [*path])):
            return [Candidate(forced[0], 1.0)]
        offered = context.look_up(self._lookups, [*path])
        return self._acceptance.of_lookups(offered, may_fork=may_fork)

    def foresee(self, context: DraftContext, draft: list[Candidate], deadline: float) -> None:
        """While a chain is verified, follows its likeliest endings as the next step would."""
        tokens, reach, endings = tuple([each.proposal.token for each in draft]), 1.0, []
        self._foreseen = {}
        for length, taken in enumerate([*draft, None]):
            if reach < MIN_REACH or context.timings.clock() > deadline:
                break
            # A sure token leaves too little to its alternatives to look for them.
            if not taken or taken.probability < 1 - MIN_REACH:
                for proposal, probability in self.after(context, tokens[:length], may_fork=True):
                    if not taken or proposal.token != taken.proposal.token:
                        endings.append((reach * probability, (*tokens[:length], proposal.token)))
            reach *= taken.probability if taken else 0
        foreseen: dict[Path, list[Candidate]] = {}
        for _, path in sorted(endings, reverse=True):
            reach, limit = 1.0, len(path) + context.max_depth
            while reach > MIN_REACH and len(path) < limit and context.timings.clock() < deadline:
                found = foreseen[path] = self.after(context, path, may_fork=False)
                if not found:
                    break
                path, reach = (*path, found[0].proposal.token), reach * found[0].probability
        self._foreseen, self._foreseen_at = foreseen, len(context.sequence.tokens)
