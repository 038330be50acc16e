"""The CPU that this process may really use."""

import math
import os
from pathlib import Path

import psutil


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, within the affinity mask and any cgroup quota.

    llama.cpp's threads spin while they wait for each other, so one too many is very slow.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, math.floor(min([cores, *_quotas(cgroups)])))


def _quotas(root: Path) -> list[float]:
    own = Path(_read(Path("/proc/self/cgroup")).rpartition("::/")[2])
    limits = [_read(root / folder / "cpu.max") for folder in (own, *own.parents, Path())]
    limits.append(" ".join(_read(root / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")))
    pairs = [limit.split() for limit in limits]
    return [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
