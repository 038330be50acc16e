"""What this machine has, whatever llama.cpp was built for."""

import math
import os
import platform
import re
from pathlib import Path

from spectune.runtime.backends.llama.model.fitting import performance_cores
from spectune.runtime.sandbox.memory import CGROUPS, own_cgroups, read_or_empty

_VECTOR_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
"""Maps Linux's name for each feature to llama.cpp's."""
_GPU_VENDORS = {"0x10de": "an NVIDIA GPU", "0x1002": "an AMD GPU", "0x8086": "an Intel GPU"}
"""The keys are PCI ids. Of several GPUs, the first here is the likeliest to be worth using."""
_DISPLAY_CLASS = "0x03"


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """Returns the number of physical cores, within the affinity mask and any cgroup quota.

    llama.cpp's threads spin while they wait for each other, so one too many is very slow. So is
    one on an efficiency core.
    """
    cores = performance_cores()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, math.floor(min([cores, *_quotas(cgroups)])))


def vector_features(cpuinfo: Path = Path("/proc/cpuinfo")) -> list[str]:
    found = re.search(r"^(?:flags|Features)\s*:(.*)", read_or_empty(cpuinfo), re.M)
    flags = found[1].split() if found else []
    return [name for flag, name in _VECTOR_FEATURES.items() if flag in flags]


def installed_gpu(bus: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """Describes this machine's GPU, if it has one that `make install` can build for."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "an Apple GPU"
    cards = [
        device
        for device in bus.glob("*")
        if read_or_empty(device / "class").startswith(_DISPLAY_CLASS)
    ]
    vendors = {read_or_empty(card / "vendor") for card in cards}
    return next((name for vendor, name in _GPU_VENDORS.items() if vendor in vendors), None)


def _quotas(root: Path) -> list[float]:
    """Returns each CPU quota that a cgroup sets, in cores."""
    limits = [read_or_empty(folder / "cpu.max") for folder in own_cgroups(root)]
    v1_quota = read_or_empty(root / "cpu/cpu.cfs_quota_us")
    v1_period = read_or_empty(root / "cpu/cpu.cfs_period_us")
    limits.append(f"{v1_quota} {v1_period}")
    quotas = []
    for limit in limits:
        match limit.split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return quotas
