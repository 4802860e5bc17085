"""The two kinds of kernel: one moves a tile, and the other runs a body with groups on it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from restride.arithmetic.constants import scalar_offset
from restride.arithmetic.evaluation import Evaluator
from restride.floats import largest
from restride.gpu.emit.arithmetic import GpuArithmetic
from restride.gpu.emit.memory import Memory
from restride.gpu.emit.program import Parameters, Program
from restride.gpu.emit.values import Kind, Source, Value
from restride.gpu.emit.views import View
from restride.gpu.plan.covers import Access
from restride.gpu.plan.grids import WIDEST
from restride.gpu.plan.launches import Computation, Launch
from restride.gpu.plan.rows import POSITION
from restride.gpu.target import Target
from restride.ir.expr import S32, Expr, Scope
from restride.ir.maps import Map
from restride.ir.splitting import rescaled_by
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


def written(launch: Launch, target: Target, alignments: Mapping[int, int]) -> tuple[Kernel, Parameters]:
    """See `Memory` for the alignments."""
    tile = _Tile(launch, target, alignments)
    if isinstance(launch.work, Map):
        tile.move(launch.work)
    else:
        tile.compute(launch.work)
    addresses, words, numbers = parameters = tile.program.parameters
    names = [f"address{k}" for k in range(len(addresses))] + [f"word{k}" for k in words]
    types = ("i64",) * len(names) + (f"i{tile.program.bits}",) * len(numbers)
    names += [f"number{k}" for k in range(len(numbers))]
    lines = [f"def restride_{launch.strategy.replace(' ', '_')}({', '.join(names)}):", *tile.program.source.lines]
    return Kernel("\n    ".join(lines) + "\n", types, max(1, launch.threads // target.warp)), parameters


class _Tile:
    def __init__(self, launch: Launch, target: Target, alignments: Mapping[int, int]) -> None:
        self.program = Program(Source(for_hardware=bool(target.backend)), launch.grid, backward=launch.backward)
        self._grid, self._accesses, self._target = launch.grid, launch.grid.accesses, target
        self._memory = Memory(self.program, alignments)

    def move(self, mapping: Map) -> None:
        """Elements are converted on the side where they are wider, so that the narrower ones are exchanged."""
        grid, dst = self._grid, self._accesses["dst"]
        side = self._accesses["src"] if mapping.converts_first else dst
        view = (View.by_run if grid.is_exact else View.by_loops)(grid.inner, side.track)
        fill, is_imaginary = self.program.word(0).resized(8 * dst.dtype.itemsize), None
        if part := self._accesses.get("part"):
            is_imaginary = self._memory.offsets(part, view).equals(1)
            fill = is_imaginary.select(
                self.program.word(8) if fill.bits == 64 else (self.program.word(0) >> 32).resized(32), fill
            )
        if mapping.fill is not None:
            fill = fill.like(mapping.fill)
        raw = fill if mapping.src is None else self._memory.load(self._accesses["src"], view)
        if mapping.value is not None:
            source = raw

            def fetch(node: Expr) -> Value | None:
                if node.op != "load":
                    return self._uniform(node)
                return source if node.attribute == "src" else self._memory.load(self._accesses[node.attribute], view)

            raw = Evaluator(GpuArithmetic(self._target, is_imaginary), {}, fetch).bits(mapping.value)
        gathered = self._accesses["src"].lookup if mapping.src else None
        if gathered:  # The load was masked for a skipped or a bad index, and so left anything in its lanes.
            raw = self._memory.index(gathered, view).is_in_range.select(raw, 0)
        self._store(dst, view, raw, fill, reads_it=mapping.accumulates)
        if lookup := gathered or dst.lookup:
            self.program.source.require(self._memory.index(lookup, view).is_allowed, _BAD_INDEX[lookup.negative])

    def _uniform(self, node: Expr) -> Value | None:
        """Return a constant or a scalar, and None for any other node."""
        if node.op == "constant":
            kind: Kind = "int" if node.dtype is S32 else "float"
            return Value(self.program.source, "", kind, node.dtype.bits).like(node.attribute)
        if node.op == "scalar":
            return self.program.word(scalar_offset(node.attribute)).as_float().to_float(node.dtype.bits)
        return None

    def _store(self, access: Access, view: View, raw: Value, fill: Value | int, *, reads_it: bool) -> None:
        """With its padding. If it may have been read, several threads may have read one slot, and all must be done."""
        padded = [limit for limit in self._grid.real if limit not in access.limits]
        if padded and (real := self.program.mask(padded, view)):
            raw = real.select(raw, fill)
        if reads_it:
            self.program.source.lines.append("tl.debug_barrier()")
        self._memory.store(access, view, raw)

    def compute(self, work: Computation) -> None:
        body, accesses = work.body, self._accesses
        first = next((name for name, scope in body.scopes.items() if scope is Scope.ELEMENT), body.leader)
        view = View.by_loops(self._grid.inner, accesses[first].track)
        diagonals = [accesses[name] for name, leaf in body.inputs.items() if leaf.op == "diagonal"]

        def fetch(node: Expr) -> Value | None:
            if node.is_reduction:
                return self._reduced(node, values, view)
            if node.op == "position":
                return self._memory.offsets(accesses[POSITION], view).to_float(node.dtype.bits)
            if node.op == "diagonal":
                return self._memory.offsets(accesses[node.attribute], view) < 1
            if node.op != "load":
                return self._uniform(node)
            access = accesses[node.attribute]
            if diagonals and body.masked_value is not None and all(map(access.moves_along, self._grid.inner)):
                return self._memory.load(access, view, lambda own: self._shown(diagonals[0], own))
            return self._memory.load(access, view)

        values = Evaluator(GpuArithmetic(self._target), {}, fetch)
        for node in body.reductions:
            values[node] = self._reduced(node, values, view)
        stored = {name: values.bits(node) for name, node in body.stores.items()}  # Every load comes before any store.
        loaded = {accesses[name].array for name in body.inputs}
        for name, raw in stored.items():
            access = accesses[name]
            if body.scopes[name] is Scope.ELEMENT:
                fill = self.program.word(0).resized(raw.bits) if work.fill is None else work.fill
                self._store(access, view, raw, fill, reads_it=work.may_alias or access.array in loaded)
            else:
                self._memory.store(access, view, raw)

    def _shown(self, diagonal: Access, view: View) -> Value:
        """Return where a wide access would have anything on the diagonal or below it."""
        track, (others, run) = diagonal.track, view.axes
        if run and run[0].strides[track] > 0:  # each access goes by its first element
            (size, strides, _, _), step = run[0], min(WIDEST, run[0].size)
            run = Loop(step, (0,) * len(strides)), Loop(size // step, tuple([step * s for s in strides])), *run[1:]
        return self.program.at(track, View((others, run))) < 1

    def _reduced(self, node: Expr, values: Evaluator[Value], view: View) -> Value:
        """Reduce over each group.

        The operand of a maximum becomes -inf outside the group, so a sum of its exponentials needs no second mask.
        """
        grid, (operand,) = self._grid, node.operands
        is_maximum = node.op == "max"
        in_row = grid.inner[: grid.in_row]
        value = values[operand].as_bits() if node.op == "max_bits" else values[operand]
        limits = [each for each in (*grid.real, *grid.edges) if any(loop.strides[each.track] for loop in in_row)]
        is_masked = rescaled_by(node) is not None and operand.operands[0].operands[0].scope is Scope.ELEMENT
        if not is_masked and (real := self.program.mask(limits, view)):
            value = real.select(value, -math.inf if is_maximum else 0)
        if is_maximum and operand.scope is Scope.ELEMENT:
            values[operand] = value
        value = (
            value.computed(f"tl.broadcast_to({value}, {view.shape})", shape=view.shape)
            if value.shape != view.shape
            else value
        )
        for axis in (k for k, loops in enumerate(view.axes) if loops and loops[0] in in_row):
            shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
            function = "sum" if node.op == "sum" else "max"
            value = value.computed(f"tl.{function}({value}, {axis}, keep_dims=True)", shape=shape)
        return value if node.op == "sum" else value.max(-largest(node.dtype) if is_maximum else 0).as_float()
