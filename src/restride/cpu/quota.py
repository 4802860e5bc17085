"""The number of CPUs that this process can keep busy. A container often sees many more than its quota allows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from restride.blocks import ceil_div


def usable_cpus(root: Path = Path("/")) -> int:
    """Return the number of CPUs that both the affinity mask and the cgroup quotas allow."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    return min([visible, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """Yield the quota of this process's cgroup and of each of its ancestors, in CPUs, rounded up.

    A line of /proc/self/cgroup is `0::/pod/app` in cgroup v2, and `4:cpu,cpuacct:/pod/app` in v1. A container may have
    its own cgroup mounted as the root, which is one of the ancestors.
    """
    with contextlib.suppress(OSError, ValueError):  # The system may have no cgroups.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                mount = root / "sys/fs/cgroup"
                files = ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup/cpu"
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            own_cgroup = PurePosixPath(path.lstrip("/"))
            for cgroup in (own_cgroup, *own_cgroup.parents):
                with contextlib.suppress(OSError, ValueError):  # A file may be missing, or the quota may be "max".
                    words = [word for file in files for word in (mount / cgroup / file).read_text().split()]
                    quota, period = map(int, words)
                    if quota > 0 and period > 0:
                        yield ceil_div(quota, period)
