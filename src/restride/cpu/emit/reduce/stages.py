"""One stage of a formula, as it works on its own band of a patch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import count
from typing import Any

from restride.arithmetic.constants import scalar_offset
from restride.arithmetic.evaluation import Terms
from restride.arithmetic.reductions import DIAGONAL, Stage
from restride.arithmetic.terms import Scope, Term
from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.reduce.arrays import Array, Diagonal, Spot
from restride.cpu.emit.reduce.folds import Fold
from restride.cpu.emit.reduce.lanes import Lanes
from restride.cpu.emit.shuffles import sliced
from restride.cpu.emit.values import F64, I1, I8, PTR, Value
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.places import Band, Place
from restride.cpu.plan.reduce.scratch import LIST_BYTES, kept_by, lists_of

_ABREAST = 4  # registers of rows at once, for a stage with no elements to work on while its own steps wait


class Patch:
    """What all stages share: the kernel's arguments, and its scratch memory, from which each takes its part."""

    def __init__(self, f: Function, kernel: RowKernel) -> None:
        words, _, _, slots, constants, scratch = f.arguments
        self.f, self.kernel, formula = f, kernel, kernel.formula
        self.size = Pointer(words).record(Band)
        self.lanes = lanes = Lanes(f, kernel, self.size)
        self.dtypes = dict(zip(formula.arrays, kernel.dtypes, strict=True))
        self.arrays, self.diagonal = dict[str, Array](), None
        for k, (name, dtype) in enumerate(self.dtypes.items()):
            start = Pointer(Pointer(slots, PTR)[k])
            place = (Pointer(words) + (len(Band._fields) + k * len(Place._fields))).record(Place)
            if name == DIAGONAL:
                self.diagonal = Diagonal(lanes, start, place)
            else:
                self.arrays[name] = Array(f, lanes, start, dtype, place, name in kernel.broadcasts)

        memory = Pointer(scratch, I8)
        self.lists = ((memory + k * LIST_BYTES).to(lanes.working) for k in count())
        self.kept = (memory + lists_of(kernel) * LIST_BYTES).to(lanes.working)
        self.kept_pitch, self.kept_places = kept_by(kernel) * lanes.count, count(0, lanes.count)

        def fetch(term: Term) -> Value:
            if term.operation == "constant":
                return f.constants([term.value] * lanes.count, lanes.working)
            if term.operation == "single":
                return self.arrays[term.name].load_single()
            number = (Pointer(constants, I8) + scalar_offset(term.name)).to(F64)[0]
            return number.cast("fptrunc", lanes.working).splat(lanes.count)

        uniform = Terms(CpuArithmetic(f), {}, fetch)
        self.uniform = {term: uniform[term] for term in formula.terms if term.scope is Scope.CALL}

    def is_condition(self, term: Term) -> bool:
        return term.operation in ("and", "greater", "equal") or self.dtypes.get(term.name) == "bool"


class Worker:
    """`before` is that of the stage in front, from which it takes over each band."""

    def __init__(self, patch: Patch, stage: Stage, before: Worker | None) -> None:
        self._patch, self._f, self._stage, self._before = patch, patch.f, stage, before
        self.held = {term: next(patch.lists) for term in stage.held}
        self.kept = {term: next(patch.kept_places) for term in stage.kept}
        self.folds = {term: Fold(patch.f, patch.lanes, term, patch.lists) for term in stage.reductions}
        self._written = {name: term for name, term in stage.outputs.items() if term.scope is Scope.ELEMENT}
        self.has_elements = bool(self._written or self.folds)
        self._diagonal = copy.copy(patch.diagonal)  # each stage aims its own
        self._arrays = {
            name: copy.copy(patch.arrays[name]) for name in (*self._written, *stage.inputs) if name != DIAGONAL
        }
        self.aimed: list[Array | Diagonal] = [*self._arrays.values(), *filter(None, [self._diagonal])]

    def begin_band(self, first: Value, rows: Value) -> None:
        """Settle what the stage in front has found for the band's rows, and compute all that follows for each row."""
        patch, before, lanes = self._patch, self._before, self._patch.lanes
        self.columns = lanes.columns_of(rows)
        for array in self.aimed:
            array.aim_at_band(first, rows)
        for fold in before.folds.values() if before else ():
            fold.settle(self.columns)
        outputs = {name: term for name, term in self._stage.outputs.items() if name not in self._written}
        if not (self.held or outputs):
            return
        count = lanes.count if self.has_elements else _ABREAST * self._f.target.vector_bytes * 8 // lanes.indices.bits
        uniform = {
            term: value.shuffled([k % lanes.count for k in range(count)]) for term, value in patch.uniform.items()
        }
        with self._f.loop(0, rows, count) as row:
            earlier = {term: (at + row).load(count) for term, at in before.held.items()} if before else {}

            def fetch(term: Term) -> Value:
                if before:
                    return before.folds[term].results(row, count)
                return patch.arrays[term.name].load_rows(first + row, rows - row)

            terms = Terms(CpuArithmetic(self._f), uniform | earlier, fetch)
            for term, at in self.held.items():
                (at + row).store(terms[term])
            for name, term in outputs.items():
                for k, part in enumerate(sliced(terms[term], lanes.count)):
                    done = row + k * lanes.count
                    patch.arrays[name].store_rows(first + done, rows - done, part)

    def recall(self, column: Value) -> None:
        """What is known of a column's rows."""
        patch = self._patch
        self._known = patch.uniform | {term: patch.lanes.spread(at, column) for term, at in self.held.items()}

    def work(self, spot: Spot, kept: Pointer) -> None:
        hidden = self._patch.kernel.formula.hidden
        if self._diagonal and hidden:
            self._f.either(
                self._diagonal.shows_any(spot),
                lambda: self._compute(spot, kept),
                lambda: self._write(spot, lambda _: self._known[hidden]),
            )
        else:
            self._compute(spot, kept)

    def _compute(self, spot: Spot, kept: Pointer) -> None:
        patch, lanes, known = self._patch, self._patch.lanes, dict(self._known)
        for term, at in self._before.kept.items() if self._before else ():
            value = (kept + at).load(lanes.count)
            known[term] = value.as_bits() < 0 if patch.is_condition(term) else value
        readers: dict[str, Any] = {**self._arrays, DIAGONAL: self._diagonal}

        def fetch(term: Term) -> Any:
            if term.operation == "place":
                return (lanes.places + lanes.each(spot.position * lanes.run)).cast("sitofp", lanes.working)
            return readers[term.name].load(spot, prefetches=patch.kernel.prefetches and not self._before)

        terms = Terms(CpuArithmetic(self._f, lanes.compares), known, fetch)
        for term, fold in self.folds.items():
            fold.take(terms[term.operands[0]], lanes.in_tail if spot.is_tail else None)
        for term, at in self.kept.items():
            value = terms[term]
            (kept + at).store(value.resized(lanes.indices.bits, signed=True) if value.element == I1 else value)
        self._write(spot, terms.__getitem__)

    def _write(self, spot: Spot, value_of: Callable[[Term], Value]) -> None:
        for name, term in self._written.items():
            self._arrays[name].store(
                spot, value_of(term), streams=self._patch.kernel.streams, prefetches=self._patch.kernel.prefetches
            )
