"""Finds one request's candidates, and decides where a drafter's model is worth asking."""

from functools import partial

from spectune.runtime.draft import MIN_SHARE, DraftToken, Work
from spectune.runtime.drafters import Traits
from spectune.runtime.plan import Drafters, RequestView
from spectune.tuner.policy.acceptance.estimator import Candidate, is_confident_hit
from spectune.tuner.policy.drafting import lookups
from spectune.tuner.policy.drafting.chain import Chain
from spectune.tuner.policy.drafting.lookups import Path
from spectune.tuner.policy.drafting.model_choice import ModelChoice
from spectune.tuner.policy.drafting.objective import Objective
from spectune.tuner.policy.drafting.request_stats import RequestStats
from spectune.tuner.policy.drafting.stopping import StoppingValues


class Proposer:
    """Lookups are asked at every node. A model is costly, so one is asked along one chain.

    It lives as long as its plan, and `begin` starts each step.
    """

    def __init__(
        self,
        view: RequestView,
        stats: RequestStats,
        objective: Objective,
        *,
        weight: float,
        may_fork: bool,
    ) -> None:
        self.view = view
        self.weight = weight
        self._stats = stats
        self._objective = objective.for_request(weight)
        self._may_fork = may_fork
        self._idle_seconds = objective.costs.idle_seconds
        self._models = ModelChoice(view, stats, self._objective)
        stats.lookups.prepare(view)

    def begin(self, drafters: Drafters, depth: int) -> None:
        """Starts on a draft with at most `depth` tokens on one path."""
        self.depth = depth
        self.chain = self._new_chain()
        self.idle_work: list[Work] = []
        """What it wants done while this draft is verified."""
        self._drafters = drafters
        self._is_copying = True
        """Whether the lookups knew the chain's last token, and so may well know the next."""
        self._looked_up: dict[Path, list[Candidate]] = {}
        self._answered: dict[Path, list[Candidate]] = {}
        self._stopping: StoppingValues | None = None
        """The chosen model's, for as long as that has tokens to offer."""
        self._guess: int | None = None
        self._guessed_length: int | None = None
        """The chain's length just after a guess came true."""

    @property
    def can_ask(self) -> bool:
        return self._stopping is not None and len(self.chain.path) < self.depth

    def candidates_after(self, path: list[DraftToken]) -> list[Candidate]:
        """Returns them likeliest first, with the model's answer where it has been asked."""
        tokens = _tokens(path)
        if tokens in self._answered:
            return self._answered[tokens]
        return self._lookups_after(tokens)

    def candidates_at_end(self) -> list[Candidate]:
        return self.candidates_after(self.chain.path)

    def choose_model(self) -> str | None:
        """Where a pass leaves idle time, the models are weighed in it, for the step after."""
        if self._idle_seconds:
            self.idle_work.append(self._weigh_models)
            self._is_copying = self._stats.is_copying
        else:
            self._weigh_models()
        self._stopping = self._models.stopping.get(self._stats.model or "")
        return self._stats.model if self._stopping else None

    def wants_model(self, pass_price: float) -> bool:
        """Grows the chain from lookups, up to the next position where the model is worth asking."""
        while self.can_ask and self.chain.is_open:
            if self.gain_of_asking() > self.next_token_price(pass_price):
                return True
            if not self._is_copying or not (candidates := self.candidates_at_end()):
                break
            self.chain.add(candidates[0])
        return False

    def gain_of_asking(self) -> float:
        """Returns what the model's next token would add, over the looked-up one or stopping."""
        stopping = self._stopping
        chain = self.chain
        length = len(chain.path)
        if not stopping or length >= stopping.max_length:
            return 0.0
        candidates = self.candidates_at_end() if self._is_copying else []
        lookup_probability = candidates[0].probability if candidates else 0.0
        stop_value = chain.best_value - chain.expected[-1]
        without_asking = stop_value
        if lookup_probability:
            taking = stopping.value_of_taking(length, chain.reach * lookup_probability)
            without_asking = max(taking, stop_value)
        asking = stopping.value_of_asking(length, chain.reach, lookup_probability, stop_value)
        return self.weight * (asking - without_asking)

    def next_token_price(self, pass_price: float) -> float:
        return 0.0 if self._is_paid_for else pass_price

    def guess(self) -> int | None:
        """Returns the lookups' token at the end of the chain, for the model to go on from."""
        self._guess = None
        if self._traits.takes_guesses and not self._is_paid_for and not self._objective.holds_shape:
            candidates = self.candidates_at_end()
            if candidates and candidates[0].probability * self.chain.reach > MIN_SHARE:
                self._guess = candidates[0].proposal.token
        return self._guess

    def is_copying_ahead_of(self, drafter: str, tokens: int) -> bool:
        """Says whether a run of copies has left the model more than so many tokens behind."""
        if (self.view.catch_up_tokens(drafter) or 0) <= tokens:
            return False
        candidates = self._lookups_after(())
        return bool(candidates) and candidates[0].probability > 0.5

    def take(self, proposal: DraftToken | None) -> None:
        """Takes the model's answer at the end of the chain."""
        candidates = []
        if proposal:
            looked_up = self.candidates_at_end()
            acceptance = self._stats.acceptance
            candidates = acceptance.with_model(proposal, looked_up, may_fork=self._may_fork)
            if self._idle_seconds:  # There a search is the dearest part, so a miss ends them.
                self._is_copying = is_confident_hit(proposal.token, looked_up)
        self._answered[_tokens(self.chain.path)] = candidates
        if candidates:
            self.chain.add(candidates[0])
            if candidates[0].proposal.token == self._guess:
                self._guessed_length = len(self.chain.path)
        else:
            self._stopping = None

    def likely_chain(self) -> Chain:
        """Fills a width that is paid for anyway, as far as is worth the search."""
        while self.chain.reach > lookups.MIN_REACH and (candidates := self.candidates_at_end()):
            self.chain.add(candidates[0])
        return self.chain

    def plan_next_lookups(self, length: int) -> None:
        """Leaves the next step's likeliest lookups for while `length` tokens are verified."""
        if not self._idle_seconds:
            return
        draft = list(map(Candidate, self.chain.path[:length], self.chain.probabilities))
        deadline = self._drafters.clock() + self._idle_seconds
        precompute = self._stats.lookups.precompute
        self.idle_work.append(partial(precompute, self._drafters, self.view, draft, deadline))

    @property
    def _traits(self) -> Traits:
        return self._stats.regime.arms.drafters.traits[self._stats.model or ""]

    @property
    def _is_paid_for(self) -> bool:
        """Whether the model's last pass gave its next token too: in a block, or after a guess."""
        if self._traits.block_tokens > 1:
            return bool(self._answered)
        return self._guessed_length == len(self.chain.path)

    def _lookups_after(self, path: Path) -> list[Candidate]:
        if len(path) >= self.depth:
            return []
        if path not in self._looked_up:
            self._looked_up[path] = self._stats.lookups.after(
                self._drafters, self.view, path, may_fork=self._may_fork
            )
        return self._looked_up[path]

    def _weigh_models(self) -> None:
        """Holds each model against the chain that the lookups alone would draft."""
        looked_up = self._new_chain()
        while looked_up.is_open:
            if self._idle_seconds and looked_up.reach <= lookups.MIN_REACH:
                break
            candidates = self._lookups_after(_tokens(looked_up.path))
            if not candidates:
                break
            looked_up.add(candidates[0])
        self._stats.model = self._models.best(looked_up) if self.depth else None

    def _new_chain(self) -> Chain:
        return Chain(self._objective.length_values, self._objective.optimistic_length_values)


def _tokens(path: list[DraftToken]) -> Path:
    return tuple([node.token for node in path])
