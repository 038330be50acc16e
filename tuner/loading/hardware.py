"""What this machine has, whatever llama.cpp was built for."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

from spectune.runtime.llama.fitting import performance_cores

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
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, within the affinity mask and any cgroup quota.

    llama.cpp's threads spin while they wait for each other, so one too many is very slow. So is
    one on an efficiency core.
    """
    cores = performance_cores()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, math.floor(min([cores, *_quotas(cgroups)])))


def usable_memory_bytes(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """What can be allocated without swapping, within any cgroup's limit."""
    limits = [_read(folder / "memory.max") for folder in _own_cgroups(cgroups)]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])


def vector_features(cpuinfo: Path = Path("/proc/cpuinfo")) -> list[str]:
    found = re.search(r"^(?:flags|Features)\s*:(.*)", _read(cpuinfo), re.M)
    flags = found[1].split() if found else []
    return [name for flag, name in _VECTOR_FEATURES.items() if flag in flags]


def installed_gpu(bus: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """One that `make install` can build for."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "an Apple GPU"
    for card in bus.glob("*"):
        if _read(card / "vendor") == _NVIDIA and _read(card / "class").startswith(_DISPLAY_CLASS):
            return "an NVIDIA GPU"
    return None


def _own_cgroups(root: Path) -> list[Path]:
    own = Path(_read(Path("/proc/self/cgroup")).rpartition("::/")[2])
    return [root / folder for folder in (own, *own.parents, Path())]


def _quotas(root: Path) -> list[float]:
    limits = [_read(folder / "cpu.max") for folder in _own_cgroups(root)]
    limits.append(" ".join(_read(root / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")))
    pairs = [limit.split() for limit in limits]
    return [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
