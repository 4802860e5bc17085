"""One launch of one kernel, as plain printable data."""

from __future__ import annotations

from typing import NamedTuple

from restride.gpu.plan.grids import Grid, ceil_pow2, listed
from restride.ir.bodies import Body
from restride.ir.maps import Map
from restride.nests.loops import volume

_EACH = 32  # elements for a thread: half as many of 64 bits, and twice as many of bytes that are gathered
_MOST_THREADS = 512


class Computation(NamedTuple):
    """The work of a pass with groups."""

    body: Body
    fill: int | None  # for the padding of its first element output; see `Pass.fills`
    may_alias: bool


class Launch(NamedTuple):
    strategy: str
    grid: Grid
    work: Map | Computation
    backward: bool = False  # whether programs start from the end, where the cache still has what the last launch read

    @property
    def threads(self) -> int:
        bits = max(each.dtype.bits for each in self.grid.accesses.values())
        each = _EACH // 2 if bits == 64 else 2 * _EACH if bits <= 8 and self.grid.is_exact else _EACH
        return max(32, min(_MOST_THREADS, ceil_pow2(volume(self.grid.inner)) // each))

    def __str__(self) -> str:
        reductions = self.work.body.reductions if isinstance(self.work, Computation) else []
        what = f", {' and '.join(node.op for node in reductions)}" if reductions else ""
        head = f"{self.strategy}: {self.grid.programs} programs of {self.threads} threads{what}"
        return f"{head}\n  loops  {listed(self.grid.outer)}\n  tile   {listed(self.grid.inner)}"
