"""How much more memory this process may use."""

import resource
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def usable_memory_bytes(cgroups: Path = CGROUPS) -> int:
    """What can be allocated without swapping, under the tightest of the limits on the process."""
    rooms = [psutil.virtual_memory().available, *_rlimit_rooms()]
    for folder in own_cgroups(cgroups):
        rooms += _cgroup_rooms(folder, ["memory.max", "memory.high"], "memory.current", "")
    for folder in own_cgroups(cgroups / "memory", "memory"):
        rooms += _cgroup_rooms(folder, ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
    return max(0, min(rooms))


def own_cgroups(root: Path, controller: str = "") -> list[Path]:
    """The process's cgroup and those above it. Version 1 has a tree for each controller."""
    own = Path()
    for line in read_or_empty(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    return [root / folder for folder in (own, *own.parents)]


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_rooms(folder: Path, limit_files: list[str], usage_file: str, prefix: str) -> list[int]:
    """Cached files count as used, but the kernel drops them to make room."""
    limits = [int(text) for name in limit_files if (text := read_or_empty(folder / name)).isdigit()]
    if not limits:
        return []
    counts = dict(line.split() for line in read_or_empty(folder / "memory.stat").splitlines())
    cached = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    used = int(read_or_empty(folder / usage_file) or 0) - cached
    return [limit - used for limit in limits]


def _rlimit_rooms() -> list[int]:
    """Under `ulimit -v` and `ulimit -d`."""
    rooms = []
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - getattr(psutil.Process().memory_info(), field, 0))
    return rooms
