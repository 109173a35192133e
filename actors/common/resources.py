"""The cores and memory that this process may use, which in a container are not the machine's.

vLLM reads cgroups too, but a worker needs these before its engine imports vLLM, and vLLM's memory
limit is that of the root group alone, which misses a systemd unit's.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def memory_bytes(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory.limit_in_bytes"):
        values = _values("memory", name, cgroups, membership)
        limits += [int(value) for _, value in values if value.isdigit()]
    return min(limits)


def cpu_cores(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    limits = [float(len(os.sched_getaffinity(0)))]
    for _, value in _values("cpu", "cpu.max", cgroups, membership):
        quota, period = value.split()
        if quota.isdigit():
            limits.append(int(quota) / int(period))
    for folder, quota in _values("cpu", "cpu.cfs_quota_us", cgroups, membership):
        if quota.isdigit():
            limits.append(int(quota) / int((folder / "cpu.cfs_period_us").read_text()))
    return min(limits)


def _values(
    controller: str, name: str, cgroups: Path, membership: Path
) -> Iterator[tuple[Path, str]]:
    """Yields a setting from this process's cgroup, v1 or v2, and from each of its ancestors."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = cgroups / controllers / ancestor
            if (folder / name).exists():
                yield folder, (folder / name).read_text().strip()
