"""Makes each model's context as the settings say. A dry run and a real start share this."""

from contextlib import suppress

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead, open_chain
from spectune.runtime.backends.llama.heads.block import BlockHead
from spectune.runtime.backends.llama.heads.kinds import Kind, check_fit
from spectune.runtime.backends.llama.model.fitting import Layout
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import SpectuneError
from spectune.runtime.sandbox.memory import usable_memory_bytes
from spectune.tuner.config import MODEST_CONTEXT_TOKENS, ModelConfig
from spectune.tuner.loading.setup import ModelSetup

_ROOMY_CONTEXT_TOKENS = (65536, 32768, 16384)
_MEMORY_SHARE = 0.75
"""A default context, once full, may take this share of the memory that the weights leave."""
_DRAFT_TOKENS_A_SLOT = 2048


def open_target(config: ModelConfig, setup: ModelSetup, weights: Weights) -> LlamaContext:
    chosen_size = config.ctx_size if setup.fitted_context is None else setup.fitted_context
    is_ours_to_choose = chosen_size is None and not setup.placement.is_offloaded
    if is_ours_to_choose and (context := _open_roomy(config, setup, weights)):
        return context
    size = _size(chosen_size, weights, MODEST_CONTEXT_TOKENS)
    return _open(config, setup, weights, size=size)


def open_draft(
    config: ModelConfig, setup: ModelSetup, weights: Weights, target: LlamaContext
) -> LlamaContext:
    default_size = target.size
    if not target.weights.placement.is_offloaded:  # It reads only the end of a long text.
        enough_tokens = max(MODEST_CONTEXT_TOKENS, _DRAFT_TOKENS_A_SLOT * config.parallel)
        default_size = min(default_size, enough_tokens)
    size = _size(config.ctx_size_draft, weights, default_size)
    return _open(config, setup, weights, size=size, shared_tokens=target.weights.vocabulary.size)


def open_own_head(target: LlamaContext) -> AutoregressiveHead | None:
    if not target.weights.with_head:
        return None
    return open_chain("mtp", target, target.weights, threads=None)


def open_head(
    kind: Kind, weights: Weights, target: LlamaContext, threads: int
) -> AutoregressiveHead | BlockHead:
    check_fit(kind, weights, target.weights)
    if kind == "dflash":
        return BlockHead(target, weights, threads)
    return open_chain(kind, target, weights, threads=threads)


def _open_roomy(config: ModelConfig, setup: ModelSetup, weights: Weights) -> LlamaContext | None:
    """Opens the longest context that memory allows. Trying one is cheap, since it starts empty."""
    spare_bytes = usable_memory_bytes()
    sizes = {min(size, weights.trained_context) for size in _ROOMY_CONTEXT_TOKENS}
    for size in sorted(sizes, reverse=True):
        if size <= MODEST_CONTEXT_TOKENS:
            break
        with suppress(SpectuneError):  # A limit may refuse even memory that is not yet used.
            context = _open(config, setup, weights, size=size)
            uses = Layout(weights, context.params, context.handle).uses()
            needed_bytes = sum(use.context_bytes for use in uses) / _MEMORY_SHARE
            if weights.is_mapped and not weights.instructions:  # The system counts those as free.
                needed_bytes += sum(use.weight_bytes for use in uses)
            if needed_bytes <= spare_bytes:
                return context
            context.close()
    return None


def _size(chosen: int | None, weights: Weights, default: int) -> int:
    if chosen is None:
        return min(default, weights.trained_context or default)
    return chosen or weights.trained_context


def _open(
    config: ModelConfig,
    setup: ModelSetup,
    weights: Weights,
    *,
    size: int,
    shared_tokens: int | None = None,
) -> LlamaContext:
    """Opens a context. A draft model's has `shared_tokens`, the target's vocabulary size."""
    is_target = shared_tokens is None
    backend_sampling = config.backend_sampling
    if weights.placement.split_mode == "tensor":  # llama.cpp has no sampler for such a model.
        backend_sampling = False
    elif backend_sampling is None:
        backend_sampling = weights.is_on_gpu
    return LlamaContext(
        weights,
        size=size,
        threads=setup.kernels.threads,
        flash_attention=setup.kernels.flash_attn,
        batch_size=config.pass_tokens,
        slots=config.parallel + setup.spare_slots,
        shared_tokens=shared_tokens,
        trees=is_target,
        cache_types=setup.cache_types,
        snapshots=setup.snapshots if is_target else 0,
        backend_sampling=backend_sampling,
        retention=config.retention,
        extra_params=setup.context_params,
    )
