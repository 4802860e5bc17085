"""The code for one stage of a body, which works on its own batch of rows. `ir.stages` says what each stage computes.

Two kinds of value pass from stage to stage through scratch memory: *held* values, one for each row, and *kept* values,
one for each element.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence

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
from restride.cpu.plan.reduce.scratch import LIST_BYTES, kept_by, lists_for, lists_of
from restride.cpu.plan.row_arguments import Addressing, RowSizes
from restride.ir.expr import BOOL, F32, F64, Expr, Scope
from restride.ir.stages import Stage

# A stage with no sweep has no other work to hide the latency of its group values, so it computes this many registers of
# them side by side.
_INDEPENDENT_REGISTERS = 4


class RowContext:
    """The state that all stages share: the kernel's arguments, its uniform values, and its scratch memory."""

    def __init__(self, f: Function, kernel: RowKernel) -> None:
        words, _, _, slots, constants, scratch, _ = f.arguments
        body = kernel.body
        self.f = f
        self.kernel = kernel
        self.sizes = Pointer(words).record(RowSizes)
        self.lanes = LaneMap(f, kernel, self.sizes)
        lanes = self.lanes
        self.operands: dict[str, RowOperand | Diagonal] = {}
        for k, name in enumerate(body.scopes):
            start = Pointer(Pointer(slots, PTR)[k])
            addressing = (Pointer(words) + (len(RowSizes._fields) + k * len(Addressing._fields))).record(Addressing)
            node = body.stores[name] if name in body.stores else body.inputs[name]
            if node.op == "diagonal" and name in body.inputs:
                self.operands[name] = Diagonal(lanes, start, addressing)
            else:
                is_broadcast = name in kernel.broadcasts
                self.operands[name] = RowOperand(f, lanes, start, node.dtype, addressing, is_broadcast=is_broadcast)

        # The stages allocate scratch memory from `lists` and `kept_offsets`. `plan.reduce.scratch` has its layout.
        memory = Pointer(scratch, I8)
        self.lists = ((memory + k * LIST_BYTES).to(lanes.working) for k in itertools.count())
        self.kept = (memory + lists_of(kernel) * LIST_BYTES).to(lanes.working)
        self.kept_pitch = kept_by(kernel) * lanes.count
        self.kept_offsets = itertools.count(0, lanes.count)

        leaves = uniform_leaves(f, body.nodes, Pointer(constants))

        def fetch(node: Expr) -> Value | None:
            if node.op == "load":
                return self.in_memory(node.attribute).load_uniform()
            return leaves[node](lanes.count) if node in leaves else None

        values = Evaluator(CpuArithmetic(f), {}, fetch)
        self.uniforms = {node: values[node] for node in body.nodes if node.scope is Scope.CALL}

    def in_memory(self, name: str) -> RowOperand:
        """Return an operand that is known not to be a `Diagonal`."""
        operand = self.operands[name]
        assert isinstance(operand, RowOperand)
        return operand

    def to_scratch(self, value: Value) -> list[Value]:
        """Return a value of any type in lanes of the working type, as scratch memory holds it.

        True becomes all ones. A value that is too wide for those lanes becomes its low half and its high half.
        """
        width = self.lanes.indices.bits
        bits = value if value.bits == 1 else value.as_bits()
        parts = [bits, bits >> width] if bits.bits > width else [bits]
        return [part.resized(width, signed=True).viewed(self.lanes.working) for part in parts]

    def from_scratch(self, stored: Sequence[Value], node: Expr) -> Value:
        """Undo `to_scratch`, for the value of this node."""
        low, *high = [part.as_bits() for part in stored]
        if node.dtype is BOOL:
            return low < 0
        bits = low.resized(8 * node.dtype.itemsize)
        if high:
            bits |= high[0].resized(bits.bits) << low.bits
        return bits.as_float() if node.dtype in (F32, F64) else bits


class StageEmitter:
    """The emitter of one stage. It takes over each batch from `previous`, the emitter of the stage before it."""

    def __init__(self, context: RowContext, stage: Stage, previous: StageEmitter | None) -> None:
        self._context = context
        self._f = context.f
        self._stage = stage
        self._previous = previous
        self._invariants = context.uniforms  # the values that the inner loop does not change
        self.held = {node: [next(context.lists) for _ in range(lists_for(node, context.kernel))] for node in stage.held}
        self.kept = {node: next(context.kept_offsets) for node in stage.kept}
        self.accumulators = {
            node: Accumulator(context.f, context.lanes, node, context.lists) for node in stage.reductions
        }
        self.has_sweep = bool(stage.element_stores or self.accumulators or self.kept)  # whether it visits elements
        diagonals = [name for name, operand in context.operands.items() if isinstance(operand, Diagonal)]
        names = [*stage.element_stores, *stage.inputs, *diagonals]
        # Each stage is at a different batch, so it positions its own copy of each operand.
        self.operands = {name: copy.copy(context.operands[name]) for name in names}

    def begin_batch(self, first_row: Value, row_count: Value) -> None:
        """Move to a batch, finish the previous stage's reductions on it, and compute the group values that follow."""
        self.columns = self._context.lanes.columns_of(row_count)
        for operand in self.operands.values():
            operand.seek_batch(first_row, row_count)
        if self._previous:
            for accumulator in self._previous.accumulators.values():
                accumulator.reduce_horizontally(self.columns)
        if self.held or self._stage.group_stores:
            self._compute_group_values(first_row, row_count)

    def _compute_group_values(self, first_row: Value, row_count: Value) -> None:
        """Compute and store the held values and the group stores, with one row in each lane."""
        context = self._context
        previous = self._previous
        lanes = context.lanes
        register_lanes = 8 * self._f.target.vector_bytes // lanes.indices.bits
        rows_at_once = lanes.count if self.has_sweep else _INDEPENDENT_REGISTERS * register_lanes
        repeated_lanes = [k % lanes.count for k in range(rows_at_once)]
        known = {node: value.shuffled(repeated_lanes) for node, value in context.uniforms.items()}
        with self._f.loop(0, row_count, rows_at_once) as row:
            if previous:
                for node, lists in previous.held.items():
                    known[node] = context.from_scratch([(start + row).load(rows_at_once) for start in lists], node)

            def fetch(node: Expr) -> Value | None:
                if previous and node.is_reduction:
                    return previous.accumulators[node].results(row, rows_at_once)
                if node.op == "load":
                    operand = context.in_memory(node.attribute)
                    return operand.load_group_values(first_row + row, row_count - row, rows_at_once)
                return None

            values = Evaluator(CpuArithmetic(self._f), known, fetch)
            for node, lists in self.held.items():
                for start, part in zip(lists, context.to_scratch(values[node]), strict=True):
                    (start + row).store(part)
            for name, node in self._stage.group_stores.items():
                for k, vector in enumerate(sliced(values.bits(node), lanes.count)):
                    rows_done = row + k * lanes.count
                    context.in_memory(name).store_group_values(first_row + rows_done, row_count - rows_done, vector)

    def seek_position(self, position: Value) -> None:
        """Prepare for an inner loop over all columns, by computing the values that depend only on the position."""
        for operand in self.operands.values():
            operand.seek_position(position)
        known = dict(self._context.uniforms)
        values = Evaluator(CpuArithmetic(self._f), known, lambda node: self._positions(node, position))
        for node in self._context.kernel.body.nodes:
            if node.op == "position" or (
                node.scope is Scope.ELEMENT and node.operands and set(node.operands) <= known.keys()
            ):
                known[node] = values[node]
        self._invariants = known

    def _positions(self, node: Expr, position: Value) -> Value | None:
        """Return each lane's position in its row, if that is what the node stands for."""
        lanes = self._context.lanes
        if node.op != "position":
            return None
        return (lanes.run_offsets + lanes.splat(position * lanes.run)).to_float(node.dtype.bits)

    def load_group_values(self, column: Value) -> None:
        """Load the held values of a column's rows, for the calls of `process` that follow."""
        context = self._context
        self._known = dict(self._invariants)
        for node, lists in self.held.items():
            parts = [context.lanes.load_per_row(start, column) for start in lists]
            self._known[node] = context.from_scratch(parts, node)

    def process(self, index: VectorIndex, kept: Pointer) -> None:
        """Run the stage on one vector, whose kept values are at `kept`. A fully masked vector skips the arithmetic."""
        diagonals = [operand for operand in self.operands.values() if isinstance(operand, Diagonal)]
        if diagonals and self._context.kernel.body.masked_value is not None:
            is_needed = diagonals[0].has_true_lane(index)
            self._f.either(is_needed, lambda: self._compute(index, kept), lambda: self._store_masked_value(index))
        else:
            self._compute(index, kept)

    def _compute(self, index: VectorIndex, kept: Pointer) -> None:
        context = self._context
        lanes = context.lanes
        known = dict(self._known)
        if self._previous:
            for node, offset in self._previous.kept.items():
                known[node] = context.from_scratch([(kept + offset).load(lanes.count)], node)
        prefetches = context.kernel.prefetches and self._previous is None

        def fetch(node: Expr) -> Value | None:
            if node.op == "position":
                return self._positions(node, index.position)
            # A cast of a load to the working type is left to the operand, which decodes before it permutes.
            is_decoding = node.op == "cast" and node.dtype is context.kernel.working and node.operands[0] not in known
            leaf = node.operands[0] if is_decoding else node
            if leaf.op not in ("load", "diagonal") or (is_decoding and leaf.dtype is BOOL):
                return None
            return self.operands[leaf.attribute].load(index, decodes=is_decoding, prefetches=prefetches)

        values = Evaluator(CpuArithmetic(self._f, lanes.compares), known, fetch)
        for node, accumulator in self.accumulators.items():
            accumulator.accumulate(values[node.operands[0]], lanes.tail_mask if index.is_tail else None)
        for node, offset in self.kept.items():
            (vector,) = context.to_scratch(values[node])  # A wider value is cast in the stage that loads it.
            (kept + offset).store(vector)
        for name, node in self._stage.element_stores.items():
            if self._casts_from_working_type(node):
                self._store_cast(index, name, node, [values[operand] for operand in node.operands])
            else:
                self._store(index, name, self._output(name).in_memory_order(index, values.bits(node)))

    def _store_masked_value(self, index: VectorIndex) -> None:
        """Store the body's `masked_value`, for a vector that is wholly above the diagonal."""
        masked_value = self._context.kernel.body.masked_value
        assert masked_value is not None
        for name, node in self._stage.element_stores.items():
            value = self._known[masked_value]
            if node.dtype is masked_value.dtype:
                self._store(index, name, self._output(name).in_memory_order(index, value).as_bits())
            else:
                zero_point = [self._known[operand] for operand in node.operands[1:]]
                self._store_cast(index, name, node, [value, *zero_point])

    def _casts_from_working_type(self, node: Expr) -> bool:
        """Return whether a stored value is a cast from the working type that this stage has to compute."""
        is_kept = self._previous is not None and node in self._previous.kept
        is_cast = node.op == "cast" and node.operands[0].dtype is self._context.kernel.working
        return is_cast and not is_kept and node.scope is Scope.ELEMENT

    def _store_cast(self, index: VectorIndex, name: str, cast: Expr, operands: list[Value]) -> None:
        """Put a cast's operands in memory order, which is cheapest in the working type, and then cast and store."""
        value, *zero_point = [self._output(name).in_memory_order(index, operand) for operand in operands]
        self._store(index, name, CpuArithmetic(self._f).encoded(value, cast.dtype, cast.attribute, *zero_point))

    def _store(self, index: VectorIndex, name: str, bits: Value) -> None:
        kernel = self._context.kernel
        self._output(name).store(index, bits, non_temporal=kernel.non_temporal, prefetches=kernel.prefetches)

    def _output(self, name: str) -> RowOperand:
        operand = self.operands[name]
        assert isinstance(operand, RowOperand)
        return operand
