"""One launch of one kernel, as plain printable data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from restride.arithmetic.reductions import Formula
from restride.arithmetic.transfer import Conversion, Transfer
from restride.dtypes import DType
from restride.gpu.plan.grids import Grid, ceil_pow2, listed
from restride.nests.loops import volume

_EACH = 16, 32  # elements for a thread: of 32 bits or more, and of fewer
_MOST_THREADS = 512


class Computation(NamedTuple):
    """The outputs of the formula that the grid has an access for are stored."""

    formula: Formula
    working: DType
    conversion: Conversion | None = None  # by which an output for each element is made
    given: Mapping[str, str] = {}  # those of its terms that are outputs of the formula


class Launch(NamedTuple):
    strategy: str
    grid: Grid
    work: Transfer | Computation
    backward: bool = False  # whether programs start from the end, where the cache still has what the last launch read

    @property
    def threads(self) -> int:
        grid = self.grid
        bits = max(
            [o.dtype.bits for o in grid.accesses.values() if o.array >= 0 and all(map(o.moves_along, grid.inner))],
            default=8,
        )
        return max(32, min(_MOST_THREADS, ceil_pow2(volume(grid.inner)) // _EACH[bits < 32]))

    def __str__(self) -> str:
        what = f", {self.work.formula.name}" if isinstance(self.work, Computation) else ""
        head = f"{self.strategy}: {self.grid.programs} programs of {self.threads} threads{what}"
        return f"{head}\n  loops  {listed(self.grid.outer)}\n  tile   {listed(self.grid.inner)}"
