"""Where each model's layers are asked to go, and how `/props` and `doctor` show where they are."""

from itertools import groupby
from typing import Any

from spectune.runtime.backends.llama.devices.device import local_devices, local_gpus
from spectune.runtime.backends.llama.devices.placement import (
    NO_DEVICE,
    Placement,
    first_layers_on_cpu,
)
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.tuner.config import ModelConfig


def target_placement(config: ModelConfig) -> Placement:
    on_cpu = first_layers_on_cpu(experts=config.n_cpu_moe, dense=config.n_cpu_ffn)
    return Placement(
        config.n_gpu_layers,
        config.device,
        config.tensor_split,
        config.cpu_moe,
        config.rpc,
        config.split_mode,
        config.main_gpu,
        _overrides(config.override_tensor) + on_cpu,
    )


def draft_placement(config: ModelConfig) -> Placement:
    """It stays on this machine unless it is sent away: each draft token would cost a round trip."""
    local, names = {gpu.name for gpu in local_gpus()}, config.device_draft
    if not names and (config.device or (local and config.split_mode == "none")):
        targets = (each.name for each in target_placement(config).devices())
        names = tuple(name for name in targets if name in local) or NO_DEVICE
    on_cpu = first_layers_on_cpu(experts=config.n_cpu_moe_draft)
    return Placement(
        config.n_gpu_layers_draft,
        names,
        cpu_moe=config.cpu_moe_draft,
        workers=() if set(names) <= {*local, *NO_DEVICE} else config.rpc,
        overrides=_overrides(config.override_tensor_draft) + on_cpu,
    )


def _overrides(texts: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    return tuple((pattern, device) for pattern, _, device in (e.partition("=") for e in texts))


def describe_model(weights: Weights) -> dict[str, Any]:
    """It asks no device anything, so any thread may call it."""
    known = {device.name: device for device in [*local_devices(), *weights.placement.devices()]}
    *layers, output = weights.layer_devices
    ranges = []
    for name, run in groupby(range(len(layers)), layers.__getitem__):
        numbers = list(run)
        ranges.append({"device": name, "first": numbers[0], "last": numbers[-1]})
    return {
        "devices": [
            {"name": name, "description": known[name].description, "remote": known[name].is_remote}
            for name in weights.device_names
        ],
        "layers": ranges,
        "output": output,
        "experts_on_cpu": weights.placement.cpu_moe,
        "overrides": [
            {"pattern": pattern, "device": device}
            for pattern, device in weights.placement.overrides
        ],
    }


def summarise(weights: Weights) -> str:
    """Such as "0-9 on CPU, 10-31 on CUDA0, output on CUDA0"."""
    found = describe_model(weights)
    ranges = [f"{each['first']}-{each['last']} on {each['device']}" for each in found["layers"]]
    moved = sorted({each["device"] for each in found["overrides"]})
    ranges.append(f"output on {found['output']}")
    return ", ".join(ranges + [f"some tensors on {device}" for device in moved])
