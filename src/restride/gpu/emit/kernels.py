"""The two kinds of kernel: one moves a tile, and the other runs a formula on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.arithmetic.constants import scalar_offset
from restride.arithmetic.evaluation import Terms
from restride.arithmetic.reductions import DIAGONAL
from restride.arithmetic.terms import ARRAYS, Scope, Term
from restride.arithmetic.transfer import Transfer
from restride.dtypes import DType
from restride.floats import largest
from restride.gpu.emit.arithmetic import GpuArithmetic
from restride.gpu.emit.memory import Memory
from restride.gpu.emit.program import Parameters, Program
from restride.gpu.emit.values import Source, Value
from restride.gpu.emit.views import View
from restride.gpu.plan.covers import Access
from restride.gpu.plan.grids import WIDEST
from restride.gpu.plan.launches import Computation, Launch
from restride.gpu.plan.rows import PLACE
from restride.gpu.target import Target
from restride.nests.loops import Loop

_OUT_OF_RANGE = "restride: an index of take or put is out of range"
_BAD_INDEX = {
    "wrap": _OUT_OF_RANGE,
    "skip": _OUT_OF_RANGE,
    "refuse": f"{_OUT_OF_RANGE}, or is negative. If it is negative, give negative='skip' or negative='wrap'.",
}


class Kernel(NamedTuple):
    """All that is compiled."""

    text: str
    types: tuple[str, ...]  # of its parameters
    warps: int


def written(launch: Launch, target: Target, alignments: Sequence[int]) -> tuple[Kernel, Parameters]:
    """See `Memory` for the alignments."""
    tile = _Tile(launch, target, alignments)
    if isinstance(launch.work, Transfer):
        tile.move(launch.work)
    else:
        tile.compute(launch.work)
    addresses, words, numbers = parameters = tile.program.parameters
    names = [f"address{k}" for k in addresses] + [f"word{k}" for k in words]
    types = ("i64",) * len(names) + (f"i{tile.program.bits}",) * len(numbers)
    names += [f"number{k}" for k in range(len(numbers))]
    lines = [f"def restride_{launch.strategy.replace(' ', '_')}({', '.join(names)}):", *tile.program.source.lines]
    return Kernel("\n    ".join(lines) + "\n", types, max(1, launch.threads // target.warp)), parameters


class _Tile:
    def __init__(self, launch: Launch, target: Target, alignments: Sequence[int]) -> None:
        self.program = Program(Source(for_hardware=bool(target.backend)), launch.grid, backward=launch.backward)
        self._grid, self._accesses, self._target = launch.grid, launch.grid.accesses, target
        self._memory = Memory(self.program, alignments)

    def move(self, transfer: Transfer) -> None:
        """Elements are converted on the side where they are wider, so that the narrower ones are exchanged."""
        grid, dst, (src_type, dst_type, conversion, _) = self._grid, self._accesses["dst"], transfer
        side = self._accesses["src"] if transfer.converts_first else dst
        view = (View.by_run if grid.is_exact else View.by_loops)(grid.inner, side.track)
        fill, is_imaginary = self.program.word(0).resized(8 * dst.dtype.itemsize), None
        if part := self._accesses.get("part"):
            is_imaginary = self._memory.offsets(part, view).equals(1)
            fill = is_imaginary.select(
                self.program.word(8) if fill.bits == 64 else (self.program.word(0) >> 32).resized(32), fill
            )
        if transfer.fill is not None:
            fill = fill.like(transfer.fill)
        raw = fill if src_type is None else self._memory.load(self._accesses["src"], view)
        if src_type and conversion:
            fetch = functools.partial(self._term, view, dst, transfer.type_of("beta"))
            raw = GpuArithmetic(self._target, is_imaginary).converted(fetch, raw, src_type, dst_type, conversion)
        gathered = self._accesses["src"].lookup if src_type else None
        if gathered:  # The load was masked for a skipped or a bad index, and so left anything in its lanes.
            raw = self._memory.index(gathered, view).is_in_range.select(raw, 0)
        self._store(dst, view, raw, fill, reads_it=transfer.accumulates)
        if lookup := gathered or dst.lookup:
            self.program.source.require(self._memory.index(lookup, view).is_allowed, _BAD_INDEX[lookup.negative])

    def _term(self, view: View, dst: Access, working: DType, name: str) -> Value:
        """The raw bits of one of a conversion's, or of one of the call's numbers."""
        if access := (dst if name == "old" else self._accesses.get(name)):
            return self._memory.load(access, view)
        return self.program.word(scalar_offset(name)).as_float().to_float(working.bits).as_bits()

    def _store(self, access: Access, view: View, raw: Value, fill: Value | int, *, reads_it: bool) -> None:
        """With its padding. If it may have been read, several threads may have read one slot, and all must be done."""
        padded = [limit for limit in self._grid.real if limit not in access.limits]
        if padded and (real := self.program.mask(padded, view)):
            raw = real.select(raw, fill)
        if reads_it:
            self.program.source.lines.append("tl.debug_barrier()")
        self._memory.store(access, view, raw)

    def compute(self, work: Computation) -> None:
        formula, working, conversion, given = work
        numbers, accesses = GpuArithmetic(self._target), self._accesses
        leader = accesses[next((name for name in formula.arrays if formula.arrays[name] is Scope.ELEMENT), "dst")]
        view = View.by_loops(self._grid.inner, leader.track)

        def fetch(term: Term) -> Value:
            if term.reduces:
                return self._reduced(term, terms, view, working)
            if term.operation == "constant":
                return Value(self.program.source, "", "float", working.bits).like(term.value)
            if term.operation == "number":
                return self._term(view, leader, working, term.name).as_float()
            if term.operation not in ARRAYS:
                return self._memory.offsets(accesses[PLACE], view).to_float(working.bits)
            if term.name == DIAGONAL:
                return self._memory.offsets(accesses[DIAGONAL], view) < 1
            dtype, is_whole = accesses[term.name].dtype, all(map(accesses[term.name].moves_along, self._grid.inner))
            raw = self._memory.load(accesses[term.name], view, self._shown if formula.hidden and is_whole else None)
            return raw.differs(0) if dtype.family == "bool" else numbers.decoded(raw, dtype, working.bits)

        def term_of(access: Access, name: str) -> Value:
            return (
                terms[formula.outputs[given[name]]].as_bits()
                if name in given
                else self._term(view, access, working, name)
            )

        terms = Terms(numbers, {}, fetch)
        for term in formula.reductions:
            terms[term] = fetch(term)
        for name, term in formula.outputs.items():
            if (access := accesses.get(name)) is None:
                continue
            if term.scope is not Scope.ELEMENT:
                self._memory.store(access, view, numbers.encoded(terms[term], access.dtype))
            elif conversion:
                fetch_term = functools.partial(term_of, access)
                raw = numbers.converted(fetch_term, terms[term].as_bits(), working, access.dtype, conversion)
                self._store(access, view, raw, 0, reads_it=not given)
            else:
                self._store(access, view, numbers.encoded(terms[term], access.dtype), 0, reads_it=False)

    def _shown(self, view: View) -> Value:
        """Where a wide access would have anything on the diagonal or below it."""
        track, (others, run) = self._accesses[DIAGONAL].track, view.axes
        if run and run[0].strides[track] > 0:  # each access goes by its first element
            (size, strides, _, _), step = run[0], min(WIDEST, run[0].size)
            run = Loop(step, (0,) * len(strides)), Loop(size // step, tuple([step * s for s in strides])), *run[1:]
        return self.program.at(track, View((others, run))) < 1

    def _reduced(self, term: Term, terms: Terms[Value], view: View, working: DType) -> Value:
        """What a maximum is taken of becomes -inf outside the row. So its exponentials need no second mask."""
        grid, (operand,), is_maximum = self._grid, term.operands, term.operation == "greatest"
        in_row, within = grid.inner[: grid.in_row], (*grid.inner[: grid.in_row], *grid.chunks)
        value = terms[operand].as_bits() if term.operation == "peak" else terms[operand]
        limits = [each for each in (*grid.real, *grid.edges) if any(loop.strides[each.track] for loop in within)]
        is_masked = term.shift and operand.operation == "exp of nonpositive"
        if not is_masked and (real := self.program.mask(limits, view)):
            value = real.select(value, -math.inf if is_maximum else 0)
        if is_maximum:
            terms[operand] = value
        value = (
            value.computed(f"tl.broadcast_to({value}, {view.shape})", shape=view.shape)
            if value.shape != view.shape
            else value
        )
        for axis in (k for k, loops in enumerate(view.axes) if loops and loops[0] in in_row):
            shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
            function = "sum" if term.operation == "total" else "max"
            value = value.computed(f"tl.{function}({value}, {axis}, keep_dims=True)", shape=shape)
        return value if term.operation == "total" else value.max(-largest(working) if is_maximum else 0).as_float()
