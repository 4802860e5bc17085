"""What happens to an element on its way from source to destination.

A `Transfer` is all of a reorder that is left once its layouts are forgotten. Quantising any f32 tensor to s8, with a
scale for each row and one zero point, is always the same transfer, and so can use the same kernels:

>>> from restride import Layout
>>> src, dst = Layout((2, 3)), Layout((2, 3), dtype="s8")
>>> transfer = transfer_of(ReorderProblem(src, dst, dst_scale=(2, 1), dst_zero_point=()))
>>> transfer.conversion.terms  # what its arithmetic uses
('dst_scale', 'dst_zero_point')
>>> transfer.operands  # what has a stride in each loop
('dst', 'src', 'dst_scale')
>>> transfer.moving  # narrowed first, four times as many elements fit in the registers that are transposed
s8
"""

from __future__ import annotations

from typing import NamedTuple

from restride.dtypes import DTYPES, DType
from restride.problem import IndexedProblem, PaddingProblem, ReorderProblem
from restride.problem.parameters import Rounding, working_type


class Conversion(NamedTuple):
    terms: tuple[str, ...]  # the scales, zero points and beta that are given
    varying: tuple[str, ...]  # those of them that are arrays
    saturate: bool
    rounding: Rounding
    addend: float = 0  # is added just before the rounding
    zero_point: int = 0  # is added just after the rounding, unless there is a `dst_zero_point`


class Transfer(NamedTuple):
    src: DType | None  # None writes the fill
    dst: DType
    conversion: Conversion | None = None  # None copies bits
    fill: int | None = None  # the bits that a transfer with no source writes, if they are not the call's own fill

    @staticmethod
    def copy(src: DType | None, dst: DType) -> Transfer:
        """Copies of one width are all alike, so they share kernels."""
        return Transfer(src and DTYPES.get(f"u{src.bits}", src), DTYPES.get(f"u{dst.bits}", dst))

    @staticmethod
    def filling(dst: DType, bits: int | None) -> Transfer:
        return Transfer.copy(None, dst)._replace(fill=bits)

    @property
    def accumulates(self) -> bool:
        return self.conversion is not None and "beta" in self.conversion.terms

    @property
    def copies_nibbles(self) -> bool:
        """Whether both sides hold two elements in a byte, and their bits are only moved."""
        return self.dst.bits < 8 and self.src is self.dst and self.conversion is None

    @property
    def varying(self) -> tuple[str, ...]:
        return self.conversion.varying if self.conversion else ()

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of those that have strides, in the order of a loop's. `old` is the destination, as an input."""
        return ("dst",) if self.src is None else ("dst", "src", *self.varying, *["old"] * self.accumulates)

    def type_of(self, operand: str) -> DType:
        src = self.src or self.dst
        return src if operand == "src" else self.dst if operand in ("dst", "old") else working_type(src, self.dst)

    @property
    def converts_first(self) -> bool:
        """A transpose is cheaper in the narrower type. But the old value of the destination lies in its own order."""
        return self.src is not None and self.dst.itemsize < self.src.itemsize and not self.accumulates

    @property
    def moving(self) -> DType:
        """The type in which elements are transposed."""
        return self.dst if self.converts_first else self.src or self.dst

    @property
    def needs_staging(self) -> bool:
        """Tiles overlap, which would add twice; and they write whole bytes, which a nibble may share."""
        return self.accumulates or self.dst.bits < 8


def transfer_of(problem: ReorderProblem | PaddingProblem | IndexedProblem) -> Transfer:
    if isinstance(problem, PaddingProblem):
        return Transfer.copy(None, problem.layout.dtype)
    src, dst, terms = problem.src.dtype, problem.dst.dtype, problem.terms
    if not terms and (src is dst or src.stored_as_bits is dst.stored_as_bits):
        return Transfer.copy(src, dst)
    if isinstance(problem, IndexedProblem):
        return Transfer(src, dst, Conversion((), (), True, "even"))
    rounding = problem.rounding if dst.is_integer else "even"
    saturate = problem.saturate or dst.family != "float" or dst.bits != 8
    return Transfer(src, dst, Conversion(tuple(terms), problem.varying, saturate, rounding))
