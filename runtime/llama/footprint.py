"""The memory that a model would take on each device, from a dry run of llama.cpp's own layout."""

import re
from collections import Counter

from spectune.runtime.llama.placement import EXPERT_TENSORS
from spectune.runtime.llama.tensors import tensor_bytes
from spectune.runtime.llama.weights import Weights

HOST = "CPU"
MIB = 2**20


def weight_bytes(weights: Weights) -> Counter[str]:
    sizes, needs = tensor_bytes(weights.path), Counter[str]()
    *layers, output = weights.layer_devices
    if "output.weight" not in sizes and output != HOST:  # Tied, so the device has a copy.
        needs[output] += sizes.get("token_embd.weight", 0)
    for name, size in sizes.items():
        device = output if name.startswith("output") else HOST
        if block := re.match(r"blk\.(\d+)\.", name):
            if int(block[1]) >= weights.loaded_layers:
                continue
            stays = weights.placement.cpu_moe and re.search(EXPERT_TENSORS, name)
            device = HOST if stays else layers[int(block[1])]
        needs[device] += size
    return needs


def context_bytes(weights: Weights, log: list[str]) -> Counter[str]:
    """Its caches and its scratch space, given what was logged as contexts were made."""
    by_buffer = {device.buffer_name: device.name for device in weights.placement.devices()}
    needs, scratch, layers = Counter[str](), dict[str, int](), list[str]()
    for line in log:
        if found := re.search(r"layer +\d+: dev = (\S+)", line):
            layers.append(found[1])
        elif found := re.search(r": size = +([\d.]+) MiB", line):
            for device in layers:
                needs[device] += int(float(found[1]) * MIB / len(layers))
            layers.clear()
        elif found := re.search(r"(\S+) compute buffer size = +([\d.]+) MiB", line):
            scratch[by_buffer.get(found[1], HOST)] = int(float(found[2]) * MIB)
    return needs + Counter(scratch)
