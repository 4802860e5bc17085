"""What takes a tile's elements from the source's type to the destination's."""

from __future__ import annotations

from collections.abc import Sequence

from restride.arithmetic.constants import scalar_offset
from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.cursors import Cursor
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.lookups import Table
from restride.cpu.emit.map.operands import Element, Elements, Side
from restride.cpu.emit.values import F64, I8, Value
from restride.cpu.plan.kernels import TileKernel


class Converter:
    """It is made before the kernel's loops, where it reads the call's single numbers and fills its table, if any."""

    def __init__(self, f: Function, kernel: TileKernel, constants: Pointer) -> None:
        self._f, self._kernel, self._numbers = f, kernel, CpuArithmetic(f)
        self._transfer = transfer = kernel.transfer
        self._table: Table | None = None
        self.fill = Cursor(constants, transfer.dst.stored_as_bytes).load(1)
        if transfer.fill is not None:
            self.fill = self.fill.like(transfer.fill)
        self._scalars = {}
        for name in transfer.conversion.terms if transfer.conversion else ():
            scalar = (constants.to(I8) + scalar_offset(name)).to(F64).load(1)
            self._scalars[name] = scalar.to_float(transfer.type_of(name).bits).as_bits()
        if kernel.looks_up and not transfer.varying:
            self._tabulate(())

    def begin_tile(self, operands: Sequence[Side]) -> None:
        """A table that depends on arrays of scales serves one tile, all of which has the same ones."""
        if self._kernel.looks_up and self._transfer.varying:
            self._tabulate(operands)

    def _tabulate(self, operands: Sequence[Side]) -> None:
        codes = self._f.constants(range(1 << self._transfer.type_of("src").bits), I8)
        self._table = Table(self._f.target, self._computed(codes, [Element(0, 0, 0)] * codes.lanes, operands))

    def __call__(self, raw: Value, elements: Elements, operands: Sequence[Side]) -> Value:
        """`raw` holds these elements of the source. Each is converted with its own scales."""
        return self._table[raw] if self._table else self._computed(raw, elements, operands)

    def _computed(self, raw: Value, elements: Elements, operands: Sequence[Side]) -> Value:
        src, dst, conversion, _ = self._transfer

        def fetch(name: str) -> Value:
            if name in self._transfer.operands:
                return operands[self._transfer.operands.index(name)].fetch(elements)
            return self._scalars[name].shuffled([0] * len(elements))

        if conversion is None or src is None:
            return raw
        return self._numbers.converted(fetch, raw, src, dst, conversion)
