"""How much memory this process may use, inside a container or not."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Memory:
    total: int
    available: int


@dataclass(frozen=True)
class _CgroupFiles:
    mount: str
    limit: str
    usage: str
    reclaimable: str
    """The entry of `memory.stat` for file cache that counts as used but is given up on demand."""


_FILES_BY_CONTROLLER = {
    "": _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupFiles(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def measure(root: Path = Path("/")) -> Memory:
    """The tightest of the machine's memory and the limits of this process's control groups."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_cgroup_bounds(root)]
    return Memory(min(b.total for b in bounds), min(b.available for b in bounds))


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controller, path = membership.split(":", 2)
        if files := _FILES_BY_CONTROLLER.get(controller):
            group = Path(path.lstrip("/"))
            # Every ancestor's limit applies, and a container sees its own group as the root.
            for level in (group, *group.parents):
                if bound := _read_bound(root / files.mount / level, files):
                    yield bound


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
