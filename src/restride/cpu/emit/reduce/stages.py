"""One stage of a body, as it works on its own batch of rows."""

from __future__ import annotations

import copy
from itertools import count

from restride.arithmetic.evaluation import Evaluator
from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.reduce.accumulators import Accumulator
from restride.cpu.emit.reduce.lanes import LaneMap
from restride.cpu.emit.reduce.operands import Diagonal, RowOperand, VectorIndex
from restride.cpu.emit.shuffles import sliced
from restride.cpu.emit.uniforms import uniform_leaves
from restride.cpu.emit.values import I8, PTR, Value
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.reduce.scratch import LIST_BYTES, kept_by, lists_of
from restride.cpu.plan.row_arguments import Addressing, RowSizes
from restride.ir.expr import BOOL, F32, F64, Expr, Scope
from restride.ir.stages import Stage

_ABREAST = 4  # registers of rows at once, for a stage that has no elements to work on while its own steps wait


class RowContext:
    """What all stages share: the kernel's arguments, and its scratch memory, from which each stage takes its part."""

    def __init__(self, f: Function, kernel: RowKernel) -> None:
        words, _, _, slots, constants, scratch, _ = f.arguments
        body = kernel.body
        self.f = f
        self.kernel = kernel
        self.size = Pointer(words).record(RowSizes)
        self.lanes = lanes = LaneMap(f, kernel, self.size)
        self.arrays: dict[str, RowOperand | Diagonal] = {}
        for k, name in enumerate(body.scopes):
            start = Pointer(Pointer(slots, PTR)[k])
            addressing = (Pointer(words) + (len(RowSizes._fields) + k * len(Addressing._fields))).record(Addressing)
            node = body.stores[name] if name in body.stores else body.inputs[name]
            if node.op == "diagonal" and name in body.inputs:
                self.arrays[name] = Diagonal(lanes, start, addressing)
            else:
                self.arrays[name] = RowOperand(f, lanes, start, node.dtype, addressing, name in kernel.broadcasts)

        memory = Pointer(scratch, I8)
        self.lists = ((memory + k * LIST_BYTES).to(lanes.working) for k in count())
        self.kept = (memory + lists_of(kernel) * LIST_BYTES).to(lanes.working)
        self.kept_pitch = kept_by(kernel) * lanes.count
        self.kept_offsets = count(0, lanes.count)

        leaves = uniform_leaves(f, body.nodes, Pointer(constants))

        def fetch(node: Expr) -> Value | None:
            if node.op == "load":
                return self.array(node.attribute).load_single()
            return leaves[node](lanes.count) if node in leaves else None

        values = Evaluator(CpuArithmetic(f), {}, fetch)
        self.uniforms = {node: values[node] for node in body.nodes if node.scope is Scope.CALL}

    def array(self, name: str) -> RowOperand:
        array = self.arrays[name]
        assert isinstance(array, RowOperand)
        return array

    def spilled(self, value: Value) -> Value:
        """Return a value of any type in lanes of the working type, for scratch memory. A true bool is all ones."""
        bits = self.lanes.indices.bits
        return (value if value.bits == 1 else value.as_bits()).resized(bits, signed=True).viewed(self.lanes.working)

    def reloaded(self, lanes: Value, node: Expr) -> Value:
        """Undo `spilled`."""
        if node.dtype is BOOL:
            return lanes.as_bits() < 0
        bits = lanes.as_bits().resized(8 * node.dtype.itemsize)
        return bits.as_float() if node.dtype in (F32, F64) else bits


class StageEmitter:
    """`before` is the emitter of the stage in front, from which this one takes over each batch."""

    def __init__(self, context: RowContext, stage: Stage, before: StageEmitter | None) -> None:
        self._context = context
        self._f = context.f
        self._stage = stage
        self._before = before
        self.held = {node: next(context.lists) for node in stage.held}
        self.kept = {node: next(context.kept_offsets) for node in stage.kept}
        self.accumulators = {
            node: Accumulator(context.f, context.lanes, node, context.lists) for node in stage.reductions
        }
        self.has_elements = bool(stage.element_stores or self.accumulators or self.kept)
        diagonals = [name for name, array in context.arrays.items() if isinstance(array, Diagonal)]
        names = dict.fromkeys([*stage.element_stores, *stage.inputs, *diagonals])
        self._arrays = {name: copy.copy(context.arrays[name]) for name in names}  # Each stage aims its own.
        self.aimed = list(self._arrays.values())

    def begin_batch(self, first: Value, rows: Value) -> None:
        """Finish the reductions of the stage in front, and compute the group values that follow from them."""
        context, before, lanes = self._context, self._before, self._context.lanes
        self.columns = lanes.columns_of(rows)
        for array in self.aimed:
            array.aim_at_batch(first, rows)
        for accumulator in before.accumulators.values() if before else ():
            accumulator.settle(self.columns)
        if not (self.held or self._stage.group_stores):
            return
        count = lanes.count if self.has_elements else _ABREAST * self._f.target.vector_bytes * 8 // lanes.indices.bits
        repeated = [k % lanes.count for k in range(count)]
        known = {node: value.shuffled(repeated) for node, value in context.uniforms.items()}
        with self._f.loop(0, rows, count) as row:
            for node, at in before.held.items() if before else ():
                known[node] = context.reloaded((at + row).load(count), node)

            def fetch(node: Expr) -> Value | None:
                if before and node.is_reduction:
                    return before.accumulators[node].results(row, count)
                if node.op == "load":
                    return context.array(node.attribute).load_rows(first + row, rows - row, count)
                return None

            values = Evaluator(CpuArithmetic(self._f), known, fetch)
            for node, at in self.held.items():
                (at + row).store(context.spilled(values[node]))
            for name, node in self._stage.group_stores.items():
                for k, part in enumerate(sliced(values.bits(node), lanes.count)):
                    done = row + k * lanes.count
                    context.array(name).store_rows(first + done, rows - done, part)

    def recall(self, column: Value) -> None:
        """Load the group values of a column's rows."""
        context = self._context
        held = {node: context.reloaded(context.lanes.spread(at, column), node) for node, at in self.held.items()}
        self._known = context.uniforms | held

    def work(self, spot: VectorIndex, kept: Pointer) -> None:
        diagonals = [array for array in self.aimed if isinstance(array, Diagonal)]
        if diagonals and self._context.kernel.body.masked_value is not None:
            shows_any = diagonals[0].shows_any(spot)
            self._f.either(shows_any, lambda: self._compute(spot, kept), lambda: self._store_masked(spot))
        else:
            self._compute(spot, kept)

    def _compute(self, spot: VectorIndex, kept: Pointer) -> None:
        context, lanes = self._context, self._context.lanes
        known = dict(self._known)
        for node, at in self._before.kept.items() if self._before else ():
            known[node] = context.reloaded((kept + at).load(lanes.count), node)
        prefetches = context.kernel.prefetches and not self._before

        def fetch(node: Expr) -> Value | None:
            if node.op == "position":
                return (lanes.run_offsets + lanes.each(spot.position * lanes.run)).to_float(node.dtype.bits)
            is_decoding = node.op == "cast" and node.dtype is context.kernel.working and node.operands[0] not in known
            leaf = node.operands[0] if is_decoding else node
            if leaf.op not in ("load", "diagonal") or (is_decoding and leaf.dtype is BOOL):
                return None
            return self._arrays[leaf.attribute].load(spot, decodes=is_decoding, prefetches=prefetches)

        values = Evaluator(CpuArithmetic(self._f, lanes.compares), known, fetch)
        for node, accumulator in self.accumulators.items():
            accumulator.take(values[node.operands[0]], lanes.in_tail if spot.is_tail else None)
        for node, at in self.kept.items():
            (kept + at).store(context.spilled(values[node]))
        for name, node in self._stage.element_stores.items():
            if self._is_encoded(node):
                self._store_encoded(spot, name, node, [values[operand] for operand in node.operands])
            else:
                self._store(spot, name, self._arranged(spot, name, values.bits(node)))

    def _store_masked(self, spot: VectorIndex) -> None:
        masked_value = self._context.kernel.body.masked_value
        assert masked_value is not None
        for name, node in self._stage.element_stores.items():
            value = self._known[masked_value]
            if node.dtype is masked_value.dtype:
                self._store(spot, name, self._arranged(spot, name, value).as_bits())
            else:
                self._store_encoded(spot, name, node, [value, *[self._known[x] for x in node.operands[1:]]])

    def _is_encoded(self, node: Expr) -> bool:
        """Return whether a store is a cast from the working type, in whose lanes its value is cheapest to arrange."""
        is_kept = self._before is not None and node in self._before.kept
        is_cast = node.op == "cast" and node.operands[0].dtype is self._context.kernel.working
        return is_cast and not is_kept and node.scope is Scope.ELEMENT

    def _store_encoded(self, spot: VectorIndex, name: str, cast: Expr, operands: list[Value]) -> None:
        value, *zero_point = [self._arranged(spot, name, operand) for operand in operands]
        self._store(spot, name, CpuArithmetic(self._f).encoded(value, cast.dtype, cast.attribute, *zero_point))

    def _arranged(self, spot: VectorIndex, name: str, value: Value) -> Value:
        array = self._arrays[name]
        assert isinstance(array, RowOperand)
        return array.in_memory_order(spot, value)

    def _store(self, spot: VectorIndex, name: str, bits: Value) -> None:
        array, kernel = self._arrays[name], self._context.kernel
        assert isinstance(array, RowOperand)
        array.store(spot, bits, non_temporal=kernel.non_temporal, prefetches=kernel.prefetches)
