"""Fits the models to the devices, or says why they do not fit and what would."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import HOST, MIB, local_gpus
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
        needed_mib = self.needed_bytes // MIB
        free_mib = self.free_bytes // MIB
        return f"{self.device} needs {needed_mib} MiB and has {free_mib} MiB free"


def fitted(config: ModelConfig, setup: Setup) -> Setup:
    """Returns the setup with a placement and a context size that fit the devices.

    Call it before loading, because a worker that is given too much is killed, and says nothing.
    """
    if config.split_mode == "tensor":  # llama.cpp can neither fit nor measure such a model.
        return setup
    if not any(model.placement.is_offloaded for model in setup.models):
        return setup
    is_fit_on = config.fit != "off"
    if not (is_fit_on or config.rpc):
        return setup
    may_refit = is_fit_on and setup.target.placement.is_offloaded
    if may_refit and config.ctx_size is None:
        setup = _with_fit(setup, setup.target.placement, context_size=0)
    with _dry_run(config, setup) as layouts:
        device_budgets = _budgets(layouts)
        margins = _margins(config, setup, layouts[0])
        if may_refit and _lacks_margin(device_budgets, margins):
            placement, size = _search(config, setup, layouts, setup.target.placement)
            context_size = size if size and config.ctx_size is None else None
            setup = _with_fit(setup, placement, context_size)
            device_budgets = budgets(config, setup)
        exceeded = [budget for budget in device_budgets if budget.spare_bytes < 0]
        if exceeded:
            raise _does_not_fit(setup, exceeded, _advice(config, setup, layouts))
    return setup


def _lacks_margin(device_budgets: list[Budget], margins: dict[str, int]) -> bool:
    spare_bytes = {budget.device: budget.spare_bytes for budget in device_budgets}
    return any(spare_bytes.get(device, margin) < margin for device, margin in margins.items())


def _does_not_fit(setup: Setup, exceeded: list[Budget], advice: str) -> SpectuneError:
    # Memory that another program holds may be free again by the next start.
    is_hopeless = any(budget.needed_bytes > budget.total_bytes for budget in exceeded)
    error_class = ConfigError if is_hopeless else SpectuneError
    model_names = " with ".join(model.path.name for model in setup.models)
    shortages = "; ".join(map(str, exceeded))
    return error_class(
        f"{model_names} does not fit: {shortages}. {advice} "
        "A smaller -c, or -ctk q8_0 -ctv q8_0, would leave room for more layers."
    )


def needs(config: ModelConfig, setup: Setup) -> Counter[str]:
    """Returns the bytes that the models need on each device."""
    with _dry_run(config, setup) as layouts:
        return _needs(layouts)


def budgets(config: ModelConfig, setup: Setup) -> list[Budget]:
    """Returns a budget for each GPU and worker that would hold something."""
    with _dry_run(config, setup) as layouts:
        return _budgets(layouts)


@contextmanager
def _dry_run(config: ModelConfig, setup: Setup) -> Iterator[list[Layout]]:
    """Yields the layout of every context that a start would make, the target's first.

    No tensor is allocated or read.
    """
    with library.without_warnings(), ExitStack() as stack:

        def head_layouts(head: AutoregressiveHead | BlockHead) -> list[Layout]:
            stack.enter_context(closing(head))
            return [
                Layout(head.weights, context.params, context.handle) for context in head.contexts
            ]

        weights = stack.enter_context(closing(setup.target.load(dry_run=True)))
        target = stack.enter_context(closing(open_target(config, setup.target, weights)))
        layouts = [Layout(weights, target.params, target.handle)]
        if head := open_own_head(target):
            layouts += head_layouts(head)
        if draft := setup.draft:
            weights = stack.enter_context(closing(draft.load(dry_run=True)))
            if draft.head_kind:
                layouts += head_layouts(open_head(draft.head_kind, weights, target, threads=1))
            else:
                context = stack.enter_context(closing(open_draft(config, draft, weights, target)))
                layouts.append(Layout(weights, context.params, context.handle))
        yield layouts


def _needs(layouts: list[Layout]) -> Counter[str]:
    bytes_by_device = Counter[str]()
    counted_weights = set()
    for layout in layouts:
        for use in layout.uses():
            bytes_by_device[use.device] += use.context_bytes
            if layout.weights not in counted_weights:
                bytes_by_device[use.device] += use.weight_bytes
        counted_weights.add(layout.weights)
    return bytes_by_device


def _budgets(layouts: list[Layout]) -> list[Budget]:
    needed_bytes = _needs(layouts)
    uses = [use for layout in layouts for use in layout.uses()]
    use_by_device = {use.device: use for use in uses if use.total_bytes}
    return [
        Budget(
            device=device,
            needed_bytes=needed_bytes[device],
            free_bytes=use.free_bytes,
            total_bytes=use.total_bytes,
        )
        for device, use in use_by_device.items()
        if needed_bytes[device]
    ]


def _margins(config: ModelConfig, setup: Setup, target: Layout) -> dict[str, int]:
    """Returns the bytes to leave free on each of the target's devices, in llama.cpp's order.

    The last margin that is given applies to the remaining devices.
    """
    devices = [use.device for use in target.uses() if use.device != HOST]
    margins_mib = config.fit_target
    last = len(margins_mib) - 1
    margins = {device: margins_mib[min(index, last)] * MIB for index, device in enumerate(devices)}
    for gpu in local_gpus()[:1]:
        if gpu.name in margins:
            margins[gpu.name] += setup.offloaded_projector_bytes
    return margins


def _search(
    config: ModelConfig, setup: Setup, layouts: list[Layout], placement: Placement
) -> tuple[Placement, int]:
    """Returns the placement and the context size that llama.cpp's fitting finds.

    llama.cpp fits one drafter, whose context follows the target's. Room is kept for the rest.
    """
    target, *drafters = layouts
    follows_target = drafters and config.ctx_size_draft is None
    drafter = drafters[-1] if follows_target else None
    fitted_layouts = [target, drafter] if drafter else [target]
    reserved_bytes = _needs(layouts) - _needs(fitted_layouts)
    margin_bytes = [
        margin + reserved_bytes[device]
        for device, margin in _margins(config, setup, target).items()
    ]
    may_shrink_context = config.ctx_size is None and config.fit != "off"
    least_context = config.fit_ctx if may_shrink_context else None
    return fitting.fit(
        target, drafter, placement, margin_bytes=margin_bytes, least_context=least_context
    )


def _advice(config: ModelConfig, setup: Setup, layouts: list[Layout]) -> str:
    if setup.draft:
        target_weights = layouts[0].weights
        draft_layouts = [layout for layout in layouts if layout.weights is not target_weights]
        if any(budget.spare_bytes < 0 for budget in _budgets(draft_layouts)):
            return "The draft alone does not: keep it on the CPU with -ngld 0."
    placement, _ = _search(config, setup, layouts, setup.target.placement.left_open())
    if placement.gpu_layers is None:
        return "With -sm layer and --fit on, and without -ngl, -ts and -ot, it is fitted."
    experts = " and some experts on the CPU" if placement.overrides else ""
    return (
        "With --fit on, and without -ngl, -ts, -ot and --n-cpu-moe, it would get "
        f"-ngl {placement.gpu_layers}{experts}."
    )


def _with_fit(setup: Setup, placement: Placement, context_size: int | None) -> Setup:
    changes = {"fitted_placement": placement, "fitted_context": context_size}
    target = setup.target.model_copy(update=changes)
    return setup.model_copy(update={"target": target})
