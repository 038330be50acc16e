"""Every drafter, for every running request. This is what stands behind a rule's `Drafters`."""

from collections import abc
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from spectune.runtime.draft import MAX_DRAFT_TOKENS, NO_DRAFT, Draft, DraftToken, Work
from spectune.runtime.drafters import Drafter, Query
from spectune.runtime.drafters.fixed import fixed_drafts
from spectune.runtime.drafters.running import RunningRequest
from spectune.runtime.drafters.timings import Stopwatch
from spectune.runtime.errors import RequestError
from spectune.runtime.plan import RequestView
from spectune.runtime.request import Constraint, Pinned, Request
from spectune.runtime.sampling.sequence import Sequence


class DrafterPool:
    def __init__(self, drafters: Mapping[str, Drafter], clock: Callable[[], float]) -> None:
        self.clock = clock
        self.stopwatch = Stopwatch(clock)
        self._drafters = drafters
        self._running: dict[Request, RunningRequest] = {}
        models = [name for name, drafter in drafters.items() if drafter.traits.runs_model]
        self._first_model = models[0] if models else ""
        """It drafts for the requests that pin their own setting."""

    def __getitem__(self, request: Request) -> RunningRequest:
        return self._running[request]

    def start(self, sequence: Sequence, without: Collection[str]) -> None:
        is_pinned = self._is_pinned(sequence.request)
        drafters = {
            name: drafter
            for name, drafter in self._drafters.items()
            if name not in without and (name == self._first_model or not is_pinned)
        }
        running = RunningRequest(sequence, drafters, self.stopwatch, is_pinned=is_pinned)
        self._running[sequence.request] = running
        for name, drafter in drafters.items():
            started_at = self.clock()
            drafter.start(sequence)
            self.stopwatch.charge_start(name, started_at)

    def finish(self, request: Request) -> None:
        running = self._running.pop(request)
        if not self._running:
            self.stopwatch.forget_starts()
        running.drop_drafters()

    def pinned_drafts(self, views: abc.Sequence[RequestView]) -> list[Draft]:
        settings = {view: view.request.pinned or Pinned(0) for view in views}
        return fixed_drafts(self, self._first_model, settings)

    def look_up(self, view: RequestView, names: list[str], after: list[int]) -> list[DraftToken]:
        running = self._running[view.request]
        running.update_lookups()
        query = Query(running.sequence, after)
        timings = self.stopwatch.timings
        proposals = []
        for name in names:
            started_at = self.clock()
            (proposal,) = running.drafters[name].propose([query], timings.passes)
            timings.seconds[name] += self.clock() - started_at
            if proposal and (usable := _usable(proposal, query)):
                proposals.append(usable)
        return proposals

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
        queries = {}
        for view, path in paths.items():
            running = self._running[view.request]
            if name not in running.drafters or len(path) >= running.max_depth:
                continue
            if not self._drafters[name].traits.runs_model:
                running.update_lookups()
            after = [node.token for node in path]
            work = idle_work.get(view) if idle_work else None
            guess = guesses.get(view) if guesses else None
            queries[view] = Query(running.sequence, after, work, width, length, guess)
        if not queries:
            return {}
        started_at = self.clock()
        passes = self.stopwatch.timings.passes
        proposals = self._drafters[name].propose(list(queries.values()), passes)
        self.stopwatch.charge(name, started_at)
        usable_proposals = {}
        for (view, query), proposal in zip(queries.items(), proposals, strict=True):
            if proposal and (usable := _usable(proposal, query)):
                usable_proposals[view] = usable
        return usable_proposals

    def catch_up(self, view: RequestView, name: str, count: int) -> None:
        running = self._running[view.request]
        started_at = self.clock()
        running.drafters[name].catch_up(running.sequence, count, self.stopwatch.timings.passes)
        self.stopwatch.charge(name, started_at)

    def whole_draft(self, view: RequestView, name: str, forks: int) -> Draft:
        running = self._running[view.request]
        if name not in running.drafters:
            return NO_DRAFT
        return running.drafters[name].whole_draft(
            running.sequence, room=running.room, max_depth=running.max_depth, forks=forks
        )

    def _is_pinned(self, request: Request) -> bool:
        """With no draft model, a request's own length is only a limit on the plan's drafts."""
        if request.pinned is None:
            return False
        return request.pinned.n_max == 0 or bool(self._first_model)


def _usable(proposal: DraftToken, query: Query) -> DraftToken | None:
    allowed: DraftToken | None = proposal
    if constraint := query.sequence.request.constraint:
        allowed = _within_grammar(constraint, proposal, query.after)
    # An end token is never worth a row: the row before it yields it anyway.
    if not allowed or query.sequence.vocabulary.is_end(allowed.token):
        return None
    return allowed


def _within_grammar(
    constraint: Constraint, proposal: DraftToken, after: list[int]
) -> DraftToken | None:
    """Returns the drafter's best choices among those that could be accepted, coupled ones too."""

    def best_allowed(favourite: DraftToken) -> DraftToken | None:
        choices = (favourite, *favourite.alternatives)
        allowed = [choice for choice in choices if constraint.allows([*after, choice.token])]
        if not allowed:
            return None
        return allowed[0]._replace(alternatives=tuple(allowed[1:]))

    with suppress(RequestError):  # If the grammar has failed, verifying will say so.
        coupled = best_allowed(proposal.coupled) if proposal.coupled else None
        plain = best_allowed(proposal) or coupled
        if plain:
            return plain._replace(coupled=coupled)
    return None
