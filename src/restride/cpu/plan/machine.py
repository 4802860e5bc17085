"""What the planner is told about a CPU."""

from __future__ import annotations

from typing import NamedTuple

LINE = 64  # bytes: the unit of prefetching and of streaming stores
WAY = 4096  # bytes: addresses this far apart compete for the same few places in the first-level cache
WAYS = 8  # the number of those places, at the least
SUBVECTOR = 16  # bytes: the part of a vector register within which shuffles are cheap


class Machine(NamedTuple):
    vector_bytes: int
    l2_bytes: int  # of one core
    last_cache_bytes: int
    has_non_temporal: bool  # whether it has stores that bypass the cache
    permutes_bytes: bool = False  # whether one instruction makes a line out of any bytes of two others
    table_entries: int = 0  # of the largest table that it looks up in registers
