"""Which device holds which part of each model."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from spectune.tuner.config.fields import (
    Also,
    ContextSize,
    Count,
    Layers,
    Mebibytes,
    Section,
    Switch,
    split_commas,
)


def _endpoint(text: str) -> str:
    found = re.fullmatch(r"[A-Za-z0-9_.-]+:([0-9]{1,5})", text.strip())
    if not found or not 0 < int(found[1]) < 2**16:
        raise ValueError("a worker is HOST:PORT, where HOST is a name or an IPv4 address")
    return found[0]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is named twice")
    return names


def _shares(value: Any) -> Any:
    return re.split("[,/]", value) if isinstance(value, str) else value


def _override(text: str) -> str:
    pattern, _, device = text.partition("=")
    if not pattern or not device or "\0" in text:
        raise ValueError("an override is PATTERN=DEVICE, as in exps=CPU")
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"its pattern is not a regular expression: {error}") from None
    return text


Endpoints = Annotated[
    tuple[Annotated[str, AfterValidator(_endpoint)], ...],
    BeforeValidator(split_commas),
    AfterValidator(_distinct),
]
Devices = Annotated[tuple[str, ...], BeforeValidator(split_commas), AfterValidator(_distinct)]
Shares = Annotated[tuple[Annotated[float, Field(ge=0, le=1e15)], ...], BeforeValidator(_shares)]
Overrides = Annotated[
    tuple[Annotated[str, AfterValidator(_override)], ...], BeforeValidator(split_commas)
]
Margins = Annotated[tuple[Mebibytes, ...], Field(min_length=1), BeforeValidator(_shares)]


class PlacementConfig(Section):
    fit: Annotated[Switch, Also("-fit")] = "on"
    """With on, whatever of the context and the layers is not set is fitted to the devices."""
    fit_target: Annotated[Margins, Also("-fitt")] = (1024,)
    """MiB that fitting leaves free on each device: one number for all, or one for each."""
    fit_ctx: Annotated[ContextSize, Field(ge=1), Also("-fitc")] = 4096
    """The smallest context that fitting may choose. After that, it moves weights to the CPU."""
    n_gpu_layers: Annotated[Layers, Also("-ngl --gpu-layers")] = None
    """Target layers on the GPU: a number, all or auto. By default as many as fit."""
    n_gpu_layers_draft: Annotated[Layers, Also("-ngld --gpu-layers-draft --spec-draft-ngl")] = None
    """The same for the draft model. By default all."""
    device: Annotated[Devices, Also("-dev")] = ()
    """Devices for the target, as `spectune doctor` names them, or none. By default all."""
    device_draft: Annotated[Devices, Also("-devd --spec-draft-device")] = ()
    """The same for the draft model, which otherwise takes the target's on this machine."""
    split_mode: Annotated[Literal["none", "layer", "row", "tensor"], Also("-sm")] = "layer"
    """How devices share the target: by layer, row or tensor. With none, one holds it all."""
    main_gpu: Annotated[Annotated[int, Field(ge=-1, le=255)], Also("-mg")] = 0
    """That one's number among the devices. With -sm row, it holds the cache."""
    tensor_split: Annotated[Shares, Also("-ts")] = ()
    """Each device's share of the target's layers, such as 3,1. By default by free memory."""
    cpu_moe: Annotated[bool, Also("-cmoe")] = False
    """Keep the experts of a mixture-of-experts target on the CPU."""
    cpu_moe_draft: Annotated[bool, Also("-cmoed --spec-draft-cpu-moe")] = False
    """The same for the draft model."""
    n_cpu_moe: Annotated[Count, Also("-ncmoe")] = 0
    """Keep the experts of the target's first N layers on the CPU."""
    n_cpu_moe_draft: Annotated[Count, Also("-ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe")] = 0
    """The same for the draft model."""
    n_cpu_ffn: Annotated[Count, Also("-ncffn")] = 0
    """Keep the dense feed-forward weights of the target's first N layers on the CPU."""
    override_tensor: Annotated[Overrides, Also("-ot")] = ()
    """Where the target's tensors go, as PATTERN=DEVICE,PATTERN=DEVICE. The first match wins."""
    override_tensor_draft: Annotated[Overrides, Also("-otd --spec-draft-override-tensor")] = ()
    """The same for the draft model."""
    rpc: Endpoints = ()
    """Workers that hold the target's layers, as HOST:PORT,HOST:PORT. See `spectune worker`."""
