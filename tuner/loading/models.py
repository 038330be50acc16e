"""Loads the target and its drafters, and puts an engine together from them."""

import math
import time
from dataclasses import dataclass

import structlog

from spectune.runtime.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.llama.head import Head
from spectune.runtime.llama.weights import Weights
from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.loading import fit
from spectune.tuner.loading.abort_handler import exit_on_losing
from spectune.tuner.loading.calibration import read_calibration
from spectune.tuner.loading.contexts import open_draft, open_head, open_target
from spectune.tuner.loading.drafters import Parts, make_drafters, open_datastore
from spectune.tuner.loading.placement import summarise
from spectune.tuner.loading.setup import (
    ModelSetup,
    Setup,
    chosen_kernels,
    draft_setup,
    find_models,
    target_setup,
)

_DRAFT_RAM_SHARE = 0.2

_log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Models:
    setup: Setup
    target: LlamaContext
    draft: LlamaContext | None
    head: Head | None = None

    @property
    def by_role(self) -> dict[str, LlamaContext]:
        return {"target": self.target} | ({"draft": self.draft} if self.draft else {})

    def engine(self, config: Config) -> Engine:
        target, vocabulary = self.target, self.target.weights.vocabulary
        if store := open_datastore(config):
            store.check_vocabulary(vocabulary)
        ram_bytes = math.inf if config.cache_ram < 0 else config.cache_ram * 2**20
        parts = Parts(
            config, time.perf_counter, self.draft, ram_bytes * _DRAFT_RAM_SHARE, self.head, store
        )
        if self.draft:
            ram_bytes *= 1 - _DRAFT_RAM_SHARE
        drafters = make_drafters(parts) if target.can_roll_back else []
        return Engine(target, vocabulary, drafters, parts.clock, ram_bytes)


def settle(config: ModelConfig) -> Setup:
    """The user's own settings come first, then calibration, then the defaults."""
    target, draft = find_models(config)
    if config.rpc:
        exit_on_losing(config.rpc)

    def settled(setup: ModelSetup, for_draft: bool) -> ModelSetup:
        kernels = read_calibration(config.state_dir, setup) or setup.kernels
        if config.expects_concurrency and kernels.flash_attn == "off" and not for_draft:
            # Without it, each request's attention runs over the others' tokens too.
            kernels = kernels.model_copy(update={"flash_attn": "on"})
        return setup.with_kernels(dict(kernels) | chosen_kernels(config, for_draft=for_draft))

    return Setup(
        target=settled(target_setup(config, target, has_draft=draft is not None), False),
        draft=settled(draft_setup(config, draft), True) if draft else None,
    )


def load(config: ModelConfig) -> Models:
    setup = settle(config)
    fit.check(config, setup)
    weights = setup.target.load()
    draft_weights = setup.draft.load() if setup.draft else None
    if draft_weights:
        check_pair(weights, draft_weights)
    target, draft = open_target(config, setup.target, weights), None
    _announce("target loaded", target, setup.target)
    if not target.can_roll_back:
        _log.warning("serving target-only: this model cannot take back a rejected draft")
        return Models(setup, target, None)
    if draft_weights and setup.draft:
        draft = open_draft(config, setup.draft, draft_weights, target)
        _announce("draft model loaded", draft, setup.draft)
        if not draft.can_roll_back:
            _log.warning("not using the draft model: it cannot take back a rejected draft")
            draft = None
    if head := open_head(target):
        _log.info("drafting with the target's MTP head", device=weights.layer_devices[-2])
    return Models(setup, target, draft, head)


def check_pair(target: Weights, draft: Weights) -> None:
    if reason := target.vocabulary.first_difference(draft.vocabulary):
        raise ConfigError(
            f"{draft.path} cannot draft for {target.path}: {reason}. "
            "Use a draft model from the target's own family."
        )


def _announce(event: str, context: LlamaContext, setup: ModelSetup) -> None:
    weights = context.weights
    _log.info(
        event,
        path=str(weights.path),
        device=weights.device,
        layers=summarise(weights),
        context=context.size,
        kernels=str(setup.kernel_set),
        **setup.kernels.model_dump(),
    )
