"""Whether the models fit where they are asked to go, and if not, what would."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.runtime.llama import library
from spectune.runtime.llama.footprint import MIB, context_bytes, weight_bytes
from spectune.tuner.config import ModelConfig
from spectune.tuner.loading.contexts import open_draft, open_head, open_own_head, open_target
from spectune.tuner.loading.setup import Setup

_MARGIN_BYTES = 512 * MIB
"""What advice leaves free: a driver takes memory that llama.cpp does not count."""


@dataclass(frozen=True, slots=True)
class Budget:
    device: str
    needed_bytes: int
    free_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        needed, free = self.needed_bytes // MIB, self.free_bytes // MIB
        return f"{self.device} needs {needed} MiB and has {free} MiB free"


def needs(config: ModelConfig, setup: Setup) -> Counter[str]:
    """Bytes by device. Nothing is allocated, and no tensor is read."""
    total = Counter[str]()
    with ExitStack() as stack:
        weights = stack.enter_context(closing(setup.target.load(dry_run=True)))
        with library.listening() as log:
            target = stack.enter_context(closing(open_target(config, setup.target, weights)))
        total += weight_bytes(weights) + context_bytes(weights, log)
        with library.listening() as log:
            if head := open_own_head(target):
                head.close()
        total += context_bytes(weights, log)
        if setup.draft:
            weights = stack.enter_context(closing(setup.draft.load(dry_run=True)))
            with library.listening() as log:
                if kind := setup.draft.head_kind:
                    open_head(kind, weights, target, setup.draft.kernels.threads).close()
                else:
                    open_draft(config, setup.draft, weights, target).close()
            total += weight_bytes(weights) + context_bytes(weights, log)
    return total


def budgets(config: ModelConfig, setup: Setup) -> list[Budget]:
    """For each GPU and worker that would hold something."""
    placed = [model.placement for model in setup.models if model.placement.is_offloaded]
    devices = dict.fromkeys(device for placement in placed for device in placement.devices())
    needed = needs(config, setup) if devices else Counter()
    found = [Budget(each.name, needed[each.name], *each.memory_bytes()) for each in devices]
    return [each for each in found if each.needed_bytes and each.total_bytes]


def check(config: ModelConfig, setup: Setup) -> None:
    """Before loading, because a worker that is given too much is killed, and says nothing."""
    short = [each for each in budgets(config, setup) if each.needed_bytes > each.free_bytes]
    if short:
        # Memory that another program holds may be free again by the next start.
        is_hopeless = any(each.needed_bytes > each.total_bytes for each in short)
        raise (ConfigError if is_hopeless else SpectuneError)(
            f"{' with '.join(model.path.name for model in setup.models)} does not fit: "
            f"{'; '.join(map(str, short))}. It would with {_advice(config, setup)}. A smaller -c, "
            "-ctk q8_0 or, for a mixture of experts, --cpu-moe would leave room for more layers."
        )


def _advice(config: ModelConfig, setup: Setup) -> str:
    def overflows(trial: Setup) -> Callable[[int], bool]:
        return lambda layers: any(
            each.needed_bytes + _MARGIN_BYTES > each.free_bytes
            for each in budgets(
                config, Setup(target=trial.target.with_layers(layers), draft=trial.draft)
            )
        )

    flags = ""
    if setup.draft and overflows(setup)(0):
        setup, flags = Setup(target=setup.target, draft=setup.draft.with_layers(0)), " -ngld 0"
    with closing(setup.target.load(dry_run=True)) as weights:
        counts = range(1, len(weights.layer_devices) + 1)
    return f"-ngl {bisect_left(counts, True, key=overflows(setup))}{flags}"
