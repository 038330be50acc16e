"""The rules of the simple arms, and those that pad a draft or time something."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from spectune.runtime.draft import NO_DRAFT, PADDING, Draft, DraftToken
from spectune.runtime.drafters.fixed import fixed_drafts
from spectune.runtime.drafters.lookahead import LookaheadDrafter
from spectune.runtime.plan import Decision, Drafters, RequestView, Rule
from spectune.runtime.request import Pinned
from spectune.tuner.policy.costs.table import PREFILL_WIDTH
from spectune.tuner.policy.scoring.shadow import Setting


class NoDraft:
    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        return Decision([NO_DRAFT] * len(views))


@dataclass(frozen=True, slots=True)
class FixedRule:
    """One drafter at one length and threshold, for every request."""

    drafter: str
    n_max: int
    p_min: float

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        settings = dict.fromkeys(views, Pinned(self.n_max, self.p_min))
        return Decision(fixed_drafts(drafters, self.drafter, settings))


@dataclass(frozen=True, slots=True)
class NgramRule:
    """Where the last `size_n` tokens have occurred before, copies `size_m` of what followed them.

    That is llama-server's `ngram-simple`. The other requests are left to another rule.
    """

    lookup: str
    size_n: int
    size_m: int
    otherwise: Rule

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        drafts = {view: self._copy(view, drafters) for view in views}
        unmatched = [view for view in views if not drafts[view].nodes]
        decision = self.otherwise.decide(unmatched, drafters, width)
        drafts.update(zip(unmatched, decision.drafts, strict=True))
        return Decision(list(drafts.values()))

    def _copy(self, view: RequestView, drafters: Drafters) -> Draft:
        path: list[DraftToken] = []
        while len(path) < self.size_m:
            proposal = drafters.propose(self.lookup, {view: path}).get(view)
            if not proposal or proposal.match_tokens < self.size_n:
                break
            path.append(proposal)
        return Draft.chain(path)


def rule_of(setting: Setting, *, model: str | None, lookup: str | None) -> Rule:
    """Returns the rule that plays a fixed setting with those drafters."""
    rule: Rule = NoDraft()
    if model and setting.n_max:
        rule = FixedRule(model, setting.n_max, setting.p_min)
    if lookup and setting.ngram_n:
        rule = NgramRule(lookup, setting.ngram_n, setting.ngram_m, otherwise=rule)
    return rule


class LookaheadRule:
    """Lookahead decoding as its paper has it: the whole window, and every guess from the pool."""

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        forks = views[0].branches // len(views)
        drafts = [drafters.whole_draft(view, LookaheadDrafter.name, forks) for view in views]
        return Decision(drafts)


@dataclass(frozen=True, slots=True)
class CostProbe:
    """Drafts nothing, and times a drafter's model on the first few tokens that it is behind by."""

    drafter: str

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        for count in 1, 1, 1, 2, PREFILL_WIDTH:
            drafters.catch_up(views[0], self.drafter, count)
        return Decision([NO_DRAFT] * len(views))


@dataclass(frozen=True, slots=True)
class PaddedRule:
    """Fills another rule's drafts out to `length`, or with none to that of the last step's."""

    rule: Rule
    length: int | None = None

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        decision = self.rule.decide(views, drafters, width)
        drafts = []
        for view, draft in zip(views, decision.drafts, strict=True):
            length = self.length
            if length is None:
                length = view.chain_length or 0
            drafts.append(padded(draft, length, view))
        return decision._replace(drafts=drafts)


def padded(draft: Draft, length: int, view: RequestView) -> Draft:
    """Returns the draft with a chain of filler after its last node, up to `length` nodes.

    The filler repeats the text's end. One token over and over would wake fewer experts than a
    draft does, and make its width look cheap.
    """
    parents = range(len(draft.nodes) - 1, min(length, view.room) - 1)
    if not parents:
        return draft
    tokens = islice(cycle(view.tokens[-len(parents) :]), len(parents))
    filler = tuple(DraftToken(PADDING, token, 0.0) for token in tokens)
    return Draft(draft.nodes + filler, (*draft.parents, *parents))
