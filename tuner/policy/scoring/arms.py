"""Which arms there are, and which of llama-server's settings are scored beside them."""

from dataclasses import dataclass, replace

import numpy as np

from spectune.bandit.bandit import ArmTable
from spectune.runtime.drafters.lookahead import LookaheadDrafter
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
    """Where its settings are in the long-run totals."""


class Arms:
    """In order: off, a grid for each drafter that runs a model, and the adaptive arm.

    Pinned lookahead takes the place of the last.
    """

    def __init__(self, config: TunerConfig, drafters: DrafterSet) -> None:
        self.drafters = drafters
        self.fixed: list[Setting] = []
        self.scored: list[Setting] = []
        self.groups: dict[str | None, Group] = {}
        self._add_groups(config)
        self.names = [setting.name for setting in self.fixed]
        self.max_length = max(setting.n_max for setting in self.fixed)
        self.adaptive: int | None = None
        if (config.is_adaptive or config.pinned_lookahead) and drafters.traits:
            self.adaptive = len(self.names)
            self.names.append(LookaheadDrafter.name if config.pinned_lookahead else ADAPTIVE)
            self.max_length = max(self.max_length, config.adaptive_n_max)
        self.numbers = {name: arm for arm, name in enumerate(self.names)}
        self.table = self._table(config)

    def drafter_of(self, arm: int) -> str | None:
        return [None, *self.drafters.models][int(self.table.model_of[arm])]

    def _add_groups(self, config: TunerConfig) -> None:
        ngram_sizes = NGRAM_SIZES if self.drafters.ngram else ()
        without_a_model = [Setting()]
        if config.has_fixed_ngram and self.drafters.ngram:
            without_a_model.append(_with_own_ngram(Setting(), config))
        self._add(None, without_a_model, [Setting(ngram_n=n, ngram_m=m) for n, m in ngram_sizes])
        for number, name in enumerate(self.drafters.models):
            max_depth = self.drafters.traits[name].max_depth
            label = name if number else None  # The first model's arms have plain names.
            capped = [
                replace(setting, n_max=min(setting.n_max, max_depth), drafter=label)
                for setting in _grid(config)
            ]
            grid = list(dict.fromkeys(capped))
            with_ngrams = [
                replace(setting, ngram_n=n, ngram_m=m)
                for n, m in ngram_sizes[::2]
                for setting in grid
            ]
            self._add(name, grid, with_ngrams)

    def _add(self, drafter: str | None, arms: list[Setting], only_scored: list[Setting]) -> None:
        if not arms:
            return
        settings = list(dict.fromkeys(arms + only_scored))
        block_tokens = self.drafters.traits[drafter].block_tokens if drafter else 1
        self.groups[drafter] = Group(
            drafter=drafter,
            grid=SettingGrid(settings, block_tokens),
            arms=slice(len(self.fixed), len(self.fixed) + len(arms)),
            rows=slice(len(self.scored), len(self.scored) + len(settings)),
        )
        self.fixed += arms
        self.scored += settings

    def _table(self, config: TunerConfig) -> ArmTable:
        """The adaptive arm leads at first, or else the arm that is nearest the user's setting."""
        model_of = np.zeros(len(self.names), np.int64)
        for number, name in enumerate(self.drafters.models, start=1):
            if group := self.groups.get(name):
                model_of[group.arms] = number
        first = self.adaptive
        if first is None:
            with_a_model = [setting for setting in self.fixed if setting.n_max]
            drafting = with_a_model or self.fixed[-1:]
            first = self.fixed.index(min(drafting, key=lambda setting: _distance(setting, config)))
        return ArmTable(model_of, first, is_pinned=not config.tune, favourite=self.adaptive)


def _own_setting(config: TunerConfig, n_max: int, p_min: float) -> Setting:
    """Returns the user's setting, with these values for what they left unset."""
    return Setting(
        n_max if config.spec_draft_n_max is None else config.spec_draft_n_max,
        p_min if config.spec_draft_p_min is None else config.spec_draft_p_min,
    )


def _with_own_ngram(setting: Setting, config: TunerConfig) -> Setting:
    size_n = config.spec_ngram_simple_size_n
    size_m = config.spec_ngram_simple_size_m
    return replace(setting, ngram_n=size_n, ngram_m=size_m)


def _grid(config: TunerConfig) -> list[Setting]:
    if not config.tune:
        own = _own_setting(config, LLAMA_SERVER_N_MAX, 0.0)
        if config.has_fixed_ngram:
            own = _with_own_ngram(own, config)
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
