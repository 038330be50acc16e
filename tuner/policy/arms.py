"""Which arms there are, and the rule that a fixed one follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spectune.bandit.cost import DRAFT_WIDTHS
from spectune.bandit.policy import OFF, Arms
from spectune.bandit.shadow import Lineup, Setting
from spectune.runtime.step import Draft, DrafterName, Drafting, DraftToken, Rule, fixed_draft
from spectune.tuner.config import TunerConfig

ADAPTIVE = "adaptive"

_LLAMA_SERVER_DEFAULT = Setting(n_max=3, p_min=0.0)
_FIRST_TRY = Setting(n_max=3, p_min=0.5)
_NGRAMS = [(2, 3), (3, 7), (6, 7), (12, 31), (8, 15)]
"""(match, length) pairs for llama-server's ngram-simple, which copies at least what it matches.
Every other one is also scored beside the draft model."""


@dataclass(frozen=True, slots=True)
class FixedRule:
    """The draft model at one length and threshold, for every request."""

    setting: Setting

    def draft(self, load: Sequence[Drafting], width: int) -> list[Draft]:
        return [fixed_draft(each, self.setting.n_max, self.setting.p_min) for each in load]


class SoundingRule:
    """Drafts nothing, and times the draft model on the first few tokens of the prompt.

    Until then nobody knows whether waking it would pay, and finding out by waking it is dear.
    """

    def draft(self, load: Sequence[Drafting], width: int) -> list[Draft]:
        for count in 1, 1, 1, 2, DRAFT_WIDTHS + 1:
            load[0].read("model", count)
        return [Draft()] * len(load)


@dataclass(frozen=True, slots=True)
class PaddedRule:
    """Fills another rule's drafts out to `length`, to time that width."""

    rule: Rule
    length: int
    drafter: DrafterName
    """Answers for the padding, which repeats a token of the prompt."""

    def draft(self, load: Sequence[Drafting], width: int) -> list[Draft]:
        return list(map(self._padded, load, self.rule.draft(load, width)))

    def _padded(self, drafting: Drafting, draft: Draft) -> Draft:
        parents = range(len(draft.nodes) - 1, self.length - 1)
        filler = DraftToken(self.drafter, drafting.request.prompt[-1], 0.0)
        return Draft((*draft.nodes, *[filler] * len(parents)), (*draft.parents, *parents))


class Roster:
    """The arms that play (off, the grid, then adaptive) and the settings scored for export."""

    def __init__(self, config: TunerConfig, drafters: set[DrafterName]) -> None:
        grid = _grid(config) if "model" in drafters else []
        self.fixed = [Setting(), *grid]
        self.names = [each.name for each in self.fixed]
        self.adaptive: int | None = None
        if config.is_adaptive and drafters:
            self.adaptive = len(self.names)
            self.names.append(ADAPTIVE)
        self.max_length = max(each.n_max for each in self.fixed)
        if self.adaptive is not None:
            self.max_length = max(self.max_length, config.adaptive_n_max)

        ngrams = _NGRAMS if "suffix" in drafters else []
        free = [Setting(ngram_n=n, ngram_m=m) for n, m in ngrams]
        mixed = [replace(each, ngram_n=n, ngram_m=m) for n, m in ngrams[::2] for each in grid]
        self.without_model = Lineup([Setting(), *free])
        self.with_model = Lineup([*grid, *mixed])
        self.exportable = self.without_model.settings + self.with_model.settings

        needs_model = np.arange(len(self.names)) > OFF
        first = min(self.fixed[1:] or self.fixed, key=lambda each: _distance(each, config))
        self.arms = Arms(needs_model, self.fixed.index(first), is_pinned=not config.tune)
        if self.adaptive is not None:
            needs_model[self.adaptive] = False
            self.arms = Arms(needs_model, self.adaptive, favourite=self.adaptive)


def _own_setting(config: TunerConfig, default: Setting) -> Setting:
    n_max, p_min = config.spec_draft_n_max, config.spec_draft_p_min
    return Setting(
        default.n_max if n_max is None else n_max, default.p_min if p_min is None else p_min
    )


def _grid(config: TunerConfig) -> list[Setting]:
    if not config.tune:
        own = _own_setting(config, _LLAMA_SERVER_DEFAULT)
        return [own] if own.n_max else []
    own = _own_setting(config, Setting(config.draft_lengths[0], config.draft_thresholds[0]))
    return [
        Setting(n_max, p_min)
        for n_max in sorted({*config.draft_lengths, own.n_max} - {0})
        for p_min in sorted({*config.draft_thresholds, own.p_min})
    ]


def _distance(setting: Setting, config: TunerConfig) -> tuple[int, float]:
    wanted = _own_setting(config, _FIRST_TRY)
    return abs(setting.n_max - wanted.n_max), abs(setting.p_min - wanted.p_min)
