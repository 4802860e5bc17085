"""One launch of one kernel, as plain printable data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from restride.arithmetic.reductions import Formula
from restride.arithmetic.transfer import Conversion, Transfer
from restride.dtypes import DType
from restride.gpu.plan.grids import Grid, ceil_pow2, listed
from restride.nests.loops import volume

_EACH = 32  # elements for a thread: half as many of 64 bits, and twice as many of bytes that are gathered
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
        bits = max(each.dtype.bits for each in self.grid.accesses.values())
        each = _EACH // 2 if bits == 64 else 2 * _EACH if bits <= 8 and self.grid.is_exact else _EACH
        return max(32, min(_MOST_THREADS, ceil_pow2(volume(self.grid.inner)) // each))

    def __str__(self) -> str:
        what = f", {self.work.formula.name}" if isinstance(self.work, Computation) else ""
        head = f"{self.strategy}: {self.grid.programs} programs of {self.threads} threads{what}"
        return f"{head}\n  loops  {listed(self.grid.outer)}\n  tile   {listed(self.grid.inner)}"
