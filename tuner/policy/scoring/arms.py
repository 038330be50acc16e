"""Which arms there are, and which of llama-server's settings are scored beside them."""

from dataclasses import dataclass, replace

import numpy as np

from spectune.bandit.bandit import ArmTable
from spectune.tuner.config import TunerConfig
from spectune.tuner.config.tuner import LLAMA_SERVER_N_MAX, NGRAM_SIZES
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.scoring.shadow import Setting, SettingGrid

ADAPTIVE = "adaptive"


@dataclass(frozen=True, slots=True)
class Group:
    """The settings that one drafter's outcomes score. Those that are arms come first."""

    drafter: str | None
    grid: SettingGrid
    arms: slice
    rows: slice
    """Of the long-run totals."""


class Arms:
    """In order: off, a grid for each drafter that runs a model, and the adaptive arm.

    Pinned lookahead takes the place of the last.
    """

    def __init__(self, config: TunerConfig, drafters: DrafterSet) -> None:
        self.drafters = drafters
        self.fixed: list[Setting] = []
        self.scored: list[Setting] = []
        self.groups: dict[str | None, Group] = {}
        ngrams = NGRAM_SIZES if drafters.ngram else ()
        self._add(None, [Setting()], [Setting(ngram_n=n, ngram_m=m) for n, m in ngrams])
        for number, name in enumerate(drafters.models):
            depth, label = drafters.traits[name].max_depth, name if number else None
            grid = [replace(e, n_max=min(e.n_max, depth), drafter=label) for e in _grid(config)]
            grid = list(dict.fromkeys(grid))
            mixed = [replace(each, ngram_n=n, ngram_m=m) for n, m in ngrams[::2] for each in grid]
            self._add(name, grid, mixed)
        self.names = [each.name for each in self.fixed]
        self.max_length = max(each.n_max for each in self.fixed)
        self.adaptive: int | None = None
        if (config.is_adaptive or config.pinned_lookahead) and drafters.traits:
            self.adaptive = len(self.names)
            self.names.append(
                drafters.rider if config.pinned_lookahead and drafters.rider else ADAPTIVE
            )
            self.max_length = max(self.max_length, config.adaptive_n_max)
        self.numbers = {name: arm for arm, name in enumerate(self.names)}

        model_of = np.zeros(len(self.names), np.int64)
        for number, name in enumerate(drafters.models, start=1):
            if group := self.groups.get(name):
                model_of[group.arms] = number
        first = min(self.fixed[1:] or self.fixed, key=lambda each: _distance(each, config))
        self.table = ArmTable(model_of, self.fixed.index(first), is_pinned=not config.tune)
        if self.adaptive is not None:
            self.table = ArmTable(
                model_of, self.adaptive, favourite=self.adaptive, is_pinned=not config.tune
            )

    def drafter_of(self, arm: int) -> str | None:
        return [None, *self.drafters.models][int(self.table.model_of[arm])]

    def _add(self, drafter: str | None, arms: list[Setting], others: list[Setting]) -> None:
        if not arms:
            return
        first_arm, first_row = len(self.fixed), len(self.scored)
        self.fixed += arms
        self.scored += arms + others
        block_tokens = self.drafters.traits[drafter].block_tokens if drafter else 1
        places = slice(first_arm, len(self.fixed)), slice(first_row, len(self.scored))
        self.groups[drafter] = Group(drafter, SettingGrid(arms + others, block_tokens), *places)


def _own_setting(config: TunerConfig, n_max: int, p_min: float) -> Setting:
    """The user's, where these fill the gaps."""
    return Setting(
        n_max if config.spec_draft_n_max is None else config.spec_draft_n_max,
        p_min if config.spec_draft_p_min is None else config.spec_draft_p_min,
    )


def _grid(config: TunerConfig) -> list[Setting]:
    if not config.tune:
        own = _own_setting(config, LLAMA_SERVER_N_MAX, 0.0)
        return [own] if own.n_max else []
    own = _own_setting(config, config.draft_lengths[0], config.draft_thresholds[0])
    return [
        Setting(n_max, p_min)
        for n_max in sorted({*config.draft_lengths, own.n_max} - {0})
        for p_min in sorted({*config.draft_thresholds, own.p_min})
    ]


def _distance(setting: Setting, config: TunerConfig) -> tuple[int, float]:
    wanted = _own_setting(config, LLAMA_SERVER_N_MAX, 0.0)
    return abs(setting.n_max - wanted.n_max), abs(setting.p_min - wanted.p_min)
