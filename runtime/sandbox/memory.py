"""How much more memory this process may use."""

import resource
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
RESERVE_BYTES = 2**28
"""The caches leave so much of the process's memory free for everything else."""


def usable_memory_bytes(cgroups: Path = CGROUPS) -> int:
    """Returns what can be allocated without swapping, under the process's tightest limit."""
    rooms = [psutil.virtual_memory().available, *_rlimit_rooms()]
    for folder in own_cgroups(cgroups):
        rooms += _cgroup_rooms(
            folder, ["memory.max", "memory.high"], usage_file="memory.current", prefix=""
        )
    for folder in own_cgroups(cgroups / "memory", "memory"):
        rooms += _cgroup_rooms(
            folder, ["memory.limit_in_bytes"], usage_file="memory.usage_in_bytes", prefix="total_"
        )
    return max(0, min(rooms))


def own_cgroups(root: Path, controller: str = "") -> list[Path]:
    """Returns the process's cgroup and those above it. Version 1 has a tree for each controller."""
    cgroup = Path()
    for line in read_or_empty(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
    return [root / folder for folder in (cgroup, *cgroup.parents)]


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_rooms(folder: Path, limit_files: list[str], usage_file: str, prefix: str) -> list[int]:
    """Returns the bytes left under each of a cgroup's limits.

    The kernel counts cached files as used, but drops them to make room.
    """
    texts = [read_or_empty(folder / name) for name in limit_files]
    limits = [int(text) for text in texts if text.isdigit()]
    if not limits:
        return []
    counts = dict(line.split() for line in read_or_empty(folder / "memory.stat").splitlines())
    cached = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    used = int(read_or_empty(folder / usage_file) or 0) - cached
    return [limit - used for limit in limits]


def _rlimit_rooms() -> list[int]:
    """Returns the bytes left under `ulimit -v` and `ulimit -d`."""
    rooms = []
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - getattr(psutil.Process().memory_info(), field, 0))
    return rooms
