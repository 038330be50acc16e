"""Asks the drafters' models for several requests at once, for as long as each pass pays."""

from spectune.runtime.drafters.pool import propose
from spectune.tuner.policy.costs.model import Costs
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.proposer import Proposer


class ModelAsker:
    def __init__(self, drafters: DrafterSet, costs: Costs, rate: float, is_steady: bool) -> None:
        self._costs = costs
        self._rate = rate
        self._is_steady = is_steady
        self._widths = {name: costs.draft_width(name) for name in drafters.models}

    def pass_value(self, drafter: str, requests: int) -> float:
        """What one request gives up for one pass of that drafter's."""
        passes = self._costs.draft_pass(drafter, requests * self._widths[drafter])
        if requests > 1 and not self._is_steady:  # They drop out, so its shape seldom lasts.
            passes += self._costs.draft_change[drafter][0]
        return self._rate * passes / requests

    def ask(self, proposers: list[Proposer]) -> None:
        """Requests that ask the same model go forward together, and share each of its passes."""
        groups: dict[str, list[Proposer]] = {}
        for each in proposers:
            if name := each.choose_model(self._costs):
                groups.setdefault(name, []).append(each)
        for name, asking in groups.items():
            if self._is_steady and len(asking) > 1:
                self._in_lockstep(name, asking)
            else:
                self._while_willing(name, asking)

    def _while_willing(self, drafter: str, asking: list[Proposer]) -> None:
        while asking:
            pass_value = self.pass_value(drafter, len(asking))
            willing = [each for each in asking if each.wants_model(pass_value)]
            if willing == asking:  # Otherwise fewer share the pass, and each must think again.
                self._one_pass(drafter, asking)
            asking = willing

    def _in_lockstep(self, drafter: str, asking: list[Proposer]) -> None:
        """One that dropped out would change the drafter's shape, so they all stop together."""
        width = self._widths[drafter]
        asking = [each for each in asking if not each.is_copying_ahead_of(drafter, width)]
        while asking := [each for each in asking if each.can_ask]:
            gain = sum([each.gain_of_asking() for each in asking]) / len(asking)
            if gain <= asking[0].price(self.pass_value(drafter, len(asking))):
                break
            self._one_pass(drafter, asking)

    def _one_pass(self, drafter: str, asking: list[Proposer]) -> None:
        paths = {each.context: each.chain.path for each in asking}
        meanwhile = {each.context: each.look_ahead for each in asking}
        proposals = propose(drafter, paths, meanwhile, self._widths[drafter])
        for each in asking:
            each.take(proposals.get(each.context))
