"""Fits the models to the devices, or says why they do not fit and what would."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import HOST, MIB
from spectune.runtime.backends.llama.devices.placement import Placement
from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead
from spectune.runtime.backends.llama.heads.block import BlockHead
from spectune.runtime.backends.llama.model import fitting
from spectune.runtime.backends.llama.model.fitting import Layout
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config import ModelConfig
from spectune.tuner.loading.contexts import open_draft, open_head, open_own_head, open_target
from spectune.tuner.loading.setup import Setup


@dataclass(frozen=True, slots=True)
class Budget:
    device: str
    needed_bytes: int
    free_bytes: int
    total_bytes: int

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.needed_bytes

    def __str__(self) -> str:
        needed, free = self.needed_bytes // MIB, self.free_bytes // MIB
        return f"{self.device} needs {needed} MiB and has {free} MiB free"


def fitted(config: ModelConfig, setup: Setup) -> Setup:
    """Before loading, because a worker that is given too much is killed, and says nothing."""
    if config.split_mode == "tensor":  # llama.cpp can neither fit nor measure such a model.
        return setup
    is_on = config.fit != "off"
    if not any(each.placement.is_offloaded for each in setup.models) or not (is_on or config.rpc):
        return setup
    fits = is_on and setup.target.placement.is_offloaded
    if fits and config.ctx_size is None:
        setup = _with_fit(setup, setup.target.placement, 0)
    with _dry_run(config, setup) as layouts:
        found = _budgets(layouts)
        spare = {each.device: each.spare_bytes for each in found}
        margins = _margins(config, layouts[0])
        if fits and any(spare.get(device, margin) < margin for device, margin in margins.items()):
            placement, size = _search(config, layouts, setup.target.placement)
            setup = _with_fit(setup, placement, size if size and config.ctx_size is None else None)
            found = budgets(config, setup)
        if short := [each for each in found if each.spare_bytes < 0]:
            # Memory that another program holds may be free again by the next start.
            is_hopeless = any(each.needed_bytes > each.total_bytes for each in short)
            raise (ConfigError if is_hopeless else SpectuneError)(
                f"{' with '.join(model.path.name for model in setup.models)} does not fit: "
                f"{'; '.join(map(str, short))}. {_advice(config, setup, layouts)} "
                "A smaller -c, or -ctk q8_0 -ctv q8_0, would leave room for more layers."
            )
    return setup


def needs(config: ModelConfig, setup: Setup) -> Counter[str]:
    """Bytes by device."""
    with _dry_run(config, setup) as layouts:
        return _needs(layouts)


def budgets(config: ModelConfig, setup: Setup) -> list[Budget]:
    """For each GPU and worker that would hold something."""
    with _dry_run(config, setup) as layouts:
        return _budgets(layouts)


@contextmanager
def _dry_run(config: ModelConfig, setup: Setup) -> Iterator[list[Layout]]:
    """Every context that a start would make, the target's first. No tensor is allocated or read."""
    with library.without_warnings(), ExitStack() as stack:

        def of_head(head: AutoregressiveHead | BlockHead) -> list[Layout]:
            stack.enter_context(closing(head))
            return [Layout(head.weights, each.params, each.handle) for each in head.contexts]

        weights = stack.enter_context(closing(setup.target.load(dry_run=True)))
        target = stack.enter_context(closing(open_target(config, setup.target, weights)))
        layouts = [Layout(weights, target.params, target.handle)]
        if head := open_own_head(target):
            layouts += of_head(head)
        if draft := setup.draft:
            weights = stack.enter_context(closing(draft.load(dry_run=True)))
            if draft.head_kind:
                layouts += of_head(open_head(draft.head_kind, weights, target, 1))
            else:
                context = stack.enter_context(closing(open_draft(config, draft, weights, target)))
                layouts.append(Layout(weights, context.params, context.handle))
        yield layouts


def _needs(layouts: list[Layout]) -> Counter[str]:
    total, counted = Counter[str](), set()
    for layout in layouts:
        for use in layout.uses():
            total[use.device] += use.context_bytes
            total[use.device] += use.weight_bytes * (layout.weights not in counted)
        counted.add(layout.weights)
    return total


def _budgets(layouts: list[Layout]) -> list[Budget]:
    needed = _needs(layouts)
    devices = {use.device: use for each in layouts for use in each.uses() if use.total_bytes}
    return [
        Budget(name, needed[name], use.free_bytes, use.total_bytes)
        for name, use in devices.items()
        if needed[name]
    ]


def _margins(config: ModelConfig, target: Layout) -> dict[str, int]:
    """For the target's devices, in llama.cpp's order. The last one given goes for the rest."""
    devices, given = [use.device for use in target.uses() if use.device != HOST], config.fit_target
    return {name: given[min(at, len(given) - 1)] * MIB for at, name in enumerate(devices)}


def _search(
    config: ModelConfig, layouts: list[Layout], placement: Placement
) -> tuple[Placement, int]:
    """llama.cpp fits one drafter, whose context follows the target's. Room is kept for the rest."""
    target, *drafters = layouts
    follows = drafters and config.ctx_size_draft is None
    drafter = drafters[-1] if follows else None
    kept = _needs(layouts) - _needs([target, drafter] if drafter else [target])
    margins = [margin + kept[device] for device, margin in _margins(config, target).items()]
    least_context = config.fit_ctx if config.ctx_size is None and config.fit != "off" else None
    return fitting.fit(target, drafter, placement, margins, least_context)


def _advice(config: ModelConfig, setup: Setup, layouts: list[Layout]) -> str:
    if setup.draft and any(
        each.spare_bytes < 0
        for each in _budgets([each for each in layouts if each.weights is not layouts[0].weights])
    ):
        return "The draft alone does not: keep it on the CPU with -ngld 0."
    placement, _ = _search(config, layouts, setup.target.placement.left_open())
    if placement.gpu_layers is None:
        return "With -sm layer and --fit on, and without -ngl, -ts and -ot, it is fitted."
    experts = " and some experts on the CPU" * bool(placement.overrides)
    return (
        "With --fit on, and without -ngl, -ts, -ot and --n-cpu-moe, it would get "
        f"-ngl {placement.gpu_layers}{experts}."
    )


def _with_fit(setup: Setup, placement: Placement, context_size: int | None) -> Setup:
    changes = {"fitted_placement": placement, "fitted_context": context_size}
    return setup.model_copy(update={"target": setup.target.model_copy(update=changes)})
