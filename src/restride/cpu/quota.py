"""How many CPUs this process may keep busy. A container often sees all of its host's, and has time on only a few."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from restride.blocks import ceil_div


def usable_cpus(root: Path = Path("/")) -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """In CPUs, rounded up: that of our cgroup, and of each one above it.

    A line of /proc/self/cgroup is `0::/pod/app` in version 2, and `4:cpu,cpuacct:/pod/app` in version 1. A container
    may have its own group mounted at the top, which is among those above.
    """
    with contextlib.suppress(OSError, ValueError):  # as on a system with no cgroups
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = PurePosixPath(path.lstrip("/"))
            for each in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                    if quota > 0 and period > 0:
                        yield ceil_div(quota, period)
