"""Narrowing integer lanes, and putting them in order only once.

AVX2 narrows two registers into one within each half of 16 bytes, and a shuffle across the halves is slow. Arithmetic
does not mind the order of lanes, so that shuffle can wait until the end:

    a0 a1 | a2 a3      b0 b1 | b2 b3      ->      a0 a1 b0 b1 | a2 a3 b2 b3      ->      a0 a1 a2 a3 | b0 b1 b2 b3
"""

from __future__ import annotations

from restride.cpu.emit.shuffles import halves, joined, sliced
from restride.cpu.emit.values import Value, call, integer
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.target import Target


class Packs:
    """For narrowing vectors like `value` to lanes of `bits`. Other CPUs, and short vectors, never leave their order."""

    def __init__(self, target: Target, value: Value, bits: int) -> None:
        self.by_subvectors = target.vector_bytes == 2 * SUBVECTOR and value.lanes * bits % (16 * SUBVECTOR) == 0
        self._registers = value.bits // bits  # that go into one

    def saturated(self, vector: Value, *, signed: bool = True) -> Value:
        """Signed lanes clamped to half their width, and perhaps out of order until they go through `in_order`."""
        bits = vector.bits // 2
        if not self.by_subvectors:
            return vector.max(-signed << bits - 1).min((1 << bits - signed) - 1).resized(bits)
        name = f"llvm.x86.avx2.pack{'s' if signed else 'u'}s{'wb' if bits == 8 else 'dw'}"
        registers = sliced(vector, 8 * SUBVECTOR // bits)
        pairs = zip(registers[::2], registers[1::2], strict=True)
        return joined([call(a.builder, name, a.viewed(integer(bits)).type, a, b) for a, b in pairs])

    def upper_halves(self, vector: Value) -> Value:
        """Of each lane, in order."""
        if not self.by_subvectors:
            return halves(vector)[1]
        return self.in_order(self.saturated(vector.signed_shift(vector.bits // 2)))

    def in_order(self, vector: Value) -> Value:
        if not self.by_subvectors:
            return vector
        group = 8 * SUBVECTOR // vector.bits
        run = group // self._registers
        return vector.shuffled(sorted(range(vector.lanes), key=lambda k: (k // group // 2, k % group // run)))
