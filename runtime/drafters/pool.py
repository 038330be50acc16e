"""The drafters of one request, as a rule sees them."""

from collections import abc, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from spectune.runtime.draft import MAX_DRAFT_TOKENS, Draft, DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query
from spectune.runtime.errors import RequestError
from spectune.runtime.model import Row
from spectune.runtime.request import Constraint, Request
from spectune.runtime.sampling.sequence import Sequence


@dataclass(slots=True)
class Timings:
    """What the drafters spend in one step."""

    clock: Callable[[], float]
    passes: list[Pass] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    update_seconds: float = 0.0

    def charge(self, drafter: str, started: float) -> float:
        seconds = self.clock() - started
        self.seconds[drafter] += seconds
        return seconds


@dataclass(slots=True, eq=False)
class DraftContext:
    sequence: Sequence
    drafters: Mapping[str, Drafter]
    is_pinned: bool
    timings: Timings
    """The engine sets this and the next three for each step."""
    room: int = 0
    """The most draft tokens that this step can use."""
    max_depth: int = 0
    """The most of them that could be accepted."""
    branches: int = 0
    """How many times this step's drafts may fork, all requests together."""
    chain_length: int | None = None
    """Of its last draft, unless that was a tree."""
    meanwhile: list[Callable[[], object]] = field(default_factory=list)
    """What a rule has left to be done once the target is running."""
    skips_lookups: bool = False
    """Set by a rule for one step, after which they stay behind the text and see no logits."""
    _behind: list[str] = field(default_factory=list)
    _outcomes: list[Outcome] = field(default_factory=list)

    @property
    def request(self) -> Request:
        return self.sequence.request

    def catch_up_tokens(self, drafter: str) -> int | None:
        """What the drafter must process before its first proposal; None if it cannot draft."""
        found = self.drafters.get(drafter)
        return found.catch_up_tokens(self.sequence) if found else None

    def catch_up(self, drafter: str, count: int) -> None:
        """Has the drafter process so many of those tokens, in one pass."""
        started = self.timings.clock()
        self.drafters[drafter].catch_up(self.sequence, count, self.timings.passes)
        self.timings.charge(drafter, started)

    def look_up(self, drafters: list[str], after: list[int]) -> list[DraftToken]:
        """What those drafters propose after these tokens, as far as they have a usable token."""
        if self._behind:
            self.catch_up_lookups()
        found, timings, query = [], self.timings, Query(self.sequence, after)
        started = timings.clock()
        for name in drafters:
            (proposal,) = self.drafters[name].propose([query], timings.passes)
            ended = timings.clock()
            timings.seconds[name] += ended - started
            started = ended
            if proposal and (usable := _usable(proposal, query)):
                found.append(usable)
        return found

    def update(self, may_wait: bool) -> None:
        """Has each drafter follow the text. If they may, lookups wait until they are needed."""
        self._behind = [n for n, e in self.drafters.items() if may_wait and not e.traits.runs_model]
        self._follow([name for name in self.drafters if name not in self._behind])

    def take_outcomes(self) -> tuple[Outcome, ...]:
        """Of the last `update`."""
        self.catch_up_lookups()
        outcomes, self._outcomes = self._outcomes, []
        return tuple(outcomes)

    def show_logits(self, known: int, draft: Draft, rows: list[Row], *, is_charged: bool) -> None:
        """`known` is how long the text was before the step. Time beside a pass is not charged."""
        for name, drafter in self.drafters.items():
            if drafter.traits.needs_logits:
                started = self.timings.clock()
                drafter.observe_logits(self.sequence, known, draft, rows)
                if is_charged:
                    self.timings.update_seconds += self.timings.charge(name, started)

    def catch_up_lookups(self) -> None:
        behind, self._behind = self._behind, []
        for name in behind:
            self._outcomes += self.drafters[name].update(self.sequence)

    def _follow(self, drafters: list[str]) -> None:
        timings = self.timings
        for name in drafters:
            started = timings.clock()
            self._outcomes += self.drafters[name].update(self.sequence)
            timings.update_seconds += timings.charge(name, started)


def propose(
    drafter: str,
    paths: Mapping[DraftContext, list[DraftToken]],
    meanwhile: Mapping[DraftContext, Callable[[], object]] | None = None,
    width: int = 1,
    length: int = MAX_DRAFT_TOKENS,
) -> dict[DraftContext, DraftToken]:
    """The token that a drafter proposes after each request's path, where it has a usable one."""
    queries = {
        context: Query(
            context.sequence,
            [each.token for each in path],
            (meanwhile or {}).get(context),
            width,
            length,
        )
        for context, path in paths.items()
        if drafter in context.drafters and len(path) < context.max_depth
    }
    if not queries:
        return {}
    first = next(iter(queries))
    if not first.drafters[drafter].traits.runs_model:
        for context in queries:
            context.catch_up_lookups()
    started = first.timings.clock()
    proposals = first.drafters[drafter].propose(list(queries.values()), first.timings.passes)
    first.timings.charge(drafter, started)
    return {
        context: usable
        for (context, query), proposal in zip(queries.items(), proposals, strict=True)
        if proposal and (usable := _usable(proposal, query))
    }


def fixed_drafts(
    drafter: str, load: abc.Sequence[DraftContext], limits: abc.Sequence[tuple[int, float]]
) -> list[Draft]:
    """For each request's (n_max, p_min): up to n_max tokens, while they are that confident."""
    limit_of = dict(zip(load, limits, strict=True))
    paths: dict[DraftContext, list[DraftToken]] = {each: [] for each in load}
    going = {each: paths[each] for each in load if limit_of[each][0]}
    while going:
        proposals, going = propose(drafter, going, length=max(limits)[0]), {}
        for context, proposal in proposals.items():
            (n_max, p_min), path = limit_of[context], paths[context]
            if proposal.confidence >= p_min:
                path.append(proposal)
                if len(path) < n_max:
                    going[context] = path
    return [Draft.chain(path) for path in paths.values()]


def _usable(proposal: DraftToken, query: Query) -> DraftToken | None:
    constraint = query.sequence.request.constraint
    allowed = _within_grammar(constraint, proposal, query.after) if constraint else proposal
    # An end token is never worth a row: the row before it yields it anyway.
    return None if not allowed or query.sequence.vocabulary.is_end(allowed.token) else allowed


def _within_grammar(
    constraint: Constraint, proposal: DraftToken, after: list[int]
) -> DraftToken | None:
    """The drafter's best choices among those that could be accepted, coupled ones too."""

    def allowed(best: DraftToken) -> DraftToken | None:
        kept = [e for e in (best, *best.alternatives) if constraint.allows([*after, e.token])]
        return kept[0]._replace(alternatives=tuple(kept[1:])) if kept else None

    with suppress(RequestError):  # If the grammar has failed, verifying will say so.
        coupled = allowed(proposal.coupled) if proposal.coupled else None
        plain = allowed(proposal) or coupled
        return plain._replace(coupled=coupled) if plain else None
    return None
