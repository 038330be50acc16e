"""Chooses the kernels for the weights that an offloaded model leaves on the CPU.

Ours never decode or verify more slowly than stock. But llama.cpp can send a plain tensor to a GPU
for a prefill batch, and not a repacked one. So ours are chosen unless sending prefills faster.
Both sides are modelled and not timed, so that the same settings always give the same choice:

    multiplying = batch × Σ weights × (experts used / experts) / (threads × products a second)
    sending     = Σ bytes / the link's bytes a second

With 8 of 128 experts at 4.5 bits and a batch of 512, that takes 19 threads, or 11 with VNNI.
"""

from contextlib import closing

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import HOST
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.placed import PlacedTensor, multiplied, placed_tensors
from spectune.runtime.backends.llama.native import KernelsError
from spectune.runtime.backends.llama.op_offload import takes_batch
from spectune.tuner.config import ModelConfig
from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.loading.kernel_set import check_room
from spectune.tuner.loading.setup import ModelSetup, chosen_kernels

_LINK_BYTES_PER_SECOND = 20e9
_PRODUCTS_PER_SECOND = 60e9
"""What one thread multiplies, without an instruction for dot products of bytes."""
_DOT_PRODUCTS_PER_SECOND = 110e9
_WITH_DOT_PRODUCT = {"avx_vnni", "avx512_vnni", "dotprod"}


def kernels_for_remainder(config: ModelConfig, setup: ModelSetup, *, for_draft: bool) -> KernelSet:
    """Returns the kernel set for a model that has been fitted."""
    chosen = chosen_kernels(config, for_draft=for_draft)
    is_open = config.kernels == "auto" and chosen.get("repack") is not False
    if not (is_open and _may_leave_matrices(setup)):
        return setup.kernel_set
    with library.without_warnings(), closing(setup.load(dry_run=True)) as weights:
        tensors = placed_tensors(weights)
        experts_used = weights.experts_used
    matrices = [matrix for matrix in multiplied(tensors) if matrix.device == HOST]
    if not matrices:
        return setup.kernel_set
    if setup.context_params.get("moe_cache_size"):
        return KernelSet(reason="--moe-cache-mib copies experts to a GPU, so they are not repacked")
    try:
        instructions = best_instruction_set()
        check_room(sum(tensor.size_bytes for tensor in tensors if tensor.device == HOST))
    except KernelsError as error:
        return KernelSet(reason=str(error))

    if _is_sending_on(setup, config.pass_tokens):
        cpu_seconds = multiplying_seconds(
            matrices,
            tokens=config.pass_tokens,
            experts_used=experts_used,
            threads=_prefill_threads(config, setup, for_draft=for_draft),
            instructions=instructions,
        )
        link_seconds = sending_seconds(matrices)
        if cpu_seconds > link_seconds:
            return KernelSet(
                reason=f"as modelled, the CPU would take {cpu_seconds / link_seconds:.1f} times "
                "as long over a prefill batch as sending its weights to the GPU"
            )
    return KernelSet(name="own", instructions=instructions)


def multiplying_seconds(
    matrices: list[PlacedTensor],
    *,
    tokens: int,
    experts_used: int,
    threads: int,
    instructions: str,
) -> float:
    """Returns the modelled time of a batch on our kernels. A dense model uses 0 experts."""
    products = 0.0
    for matrix in matrices:
        used_share = 1.0
        if matrix.is_routed and experts_used:
            used_share = experts_used / matrix.stacked_matrices
        products += tokens * matrix.weight_count * used_share
    has_dot_product = instructions in _WITH_DOT_PRODUCT
    rate = _DOT_PRODUCTS_PER_SECOND if has_dot_product else _PRODUCTS_PER_SECOND
    return products / (threads * rate)


def sending_seconds(matrices: list[PlacedTensor]) -> float:
    return sum(matrix.size_bytes for matrix in matrices) / _LINK_BYTES_PER_SECOND


def _may_leave_matrices(setup: ModelSetup) -> bool:
    """Spares a dry run where the model is wholly on the CPU, or wholly off it."""
    if not setup.placement.is_offloaded:
        return False
    placement = setup.fitted_placement or setup.placement
    has_layer_limit = placement.gpu_layers is not None and placement.gpu_layers >= 0
    return has_layer_limit or placement.keeps_tensors_on_cpu


def _is_sending_on(setup: ModelSetup, tokens: int) -> bool:
    if not setup.context_params.get("op_offload", True):
        return False
    return any(takes_batch(device, tokens) for device in setup.placement.devices())


def _prefill_threads(config: ModelConfig, setup: ModelSetup, *, for_draft: bool) -> int:
    """Calibration is left out, since its result belongs to one kernel set."""
    threads = (for_draft and config.threads_draft) or config.threads
    batch_threads = int(setup.context_params.get("n_threads_batch", 0))
    cores = usable_cores()
    return min(batch_threads or threads or cores, cores)
