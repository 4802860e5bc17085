"""From a problem to the launches that do it, in order."""

from __future__ import annotations

from collections.abc import Iterable

from restride.arithmetic import scaling, softmax
from restride.arithmetic.reductions import DIAGONAL, Formula
from restride.arithmetic.terms import element, number
from restride.arithmetic.transfer import Conversion, Transfer, transfer_of
from restride.dtypes import DTYPES
from restride.gpu.plan.covers import NOWHERE, Access, Cover, Limit, Lookup, cover_of, in_parts
from restride.gpu.plan.grids import fastest_first, for_moving
from restride.gpu.plan.launches import Computation, Launch
from restride.gpu.plan.rows import RowPlanner
from restride.layout import Layout
from restride.nests.boxes import boxes_of, padding_boxes
from restride.nests.loops import DST, Box, simplified
from restride.nests.operands import Operand
from restride.problem import (
    DequantizeProblem,
    IndexedProblem,
    PaddingProblem,
    Problem,
    QuantizeProblem,
    ReorderProblem,
    RowProblem,
)
from restride.problem.compensation import table_groups
from restride.problem.indexing import with_size
from restride.problem.masks import diagonal_of

Shape = tuple[int, ...]


class Planner:
    """A launch's arrays are the signature's, then the `resident` numbers, and last any scratch memory."""

    def __init__(self, problem: Problem, resident: tuple[str, ...] = ()) -> None:
        self._arrays = problem.signature.arrays
        self._shape = next(iter(self._arrays.values())).shape
        self._whole = tuple([max(1, size) for size in self._shape])
        self._one = Layout._strided((1,) * len(self._shape), problem.working)
        self._resident = {n: Operand(k, self._one, self._whole) for k, n in enumerate(resident, len(self._arrays))}
        self._rows = RowPlanner(self._shape, len(self._arrays) + len(resident))
        self.launches = self._of(problem)
        self.scratch_bytes = self._rows.scratch_bytes

    def _of(self, problem: Problem) -> list[Launch]:
        if isinstance(problem, PaddingProblem):
            return _padding(self._operand("layout"))
        if isinstance(problem, ReorderProblem):
            return self._reorder(problem) + self._compensation(problem)
        if isinstance(problem, IndexedProblem):
            return self._indexed(problem)
        if isinstance(problem, QuantizeProblem):
            return self._quantizing(problem)
        return self._dequantizing(problem) if isinstance(problem, DequantizeProblem) else self._softmax(problem)

    def _operand(self, name: str, groups: Shape | None = None) -> Operand:
        return Operand.of(list(self._arrays).index(name), self._arrays[name], groups)

    def _reorder(self, problem: ReorderProblem) -> list[Launch]:
        if not problem.dst.size:
            return _padding(self._operand("dst"))
        operands = {name: self._operand(name) for name in ("dst", "src", *problem.varying)} | self._resident
        return [_moving(cover_of(operands, self._shape, problem.dst.padded_shape), transfer_of(problem))]

    def _indexed(self, problem: IndexedProblem) -> list[Launch]:
        """The indexed side stands still along the axis, but for what is looked up. A take then pads that dim."""
        (axis,), is_take, count = problem.axis, problem.indexed == "src", problem.count
        operands = {name: self._operand(name) for name in ("dst", "src")}
        still = problem.held_still(problem.indexed, count)
        if not problem.size:  # No index is in range, so any strides will do, but an empty array may have none.
            still = Layout._strided(still.shape, still.dtype)
        operands[problem.indexed] = operands[problem.indexed]._replace(layout=still)
        shape, padded = operands["dst"].layout.shape, operands["dst"].layout.padded_shape
        if not (problem.dst if is_take else problem.src).size:
            return _padding(self._operand("dst")) if is_take else []
        strides = [(problem.indices.strides or (0,))[0] * (dim == axis) for dim in range(len(shape))]
        operands["indices"] = Operand.of(2, Layout._strided(shape, problem.indices.dtype, strides))
        operands["place"] = Operand.of(
            NOWHERE, Layout._strided(shape, DTYPES["s64"], [dim == axis for dim in range(len(shape))])
        )
        cover = cover_of(operands, shape, with_size(padded, axis, count) if is_take else shape)
        indices = cover.accesses["indices"]._replace(limits=(Limit(cover.accesses["place"].track, count),))
        lookup = Lookup(indices, problem.size, problem.along[problem.indexed], problem.negative)
        dst, src = cover.accesses["dst"], cover.accesses["src"]
        if is_take:
            src = src._replace(lookup=lookup)
        else:  # The limits of the real elements keep a put out of the padding.
            dst = dst._replace(lookup=lookup, limits=(*dst.limits, *cover.real))
        launch = _moving(cover._replace(accesses={"dst": dst, "src": src, "indices": indices}), transfer_of(problem))
        starts = with_size(problem.dst.padded_shape, axis, count)
        return [launch, *(_filling(self._operand("dst"), padding_boxes(problem.dst, starts)) if is_take else [])]

    def _compensation(self, problem: ReorderProblem) -> list[Launch]:
        launches = list[Launch]()
        for groups, names in table_groups(problem.tables, self._whole).items():
            tables = {name: self._operand(name, groups) for name in names}
            work = Computation(scaling.compensation_formula_of(names), DTYPES["f64"])
            launches += self._rows.launches(work, {"src": self._operand("dst")} | tables, groups)
            for table in tables.values():
                launches += _padding(table, 0) if problem.dst.size else _filling(table, boxes_of([table.layout]), 0)
        return launches

    def _softmax(self, problem: RowProblem) -> list[Launch]:
        operands = {name: self._operand(name) for name in problem.operands} | self._resident
        if problem.causal:
            layout, last_shown = diagonal_of(self._shape, problem.causal)
            operands[DIAGONAL] = Operand.of(NOWHERE, layout)._replace(start=-last_shown)
        groups = tuple([size if dim in problem.axis else 1 for dim, size in enumerate(self._whole)])
        conversion = Conversion(tuple(problem.terms), (), saturate=True, rounding="even")
        return self._rows.launches(
            Computation(softmax.formula_of(problem), problem.working, conversion), operands, groups
        )

    def _quantizing(self, problem: QuantizeProblem) -> list[Launch]:
        scheme, groups, working, launches = problem.row, problem.group_shape, problem.working, list[Launch]()
        operands = {name: self._operand(name) for name in ("src", "values")}
        stored = {name: self._operand(name, groups) for name in ("scale", "zero_point") if name in self._arrays}
        if scheme.has_global_scale:
            overall = operands["global_scale"] = Operand(
                list(self._arrays).index("global_scale"), self._one, self._whole
            )
            if problem.src.size and problem.global_scale is None:
                work = Computation(scaling.global_formula_of(scheme), working)
                launches += self._rows.launches(work, {"src": operands["src"], "global_scale": overall}, self._whole)
            else:
                work = Computation(Formula("the given global scale", {"dst": number("global_scale")}), working)
                launches += RowPlanner(self._one.shape, NOWHERE).launches(work, {"dst": overall} | self._resident, ())
        scales = scaling.formula_of(scheme)
        formula = Formula(f"values and {scales.name}", {"values": element("src"), **scales.outputs})
        work = Computation(formula, working, *scaling.conversion_of(scheme))
        launches += self._rows.launches(work, operands | stored, groups, backward=bool(launches))
        return launches + [launch for name in stored for launch in _padding(stored[name], problem.fill_of(name))]

    def _dequantizing(self, problem: DequantizeProblem) -> list[Launch]:
        operands = {name: self._operand(name) for name in ("values", "dst")} | self._resident
        operands |= {n: self._operand(n, problem.group_shape) for n in ("scale", "zero_point") if n in self._arrays}
        formula = scaling.dequantizing_formula_of(problem.zero_point is not None, bool(problem.terms))
        return self._rows.launches(Computation(formula, problem.working), operands, ())


def _padding(operand: Operand, bits: int | None = None) -> list[Launch]:
    """By default the padding gets the call's own fill."""
    return _filling(operand, padding_boxes(operand.layout, operand.layout.shape), bits) if operand.layout.span else []


def _filling(operand: Operand, boxes: Iterable[Box], bits: int | None = None) -> list[Launch]:
    dtype, moved = operand.layout.dtype, [Box((origin[DST] + operand.start,), loops) for origin, loops in boxes]
    covers = [Cover(simplified(box), {"dst": Access(operand.array, dtype, DST)}) for box in moved]
    return [_moving(cover, Transfer.filling(dtype, bits)) for cover in covers]


def _moving(cover: Cover, transfer: Transfer) -> Launch:
    cover = in_parts(cover) if transfer.dst.family == "complex" else cover
    sides = [cover.accesses[name] for name in transfer.operands[:2]]
    grid = for_moving(cover, sides)
    fastest = {k for side in sides for k in fastest_first(grid.inner, side.track)[:1]}
    strategy = "gather" if grid.is_exact else "transpose" if len(fastest) > 1 else "runs"
    return Launch(strategy if transfer.src else "fill", grid, transfer)
