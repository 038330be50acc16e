"""Asks the drafters' models for several requests at once, for as long as each pass pays."""

from spectune.runtime.plan import Drafters
from spectune.tuner.policy.drafting.objective import Objective
from spectune.tuner.policy.drafting.proposer import Proposer


def ask_models(proposers: list[Proposer], drafters: Drafters, objective: Objective) -> None:
    """Requests that ask the same model go forward together, and share each of its passes."""
    groups: dict[str, list[Proposer]] = {}
    for proposer in proposers:
        if model := proposer.choose_model():
            groups.setdefault(model, []).append(proposer)
    for model, group in groups.items():
        asker = _Asker(model, drafters, objective)
        if objective.holds_shape and len(group) > 1:
            asker.ask_in_lockstep(group)
        else:
            asker.ask_while_willing(group)


class _Asker:
    def __init__(self, model: str, drafters: Drafters, objective: Objective) -> None:
        self._model = model
        self._drafters = drafters
        self._objective = objective
        self._width = objective.costs.draft_width(model)

    def ask_while_willing(self, group: list[Proposer]) -> None:
        pass_price = self._objective.pass_price(self._model, len(group))
        while group:
            willing = [proposer for proposer in group if proposer.wants_model(pass_price)]
            if willing == group:
                self._run_pass(group)
            elif willing:  # Fewer share the pass, so each must think again.
                pass_price = self._objective.pass_price(self._model, len(willing))
            group = willing

    def ask_in_lockstep(self, group: list[Proposer]) -> None:
        """One that dropped out would change the drafter's shape, so they all stop together."""
        group = [
            proposer
            for proposer in group
            if not proposer.is_copying_ahead_of(self._model, self._width)
        ]
        while group := [proposer for proposer in group if proposer.can_ask]:
            mean_gain = sum([proposer.gain_of_asking() for proposer in group]) / len(group)
            pass_price = self._objective.pass_price(self._model, len(group))
            if mean_gain <= group[0].next_token_price(pass_price):
                break
            self._run_pass(group)

    def _run_pass(self, group: list[Proposer]) -> None:
        proposals = self._drafters.propose(
            self._model,
            {proposer.view: proposer.chain.path for proposer in group},
            idle_work={proposer.view: proposer.candidates_at_end for proposer in group},
            width=self._width,
            guesses={proposer.view: proposer.guess() for proposer in group},
        )
        for proposer in group:
            proposer.take(proposals.get(proposer.view))
