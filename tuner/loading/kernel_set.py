"""Whether a model runs on our own CPU kernels or on llama.cpp's, and why."""

from contextlib import suppress
from pathlib import Path

from spectune.runtime.backends.llama.devices.device import MIB
from spectune.runtime.backends.llama.devices.placement import Placement
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.tensors import tensor_bytes
from spectune.runtime.backends.llama.native import KernelsError, instruction_sets
from spectune.runtime.errors import ConfigError
from spectune.runtime.sandbox.memory import usable_memory_bytes
from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.config.model import KernelsChoice


def choose_kernel_set(
    asked: KernelsChoice, path: Path | None, placement: Placement, repack: bool | None
) -> KernelSet:
    if asked == "stock":
        return KernelSet(reason="--kernels stock")
    try:
        if repack is False:
            raise KernelsError("they repack the weights, and repacking is turned off")
        if asked == "auto":
            _check_suits(path, placement)
        return KernelSet(name="own", instructions=best_instruction_set())
    except KernelsError as error:
        if asked == "own":
            raise ConfigError(
                f"--kernels own cannot be honoured: {error}. Leave it out to use stock kernels."
            ) from error
        return KernelSet(reason=str(error))


def fits_in_memory(path: Path, placement: Placement) -> bool:
    """Returns whether all weights can be held at once. If not, some are paged from the file."""
    devices = placement.devices() if placement.is_offloaded else []
    room_bytes = usable_memory_bytes()
    for device in devices:
        _, total_bytes = device.memory_bytes()
        room_bytes += total_bytes
    return sum(tensor_bytes(path).values()) <= room_bytes


def check_room(needed_bytes: int) -> None:
    """Checks that weights of that size can be repacked, which holds them in RAM."""
    free_bytes = usable_memory_bytes()
    if needed_bytes > free_bytes:
        raise KernelsError(
            f"they hold all {needed_bytes // MIB} MiB of weights in RAM, where "
            f"{free_bytes // MIB} MiB are free, and stock pages them from the file"
        )


def _check_suits(path: Path | None, placement: Placement) -> None:
    if placement.is_offloaded:
        # `remainder.py` looks again after fitting. llama.cpp lists the CPU's buffer types only
        # once, at the first dry run, so the library must be loaded by then.
        with suppress(KernelsError):
            instruction_sets()
        raise KernelsError("the model's layers are on a GPU or a worker")
    check_room(sum(tensor_bytes(path).values()) if path else 0)
