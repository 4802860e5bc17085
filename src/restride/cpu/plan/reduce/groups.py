"""Planning work on a tensor's groups: quantising, dequantising and compensation.

Each is a pass over the tensor's windows (`nests.windows`), or a few passes. To quantise a window:

    source --- row kernel ---> buffers of scales and factors --- reorder ---> the scales' layout
       `------------------------ reorder, by those factors -----------------> the values' layout

The last reorder finds the source in the cache, and prefetches the next window as it works. Dequantising is the same
backwards: the scales are reordered into a buffer, by which the values are. Values that have to be transposed go through
one more buffer, so that they are turned while they are narrow.

Where groups do not fit a window, one pass finds their factors, and another applies them. To share out the first, it
may cut each group into chunks, whose results wait in a table to be merged (`Formula.in_chunks`).
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from restride.arithmetic import scaling
from restride.arithmetic.constants import scalar_offset
from restride.arithmetic.reductions import Formula
from restride.arithmetic.transfer import Conversion
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import LINE, WAY, Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.tiles import GENERIC_BELOW
from restride.cpu.plan.reduce.passes import Work, alone, filling, over_windows
from restride.cpu.plan.reduce.windows import View, WindowPlanner, order_of
from restride.cpu.plan.schedule import CONSTANTS, Pipeline, Schedule, Slot, Step, in_turn
from restride.dtypes import DTYPES
from restride.layout import Layout
from restride.nests.boxes import boxes_of, padding_boxes
from restride.nests.operands import Operand
from restride.nests.windows import Shape, grown, run_within
from restride.problem import DequantizeProblem, Problem, QuantizeProblem, ReorderProblem
from restride.problem.compensation import table_groups
from restride.problem.quantizing import scale_shape

_WINDOW_BYTES = 64 << 10  # of the wider side
_MOST_BYTES = 1 << 20  # of a window that has to hold whole groups
_LEAST_RUN = 4 * LINE  # that is worth fetching. Across groups, it says how many a window has to hold.
_WIDE_RUN, _NARROW_RUN = 16 * LINE, 3 * LINE  # that a window would like, on the sides of the wider and narrower type
_CHUNKS = 64  # windows of a pass that only reduces, if it stages nothing. So its table does not grow with the tensor.

Pass = list[Step | Pipeline]


class GroupPlanner:
    """For one schedule. Its tables lie in the array that follows the signature's."""

    def __init__(self, problem: Problem, machine: Machine, choices: Choices, aligned: bool) -> None:
        self._arrays, self._caches = (
            problem.signature.arrays,
            CachePlanner(machine, choices, problem.operands_bytes, aligned),
        )
        self._working = DTYPES["f64"] if isinstance(problem, ReorderProblem) else problem.working  # for exact sums
        self._shape, self._shared_bytes = next(iter(self._arrays.values())).shape, 0
        self._whole = tuple([max(1, size) for size in self._shape])

    def quantizing(self, problem: QuantizeProblem) -> Schedule:
        scheme, groups, src, dst = problem.row, problem.group_shape, self._operand("src"), self._operand("values")
        formula, (conversion, given) = scaling.formula_of(scheme), scaling.conversion_of(scheme)
        stored = {name: self._operand(name, groups) for name in formula.outputs if name != "factor"}
        fills = self._padding(dst)
        for name, operand in stored.items():
            fills += self._padding(operand, problem.fill_of(name))
        passes, inputs = list[Pass](), {"src": src}
        if scheme.has_global_scale:
            ones = Layout._strided((1,) * len(groups), self._working)
            inputs["global_scale"] = overall = self._operand("global_scale")._replace(layout=ones, groups=self._whole)
            if src.layout.size and problem.global_scale is None:
                passes += self._reducing(scaling.global_formula_of(scheme), {"src": src}, {"global_scale": overall})
            else:
                passes.append(self._storing("global_scale", overall.array))
        if not src.layout.size:
            return in_turn([*passes, []], 0)
        extents = self._whole_groups(src, dst, groups, [*stored.values()])
        if extents is None:
            found = stored | {"factor": self._table(scale_shape(self._shape, groups))._replace(groups=groups)}
            passes += self._reducing(formula, inputs, found)
            last = self._mapping(dst, src, conversion, {term: found[name] for term, name in given.items()})
            return in_turn([*passes, last + fills], self._shared_bytes)

        def work(window: WindowPlanner, views: dict[str, View], groups: Shape) -> None:
            read = {name: views[name] for name in inputs}
            source = window.no_wider(views["src"])
            found = window.reduce(formula, read | {"src": source._replace(onward=0)}, groups)
            for name in stored:
                window.move(views[name], found[name])
            terms = [found[name].spread(groups) for name in given.values()]
            window.narrow(views["dst"], source, conversion, terms)

        last = self._pass(inputs | stored | {"dst": dst}, extents, groups, work)
        return in_turn([*passes, last + fills], self._shared_bytes)

    def dequantizing(self, problem: DequantizeProblem) -> Schedule:
        dst, names = self._operand("dst"), {"src_scale": "scale", "src_zero_point": "zero_point"}
        if not dst.layout.size:
            return Schedule(())
        terms = {term: self._operand(name, problem.group_shape) for term, name in names.items() if name in self._arrays}
        conversion = Conversion(tuple(terms), tuple(terms), saturate=True, rounding="even")
        steps = self._mapping(dst, self._operand("values"), conversion, terms, scaled=tuple(problem.terms))
        return Schedule((*steps, *self._padding(dst)))

    def compensating(self, problem: ReorderProblem, moves: Sequence[Step]) -> Schedule:
        """After the reorder itself, the weights that it wrote are summed."""
        moved = [k for k, name in enumerate(self._arrays) if name not in problem.tables]
        passes, fills, weights = [Pass(alone(moves, moved))], Pass(), {"src": self._operand("dst")}
        for groups, names in table_groups(problem.tables, self._shape).items():
            tables = {name: self._operand(name, groups) for name in names}
            if problem.dst.size:
                passes += self._reducing(scaling.compensation_formula_of(names), weights, tables)
            for table in tables.values():
                all_of_it = filling(self._caches.machine, table, boxes_of([table.layout]))
                fills += self._padding(table) if problem.dst.size else all_of_it
        return in_turn([*passes[:-1], passes[-1] + fills] if problem.dst.size else [fills], self._shared_bytes)

    def _reducing(self, formula: Formula, inputs: Mapping[str, Operand], outputs: Mapping[str, Operand]) -> list[Pass]:
        """One pass, or two if the groups are cut into chunks."""
        (name, src), *_ = inputs.items()
        groups, layout = next(iter(outputs.values())).groups, src.layout
        least = () if formula.may_be_cut else groups
        extents = self._extents([src], groups, max(layout.nbytes // _CHUNKS, self._window_bytes), least=least)
        if not self._planner().reads(formula, layout, extents, groups):
            extents = self._extents([src], groups, self._window_bytes, least=least)
        chunk = tuple(map(min, extents, groups))
        if chunk == groups:
            return [self._one_reduction(formula, inputs, outputs, extents)]
        reducing, merging, _ = formula.in_chunks
        table = {name: self._table(scale_shape(self._shape, chunk)) for name in reducing.outputs}
        first = self._one_reduction(
            reducing, {name: src}, {n: each._replace(groups=chunk) for n, each in table.items()}, extents
        )

        def by_chunks(operand: Operand) -> Operand:
            return operand._replace(groups=scale_shape(operand.groups, chunk))

        read = {f"{name} of chunks": each for name, each in table.items()}
        read |= {name: by_chunks(each) for name, each in inputs.items() if each is not src}
        chunks = scale_shape(groups, chunk)
        extents = self._extents([*read.values()][:1], chunks, self._window_bytes, least=chunks)
        return [first, self._one_reduction(merging, read, {n: by_chunks(each) for n, each in outputs.items()}, extents)]

    def _one_reduction(
        self, formula: Formula, inputs: Mapping[str, Operand], outputs: Mapping[str, Operand], extents: Shape
    ) -> Pass:
        """Each window holds whole groups."""

        def work(window: WindowPlanner, views: dict[str, View], groups: Shape) -> None:
            read = {name: views[name] for name in inputs}
            for name, found in window.reduce(formula, read, groups).items():
                window.move(views[name], found)

        return self._pass({**inputs, **outputs}, extents, next(iter(outputs.values())).groups, work)

    def _mapping(
        self,
        dst: Operand,
        src: Operand,
        conversion: Conversion,
        terms: Mapping[str, Operand],
        scaled: tuple[str, ...] = (),
    ) -> Pass:
        """A reorder with a value of each term for each group. The first is multiplied by the numbers in `scaled`."""
        groups, working = next(iter(terms.values())).groups, self._working
        order = order_of((dst if _widens(src, dst) else src).layout.dim_blocks)  # of every buffer

        def work(window: WindowPlanner, views: dict[str, View], _: Shape) -> None:
            source, target, spread = window.no_wider(views["src"]), views["dst"], list[View]()
            if order[:1] != source.order[:1]:  # turned while it is narrow, and then widened in long runs
                source = window.move(window.buffer(source.shape, source.dtype, order), source)
            for name in terms:
                loading = conversion._replace(terms=() if spread else scaled, varying=(), addend=0, zero_point=0)
                loaded = window.move(window.buffer(views[name].shape, working, order), views[name], loading)
                spread.append(loaded.spread(groups))
            if not _widens(src, dst):
                window.narrow(target, source, conversion, spread)
            elif target.dtype.bits > working.bits:
                result = window.move(window.buffer(source.shape, working, order), source, conversion, spread)
                window.move(target, result, streams=True)
            else:
                window.move(target, source, conversion, spread, streams=True)

        extents = self._extents([src, dst], groups, self._window_bytes, [*terms.values()])
        return self._pass({"src": src, "dst": dst, **terms}, extents, src.groups, work)

    def _storing(self, number: str, array: int) -> Pass:
        """That writes one of the call's numbers to an array."""
        given = View(Slot(CONSTANTS, scalar_offset(number)), DTYPES["f64"], (), ())
        operands = {number: Operand.of(array, Layout._strided((), self._working))}
        return self._pass(operands, (), (), lambda window, views, _: window.move(views[number], given))

    def _whole_groups(self, src: Operand, dst: Operand, groups: Shape, others: Sequence[Operand]) -> Shape | None:
        """The extents of windows that hold whole groups, if any fit the cache."""
        most, nbytes = self._caches.choices.longest_row or _MOST_BYTES, min(self._window_bytes, _MOST_BYTES)
        while src.layout.dtype.nbytes(math.prod(groups)) <= most and nbytes <= most:
            extents = self._extents([src, dst], groups, nbytes, others, least=groups)
            if run_within(src.layout, extents).nbytes >= _LEAST_RUN:
                return extents if _footprint(src.layout, extents) <= 2 * most else None
            nbytes *= 2
        return None

    def _extents(
        self, sides: Sequence[Operand], groups: Shape, nbytes: int, others: Sequence[Operand] = (), least: Shape = ()
    ) -> Shape:
        """`sides` are the source, and any destination."""
        choices, widest = self._caches.choices, max(each.layout.dtype.itemsize for each in sides)
        src_run, dst_run = (_NARROW_RUN, _WIDE_RUN) if _widens(sides[0], sides[-1]) else (_WIDE_RUN, _NARROW_RUN)
        goals = choices.src_run or src_run, choices.dst_run or dst_run
        runs = [(each.layout, goal) for each, goal in zip(sides, goals, strict=False)]
        least = least or (1,) * len(groups)
        for dim in {
            dim for each in others if each.layout.dtype.bits < 8 for dim in order_of(each.layout.dim_blocks)[:1]
        }:
            # Two groups, so that their 4-bit zero points fill a byte, and need no atomic update.
            pair = (*least[:dim], min(2 * groups[dim], self._shape[dim]), *least[dim + 1 :])
            least = pair if math.prod(pair) * widest <= nbytes else least
        return grown(least, groups, runs, nbytes // widest, [each.dims for each in others])

    @property
    def _window_bytes(self) -> int:
        return self._caches.choices.block or _WINDOW_BYTES

    def _pass(self, operands: Mapping[str, Operand], extents: Shape, groups: Shape, work: Work) -> Pass:
        return [*over_windows(self._planner, operands, extents, groups, work)]

    def _planner(self) -> WindowPlanner:
        generic = self._caches.choices.generic
        is_small = math.prod(self._shape) < GENERIC_BELOW
        return WindowPlanner(self._caches, self._working, generic=is_small if generic is None else generic)

    def _operand(self, name: str, groups: Shape | None = None) -> Operand:
        return Operand.of(list(self._arrays).index(name), self._arrays[name], groups)

    def _table(self, shape: Shape) -> Operand:
        start = self._shared_bytes // self._working.itemsize
        table = Operand.of(len(self._arrays), Layout._strided(shape, self._working))._replace(start=start)
        self._shared_bytes += table.layout.nbytes
        return table

    def _padding(self, operand: Operand, bits: int = 0) -> list[Pipeline]:
        return filling(self._caches.machine, operand, padding_boxes(operand.layout, operand.layout.shape), bits)


def _footprint(layout: Layout, extents: Shape) -> float:
    """The bytes of a cache that a window uses up. Runs whose pitch has a large power of 2 crowd into a few sets."""
    run = run_within(layout, extents)
    return layout.dtype.nbytes(math.prod(extents)) * max(1, math.gcd(run.pitch, WAY) / run.nbytes)


def _widens(src: Operand, dst: Operand) -> bool:
    return dst.layout.dtype.bits > src.layout.dtype.bits
