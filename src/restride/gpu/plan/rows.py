"""The launches of a formula. There is one if a tile can hold whole rows.

Longer rows are split between programs, and done by the formulas of `Formula.in_chunks`. The first leaves each chunk's
reductions in a table of rows x chunks. The second takes that for a tensor of its own, and so may be split in turn.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from restride.arithmetic.terms import Scope
from restride.blocks import Block, ceil_div
from restride.dtypes import DType
from restride.gpu.plan.covers import NOWHERE, Access, Cover, cover_of
from restride.gpu.plan.grids import WIDEST, fastest_first, for_rows, grid_of
from restride.gpu.plan.launches import Computation, Launch
from restride.layout import Layout
from restride.nests.loops import Box, Loop, volume
from restride.nests.operands import Operand

PLACE = "place"  # an operand with no memory: each element's number within its row


class RowPlanner:
    """For a tensor of this shape. Its tables lie in the array `scratch`."""

    def __init__(self, shape: Sequence[int], scratch: int) -> None:
        self._shape, self._scratch, self.scratch_bytes = shape, scratch, 0

    def launches(
        self, work: Computation, operands: Mapping[str, Operand], groups: Sequence[int], *, backward: bool = False
    ) -> list[Launch]:
        """The first operand is the one that is read. Each of the `groups` is a row."""
        if not math.prod(self._shape):
            return []
        formula = work.formula
        if not formula.may_be_cut:
            operands = {**operands, PLACE: _places(self._shape, groups)}
        written = [name for name, term in formula.outputs.items() if term.scope is Scope.ELEMENT]
        extents = operands[written[0]].layout.padded_shape if written else self._shape
        cover = cover_of(operands, self._shape, extents, groups)
        return self._over(work, cover, list(dict.fromkeys([next(iter(operands)), *written])), backward)

    def _over(self, work: Computation, cover: Cover, names: Sequence[str], backward: bool = False) -> list[Launch]:
        """`names` are those of the input and any output that the tile is made for."""
        sides, loops = [cover.accesses[name] for name in names], cover.box.loops
        extents = for_rows(cover, sides, work.working.bits, may_cut=work.formula.may_be_cut)
        fastest = next(iter(fastest_first(loops, sides[0].track)), 0)
        strategy = "along rows" if fastest < cover.in_row else "across rows" if work.formula.reductions else "elements"
        within, rows = loops[: cover.in_row], loops[cover.in_row :]
        counts = [ceil_div(loop.size, extent) for loop, extent in zip(within, extents, strict=False)]
        if (chunks := math.prod(counts)) == 1:
            return [Launch(strategy, grid_of(cover, extents, sides[0]), work, backward)]

        (reducing, merging, mapping), working = work.formula.in_chunks, work.working
        still, numbers = [0] * len(within), _numbering([loop.size for loop in rows])
        partial, pitches = self._tables(reducing.outputs, volume(rows) * chunks, working), [n * chunks for n in numbers]
        first = self._with(cover, partial, still + pitches, working)
        steps = {first.accesses[name].track: _numbering(counts) + [0] * len(rows) for name in partial}
        launches = [
            Launch(f"chunks {strategy}", grid_of(first, extents, sides[0], steps), Computation(reducing, working))
        ]

        origin, read = cover.box.origin, {f"{name} of chunks": start for name, start in partial.items()}
        merge = cover._replace(box=Box(origin, (Loop(chunks, (0,) * len(origin)), *rows)), in_row=1)
        merge = self._with(merge, read, [1, *pitches], working)
        if not work.formula.maps:
            return launches + self._over(Computation(merging, working), merge, [*read][:1])
        whole = self._tables(merging.outputs, volume(rows), working)
        launches += self._over(
            Computation(merging, working), self._with(merge, whole, [0, *numbers], working), [*read][:1]
        )
        last = grid_of(self._with(cover, whole, still + numbers, working), extents, sides[0])
        return [*launches, Launch(f"chunks {strategy}", last, work._replace(formula=mapping), backward=True)]

    def _tables(self, names: Iterable[str], size: int, dtype: DType) -> dict[str, int]:
        """The element of the scratch memory at which each starts."""
        starts = {}
        for name in names:
            starts[name] = self.scratch_bytes // dtype.itemsize
            self.scratch_bytes += ceil_div(dtype.nbytes(size), WIDEST) * WIDEST
        return starts

    def _with(self, cover: Cover, tables: Mapping[str, int], strides: Sequence[int], dtype: DType) -> Cover:
        for name, start in tables.items():
            cover, track = cover.with_track(strides, start)
            cover = cover.with_accesses({name: Access(self._scratch, dtype, track)})
        return cover


def _numbering(sizes: Sequence[int]) -> list[int]:
    """The strides that number the steps of a nest."""
    return [math.prod(sizes[:k]) for k in range(len(sizes))]


def _places(shape: Sequence[int], groups: Sequence[int]) -> Operand:
    each = zip(shape, groups, _numbering(groups[::-1])[::-1], strict=True)
    blocks = [[Block(group, stride), Block(ceil_div(size, group), 0)] for size, group, stride in each]
    return Operand.of(NOWHERE, Layout(shape, blocks=blocks))
