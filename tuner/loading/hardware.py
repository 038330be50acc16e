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
"""Linux's names, and llama.cpp's."""
_GPU_VENDORS = {"0x10de": "an NVIDIA GPU", "0x1002": "an AMD GPU", "0x8086": "an Intel GPU"}
"""By PCI id. Where there are several, the first is the likeliest to be worth using."""
_DISPLAY_CLASS = "0x03"


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """Physical cores, within the affinity mask and any cgroup quota.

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
    """One that `make install` can build for."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "an Apple GPU"
    cards = [e for e in bus.glob("*") if read_or_empty(e / "class").startswith(_DISPLAY_CLASS)]
    vendors = {read_or_empty(card / "vendor") for card in cards}
    return next((name for vendor, name in _GPU_VENDORS.items() if vendor in vendors), None)


def _quotas(root: Path) -> list[float]:
    limits = [read_or_empty(folder / "cpu.max") for folder in own_cgroups(root)]
    limits.append(
        " ".join(read_or_empty(root / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period"))
    )
    pairs = [limit.split() for limit in limits]
    return [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
