"""What one request's lookups offer after a path. Some of it is found before it is needed."""

from spectune.runtime.plan import Drafters, RequestView
from spectune.tuner.policy.acceptance.estimator import Candidate, RequestAcceptance
from spectune.tuner.policy.drafter_set import DrafterSet

Path = tuple[int, ...]

MIN_REACH = 0.3
"""Even a free place is not worth the search for a token that is reached less often."""


class Lookups:
    def __init__(self, drafter_set: DrafterSet, acceptance: RequestAcceptance) -> None:
        self._drafter_set = drafter_set
        self._acceptance = acceptance
        self._certain: list[str] = []
        self._lookups: list[str] = []
        self._precomputed: dict[Path, list[Candidate]] = {}
        self._precomputed_at = 0
        """The length of the text that those paths start from."""

    def prepare(self, view: RequestView) -> None:
        """Notes which drafters the request has."""

        def available(names: list[str]) -> list[str]:
            return [name for name in names if view.catch_up_tokens(name) is not None]

        self._certain = available(self._drafter_set.certain)
        self._lookups = available(self._drafter_set.lookups)

    def after(
        self, drafters: Drafters, view: RequestView, path: Path, *, may_fork: bool
    ) -> list[Candidate]:
        """Returns the candidates that follow the text and then the path, likeliest first."""
        if self._precomputed and not may_fork:
            new_tokens = tuple(view.tokens[self._precomputed_at :])
            candidates = self._precomputed.get(new_tokens + path)
            if candidates is not None:
                return candidates
            if not path:  # The last step ended in a way that was not expected.
                self._precomputed = {}
        if self._certain and (forced := drafters.look_up(view, self._certain, list(path))):
            return [Candidate(forced[0], 1.0)]
        proposals = drafters.look_up(view, self._lookups, list(path))
        return self._acceptance.of_lookups(proposals, may_fork=may_fork)

    def precompute(
        self, drafters: Drafters, view: RequestView, draft: list[Candidate], deadline: float
    ) -> None:
        """While a chain is verified, follows its likeliest endings as the next step would."""
        self._precomputed = {}
        precomputed: dict[Path, list[Candidate]] = {}
        for path in self._likely_endings(drafters, view, draft, deadline):
            reach = 1.0
            max_length = len(path) + view.max_depth
            while reach > MIN_REACH and len(path) < max_length and drafters.clock() < deadline:
                candidates = self.after(drafters, view, path, may_fork=False)
                precomputed[path] = candidates
                if not candidates:
                    break
                path = (*path, candidates[0].proposal.token)
                reach *= candidates[0].probability
        self._precomputed = precomputed
        self._precomputed_at = len(view.tokens)

    def _likely_endings(
        self, drafters: Drafters, view: RequestView, draft: list[Candidate], deadline: float
    ) -> list[Path]:
        """Returns what the step may add, likeliest first: a start of the draft, and one more."""
        tokens = tuple([candidate.proposal.token for candidate in draft])
        endings = []
        reach = 1.0
        for length, drafted in enumerate([*draft, None]):
            if reach < MIN_REACH or drafters.clock() > deadline:
                break
            accepted = tokens[:length]
            # A sure token leaves too little to its alternatives to look for them.
            if not drafted or drafted.probability < 1 - MIN_REACH:
                for proposal, probability in self.after(drafters, view, accepted, may_fork=True):
                    if not drafted or proposal.token != drafted.proposal.token:
                        endings.append((reach * probability, (*accepted, proposal.token)))
            if drafted:
                reach *= drafted.probability
        return [path for _, path in sorted(endings, reverse=True)]
