"""Evaluating a map's expression on the elements of a tile."""

from __future__ import annotations

from collections.abc import Sequence

from restride.arithmetic.evaluation import Evaluator
from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.cursors import Cursor, lane_type
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.lookups import LookupTable
from restride.cpu.emit.map.operands import Element, Elements, TileAccessor
from restride.cpu.emit.uniforms import uniform_leaves
from restride.cpu.emit.values import I8, Value
from restride.cpu.plan.kernels import TileKernel
from restride.ir.expr import Expr, walk


class TileEvaluator:
    """The conversion from source bits to destination bits, by arithmetic or through a look-up table.

    Create it before the kernel's loops, because it loads the call's scalars and fills any table that depends only on
    them. `fill` is the element that is stored where there is no source.
    """

    def __init__(self, f: Function, kernel: TileKernel, constants: Pointer) -> None:
        self._f = f
        self._kernel = kernel
        self._map = kernel.map
        self._table: LookupTable | None = None
        nodes = [] if self._map.value is None else walk([self._map.value])
        self._uniforms = uniform_leaves(f, nodes, constants)
        self.fill = Cursor(constants, self._map.dst.stored_as_bytes).load(1)
        if self._map.fill is not None:
            parts = [self._map.fill >> 64 * k & (1 << 64) - 1 for k in range(self.fill.lanes)]  # A c128 has two.
            self.fill = f.constants(parts, self.fill.element)
        if self._map.src is None and self._map.value is not None:
            self.fill = self._evaluated(self.fill, [None], ())
        if kernel.looks_up and not self._map.has_arguments:
            self._tabulate(())

    def begin_tile(self, operands: Sequence[TileAccessor]) -> None:
        """Refill a table that depends on other operands, such as scales. They are uniform within the tile."""
        if self._kernel.looks_up and self._map.has_arguments:
            self._tabulate(operands)

    def _tabulate(self, operands: Sequence[TileAccessor]) -> None:
        """Evaluate the map on every code of the source type."""
        codes = self._f.constants(range(1 << self._map.type_of("src").bits), I8)
        self._table = LookupTable(self._f.target, self._evaluated(codes, [Element(0, 0, 0)] * codes.lanes, operands))

    def __call__(self, raw: Value, elements: Elements, operands: Sequence[TileAccessor]) -> Value:
        """Return the destination's bits for these elements, given the source's bits."""
        return self._table[raw] if self._table else self._evaluated(raw, elements, operands)

    def _evaluated(self, raw: Value, elements: Elements, operands: Sequence[TileAccessor]) -> Value:
        if self._map.value is None:
            return raw

        def fetch(node: Expr) -> Value | None:
            if node in self._uniforms:
                return self._uniforms[node](len(elements))
            if node.op != "load":
                return None
            role = node.attribute
            return raw if role == "src" else operands[self._map.operands.index(role)].fetch(elements)

        bits = Evaluator(CpuArithmetic(self._f), {}, fetch).bits(self._map.value)
        return bits.viewed(lane_type(self._map.dst))  # A c64 is moved as one lane.
