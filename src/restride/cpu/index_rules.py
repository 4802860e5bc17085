"""The rule by which the runner checks the indices of a take or a put, and turns them into a table of offsets.

Take the indices 2 and -4, from a dimension of size 4 with a stride of 10 f32 to a dimension with a stride of 3. For
each index the table has an offset in the destination and an offset in the source. The offsets count nibbles, so that
they serve kernels of any element width:

    0, 2 * 10 * 8        3 * 8, 0

A skipped index has `SKIPPED` for its offset in the source.

Kernels never read the indices themselves, since another thread could change them after the check.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence

from restride.cpu.abi import WORD_BYTES, IndexRule
from restride.errors import Error, LayoutError, OutOfRangeError
from restride.ir.passes import Index, Operand, Pass


def _indirection(indirect: Pass) -> tuple[Index, int, bool]:
    """Return a pass's index, the extent that it points into, and whether it points into the destination."""
    assert indirect.indirect is not None
    operand = indirect.operands[indirect.indirect]
    assert operand.indirect is not None
    return operand.indirect, operand.layout.shape[operand.indirect.axis], indirect.indirect in indirect.stores


def rule_of(indirect: Pass) -> list[int]:
    """Return what the runner needs to fill the table: an `IndexRule`, and the blocks that follow it."""
    index, size, puts = _indirection(indirect)
    indices = index.indices.layout
    signed = indices.dtype.family == "signed"
    dst, src = (_axis_words(indirect.operands[name], index.axis) for name in indirect.body.scopes)
    wrap = size if signed and index.negative == "wrap" else 0
    rule = IndexRule(
        array=index.indices.array,
        length=indices.size,
        stride=_stride(index),
        bits=indices.dtype.bits,
        signed=signed,
        least=-(1 << 63) if index.can_skip else -wrap,
        size=size,
        wrap=wrap,
        puts=puts,
        dst_words=len(dst),
        src_words=len(src),
    )
    return [*rule, *dst, *src]


def _axis_words(operand: Operand, axis: int) -> list[int]:
    """Return the size and the stride, in nibbles, of each block of an operand's dimension."""
    nibbles = operand.layout.dtype.bits // 4
    blocks = operand.layout.dim_blocks[axis] if operand.layout.strides is None else operand.layout.written_blocks[axis]
    return [word for size, stride in blocks for word in (size, stride * nibbles)] or [1, 0]


def table_bytes(indirect: Pass) -> int:
    """Return the size of the table. A put's table also has a bit for each slice, to detect a repeated index."""
    index, size, puts = _indirection(indirect)
    bitmap_words = size // 64 if puts else 0
    return WORD_BYTES * (2 * index.indices.layout.size + bitmap_words + 1)


def refusal(indirect: Pass, addresses: Sequence[int], at: int) -> Error:
    """Return the error for the index at position `at`, which the runner has refused."""
    rule, size, puts = _indirection(indirect)
    dtype = rule.indices.layout.dtype
    raw = ctypes.string_at(addresses[rule.indices.array] + at * _stride(rule), dtype.itemsize)
    index = int.from_bytes(raw, sys.byteorder, signed=dtype.family == "signed")
    if index < 0 and rule.negative == "refuse":
        return OutOfRangeError(
            f"indices[{at}] is {index}, and a negative index is ambiguous. Give negative='skip' if it marks padding, "
            "or negative='wrap' if it counts from the end."
        )
    if not puts or not -size <= index < size:
        return OutOfRangeError(f"indices[{at}] is {index}, outside dim {rule.axis}, whose size is {size}.")
    return LayoutError(
        f"indices[{at}] names slice {index % size} a second time, so it would get two values. Keep one of them."
    )


def _stride(index: Index) -> int:
    indices = index.indices.layout
    return (indices.strides or (0,))[0] * indices.dtype.itemsize
