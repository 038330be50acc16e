"""Where each model's layers are, as `/props` and `spectune doctor` show it."""

from itertools import groupby
from typing import Any

from spectune.runtime.llama.devices import local_devices
from spectune.runtime.llama.weights import Weights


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
            for name in dict.fromkeys(weights.layer_devices)
        ],
        "layers": ranges,
        "output": output,
        "experts_on_cpu": weights.placement.cpu_moe,
    }


def summarise(weights: Weights) -> str:
    """Such as "0-9 on CPU, 10-31 on CUDA0, output on CUDA0"."""
    found = describe_model(weights)
    ranges = [f"{each['first']}-{each['last']} on {each['device']}" for each in found["layers"]]
    return ", ".join([*ranges, f"output on {found['output']}"])
