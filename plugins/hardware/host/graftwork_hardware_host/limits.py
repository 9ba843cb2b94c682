"""The memory and the cores that this process may use, inside a container or not."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from graftwork.api import ConfigurationError

_MOST_OF_AVAILABLE = 0.9


@dataclass(frozen=True)
class Memory:
    total: int
    available: int


@dataclass(frozen=True)
class _CgroupFiles:
    limit: str
    usage: str
    reclaimable: str
    """The entry of `memory.stat` for file cache that counts as used but is given up on demand."""


_UNIFIED_FILES = _CgroupFiles("memory.max", "memory.current", "inactive_file")
_LEGACY_FILES = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
)


def memory(root: Path = Path("/")) -> Memory:
    """The tightest of the machine's memory and the limits of this process's control groups."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available)]
    for group, is_unified in _groups(root, "memory"):
        if bound := _read_bound(group, _UNIFIED_FILES if is_unified else _LEGACY_FILES):
            bounds.append(bound)
    return Memory(min(b.total for b in bounds), min(b.available for b in bounds))


def require_memory(size: int) -> None:
    """The system may grant more than it has, and kill the process once that is used."""
    if size > (available := memory().available) * _MOST_OF_AVAILABLE:
        raise ConfigurationError(f"only {available / 1e9:.1f} GB is available")


def cores(root: Path = Path("/")) -> int:
    """How many threads can run at once, without being throttled."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    quotas = (_read_quota(group, is_unified) for group, is_unified in _groups(root, "cpu"))
    return max(int(min([allowed, *quotas])), 1)


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The control groups that bind this process, and whether each is of the unified hierarchy."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            # Every ancestor's limit applies, and a container sees its own group as the root.
            for level in (group, *group.parents):
                yield mount / level, not controllers


def _read_quota(group: Path, is_unified: bool) -> float:
    names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    try:
        quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
    except (OSError, ValueError):  # The group is not visible, or its limit is "max".
        return math.inf
    return quota / period if quota > 0 else math.inf


def _read_bound(group: Path, files: _CgroupFiles) -> Memory | None:
    try:
        limit = int((group / files.limit).read_text())
        used = int((group / files.usage).read_text())
    except (OSError, ValueError):  # The group is not visible, or its limit is "max".
        return None
    return Memory(limit, max(0, limit - used + _read_statistic(group, files.reclaimable)))


def _read_statistic(group: Path, name: str) -> int:
    try:
        words = (group / "memory.stat").read_text().split()
        return int(words[words.index(name) + 1])
    except (OSError, ValueError):
        return 0
