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
        gpu_layers=config.n_gpu_layers,
        device_names=config.device,
        tensor_split=config.tensor_split,
        cpu_moe=config.cpu_moe,
        workers=config.rpc,
        split_mode=config.split_mode,
        main_gpu=config.main_gpu,
        overrides=_overrides(config.override_tensor) + on_cpu,
    )


def draft_placement(config: ModelConfig) -> Placement:
    """Returns where the draft model goes.

    It stays on this machine unless it is sent away: each draft token would cost a round trip.
    """
    local_names = {gpu.name for gpu in local_gpus()}
    names = config.device_draft
    if not names and (config.device or (local_names and config.split_mode == "none")):
        target_names = [device.name for device in target_placement(config).devices()]
        names = tuple(name for name in target_names if name in local_names) or NO_DEVICE
    is_local = set(names) <= {*local_names, *NO_DEVICE}
    on_cpu = first_layers_on_cpu(experts=config.n_cpu_moe_draft)
    return Placement(
        gpu_layers=config.n_gpu_layers_draft,
        device_names=names,
        cpu_moe=config.cpu_moe_draft,
        workers=() if is_local else config.rpc,
        overrides=_overrides(config.override_tensor_draft) + on_cpu,
    )


def _overrides(texts: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    overrides = []
    for text in texts:
        pattern, _, device = text.partition("=")
        overrides.append((pattern, device))
    return tuple(overrides)


def describe_model(weights: Weights) -> dict[str, Any]:
    """Returns where the layers are. It asks no device anything, so any thread may call it."""
    known = {device.name: device for device in [*local_devices(), *weights.placement.devices()]}
    *layer_devices, output_device = weights.layer_devices
    return {
        "devices": [
            {"name": name, "description": known[name].description, "remote": known[name].is_remote}
            for name in weights.device_names
        ],
        "layers": _layer_ranges(layer_devices),
        "output": output_device,
        "experts_on_cpu": weights.placement.cpu_moe,
        "overrides": [
            {"pattern": pattern, "device": device}
            for pattern, device in weights.placement.overrides
        ],
    }


def _layer_ranges(layer_devices: list[str]) -> list[dict[str, Any]]:
    """Returns each run of neighbouring layers that are on one device."""
    ranges = []
    for device, run in groupby(range(len(layer_devices)), key=lambda layer: layer_devices[layer]):
        layers = list(run)
        ranges.append({"device": device, "first": layers[0], "last": layers[-1]})
    return ranges


def summarise(weights: Weights) -> str:
    """Returns a line such as "0-9 on CPU, 10-31 on CUDA0, output on CUDA0"."""
    description = describe_model(weights)
    phrases = [f"{run['first']}-{run['last']} on {run['device']}" for run in description["layers"]]
    phrases.append(f"output on {description['output']}")
    override_devices = sorted({override["device"] for override in description["overrides"]})
    phrases += [f"some tensors on {device}" for device in override_devices]
    return ", ".join(phrases)
