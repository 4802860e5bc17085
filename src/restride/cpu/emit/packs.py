"""Narrowing integer lanes with AVX2's pack instructions, and restoring the order of the lanes only once.

AVX2 packs two registers into one within each subvector, and a shuffle across subvectors is slow. Element-wise
arithmetic does not depend on the order of the lanes, so that shuffle can wait until the end:

    a0 a1 | a2 a3      b0 b1 | b2 b3      ->      a0 a1 b0 b1 | a2 a3 b2 b3      ->      a0 a1 a2 a3 | b0 b1 b2 b3
"""

from __future__ import annotations

from restride.cpu.emit.shuffles import halves, joined, sliced
from restride.cpu.emit.values import Value, call, integer
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.target import Target


class Packer:
    """The narrowing of vectors like `value` to lanes of `bits`.

    `by_subvectors` says whether x86's packs are used. On other CPUs, and for short vectors, lanes stay in order.
    AVX-512 has general permutes, and so uses its packs only if `saturates` says that they would save clamping too.
    """

    def __init__(self, target: Target, value: Value, bits: int, *, saturates: bool = False) -> None:
        self.register_bytes = target.vector_bytes
        fills_registers = value.lanes * bits % (8 * target.vector_bytes) == 0
        has_packs = target.vector_bytes == 2 * SUBVECTOR or (saturates and target.packs_512_bits)
        self.by_subvectors = has_packs and fills_registers
        self._ratio = value.bits // bits  # the number of registers that are packed into one

    def saturated(self, vector: Value, *, signed: bool = True) -> Value:
        """Narrow signed lanes to half their width, with saturation. The result may need `in_order`."""
        bits = vector.bits // 2
        if not self.by_subvectors:
            low, high = (-(1 << (bits - 1)), (1 << (bits - 1)) - 1) if signed else (0, (1 << bits) - 1)
            return vector.max(low).min(high).resized(bits)
        pack = f"pack{'s' if signed else 'u'}s{'wb' if bits == 8 else 'dw'}"
        name = f"llvm.x86.avx2.{pack}" if self.register_bytes == 2 * SUBVECTOR else f"llvm.x86.avx512.{pack}.512"
        registers = sliced(vector, 8 * self.register_bytes // vector.bits)
        pairs = zip(registers[::2], registers[1::2], strict=True)
        return joined([call(a.builder, name, a.viewed(integer(bits)).type, a, b) for a, b in pairs])

    def upper_halves(self, vector: Value) -> Value:
        """Return the upper half of each lane, in order."""
        if not self.by_subvectors:
            return halves(vector)[1]
        return self.in_order(self.saturated(vector.signed_shift(vector.bits // 2)))

    def in_order(self, vector: Value) -> Value:
        """Restore the order of the lanes of a fully narrowed vector."""
        if not self.by_subvectors:
            return vector
        subvector_lanes = 8 * SUBVECTOR // vector.bits
        lanes_from_each = subvector_lanes // self._ratio

        def source_register(lane: int) -> tuple[int, int]:
            return lane // (8 * self.register_bytes // vector.bits), lane % subvector_lanes // lanes_from_each

        return vector.shuffled(sorted(range(vector.lanes), key=source_register))
