"""Loads the target and its drafters, and puts an engine together from them."""

import math
import time
from dataclasses import dataclass

import structlog

from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.llama.weights import Weights
from spectune.tuner.calibration import read_calibration
from spectune.tuner.config import DEFAULT_CONTEXT_TOKENS, Config, ModelConfig
from spectune.tuner.drafting import make_engine
from spectune.tuner.setup import ModelSetup, Setup, chosen_kernels, default_kernels, find_models

_DRAFT_RAM_SHARE = 0.2

_log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Models:
    setup: Setup
    target: LlamaContext
    draft: LlamaContext | None

    def engine(self, config: Config) -> Engine:
        model, ram_bytes = None, math.inf if config.cache_ram < 0 else config.cache_ram * 2**20
        if self.draft:
            model = ModelDrafter(
                self.draft, time.perf_counter, config.probe_tokens, ram_bytes * _DRAFT_RAM_SHARE
            )
            ram_bytes *= 1 - _DRAFT_RAM_SHARE
        return make_engine(config, self.target, model, ram_bytes)


def settle(config: ModelConfig) -> Setup:
    """The user's own settings come first, then calibration, then the defaults."""
    target, draft = find_models(config)

    def settled(setup: ModelSetup, for_draft: bool) -> ModelSetup:
        kernels = read_calibration(config.state_dir, setup) or setup.kernels
        chosen = chosen_kernels(config, for_draft=for_draft)
        return setup.model_copy(update={"kernels": kernels.model_copy(update=chosen)})

    setups = [
        ModelSetup(path=path, gpu_layers=layers, kernels=default_kernels(layers))
        for path, layers in [(target, config.n_gpu_layers), (draft, config.n_gpu_layers_draft)]
        if path
    ]
    return Setup(
        target=settled(setups[0], False), draft=settled(setups[1], True) if draft else None
    )


def load(config: ModelConfig) -> Models:
    setup = settle(config)
    weights = _weights(setup.target)
    draft_weights = _weights(setup.draft) if setup.draft else None
    if draft_weights and (reason := weights.vocabulary.first_difference(draft_weights.vocabulary)):
        raise ConfigError(
            f"{draft_weights.path} cannot draft for {weights.path}: {reason}. "
            "Use a draft model from the target's own family."
        )
    size = _context_size(config.ctx_size, weights, DEFAULT_CONTEXT_TOKENS)
    target, draft = _context(weights, setup.target, size, config), None
    if not target.can_roll_back:
        _log.warning("serving target-only: this model cannot take back a rejected draft")
    elif draft_weights and setup.draft:
        size = _context_size(config.ctx_size_draft, draft_weights, target.size)
        draft = _context(draft_weights, setup.draft, size, config, weights.vocabulary.size)
        if not draft.can_roll_back:
            _log.warning("not using the draft model: it cannot take back a rejected draft")
            draft = None
    return Models(setup, target, draft)


def _weights(setup: ModelSetup) -> Weights:
    return Weights(setup.path, setup.gpu_layers, setup.kernels.repack)


def _context_size(chosen: int | None, weights: Weights, default: int) -> int:
    if chosen is None:
        return min(default, weights.trained_context or default)
    return chosen or weights.trained_context


def _context(
    weights: Weights, setup: ModelSetup, size: int, config: ModelConfig, shared: int | None = None
) -> LlamaContext:
    kernels = setup.kernels
    context = LlamaContext(
        weights,
        size=size,
        threads=kernels.threads,
        flash_attention=kernels.flash_attn,
        batch_size=config.ubatch_size,
        slots=config.parallel,
        shared_tokens=shared,
        trees=shared is None,
    )
    _log.info(
        "draft model loaded" if shared else "target loaded",
        path=str(weights.path),
        device=weights.device,
        context=context.size,
        **kernels.model_dump(),
    )
    return context
