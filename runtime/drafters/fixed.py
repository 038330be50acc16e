"""Drafting at a fixed length and threshold, as llama-server does."""

from collections.abc import Mapping

from spectune.runtime.draft import Draft, DraftToken
from spectune.runtime.plan import Drafters, RequestView
from spectune.runtime.request import Pinned


def fixed_drafts(
    drafters: Drafters, name: str, settings: Mapping[RequestView, Pinned]
) -> list[Draft]:
    """Drafts up to `n_max` tokens for each request, while their confidence is at least `p_min`."""
    paths: dict[RequestView, list[DraftToken]] = {view: [] for view in settings}
    longest = max((setting.n_max for setting in settings.values()), default=0)
    growing = {view: paths[view] for view, setting in settings.items() if setting.n_max}
    while growing:
        proposals = drafters.propose(name, growing, length=longest)
        growing = {}
        for view, proposal in proposals.items():
            if proposal.confidence < settings[view].p_min:
                continue
            paths[view].append(proposal)
            if len(paths[view]) < settings[view].n_max:
                growing[view] = paths[view]
    return [Draft.chain(path) for path in paths.values()]
