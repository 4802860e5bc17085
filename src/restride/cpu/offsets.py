"""From the indices of a take or a put to the table of offsets that its kernels read, checking each on the way.

Take the indices 2 and -4, from a dim of 4 whose stride is 10 f32 to one whose stride is 3. For each of them the table
has an offset in the destination and one in the source. They count nibbles, so that they serve kernels of any width:

    0, 2 * 10 * 8        3 * 8, 0

A skipped index has `SKIPPED` for its offset in the source.

Kernels never read the indices themselves, which another thread could change once they were checked.
"""

from __future__ import annotations

import ctypes
import sys

from restride.cpu.abi import WORD_BYTES, Lookup, packed
from restride.errors import Error, LayoutError, OutOfRangeError
from restride.problem import IndexedProblem


def rule_of(problem: IndexedProblem) -> bytes:
    """What the launcher needs to fill the table: a `Lookup`, and the blocks that follow it."""
    indices, size, puts = problem.indices, problem.size, problem.indexed == "dst"
    signed = indices.dtype.family == "signed"
    dims = [
        [word for steps, stride in dim for word in (steps, stride * getattr(problem, name).dtype.bits // 4)] or [1, 0]
        for name, dim in problem.along.items()
    ]
    wrap = size if signed and problem.negative == "wrap" else 0
    least = -(1 << 63) if problem.skips else -wrap
    allowed = least, size, wrap, puts
    rule = Lookup(problem.count, _stride(problem), indices.dtype.bits, signed, *allowed, *map(len, dims))
    return packed([*rule, *dims[0], *dims[1]])


def table_bytes(problem: IndexedProblem) -> int:
    """A put also has a bit for each slice, to find one that is named twice."""
    return WORD_BYTES * (2 * problem.count + problem.size * (problem.indexed == "dst") // 64 + 1)


def refusal(problem: IndexedProblem, indices: int, at: int) -> Error:
    """For the index that the launcher would not take, given the address of the first and its position."""
    dtype, size, (axis,) = problem.indices.dtype, problem.size, problem.axis
    raw = ctypes.string_at(indices + at * _stride(problem), dtype.itemsize)
    index = int.from_bytes(raw, sys.byteorder, signed=dtype.family == "signed")
    if index < 0 and problem.negative == "refuse":
        return OutOfRangeError(
            f"indices[{at}] is {index}, and a negative index is ambiguous. Give negative='skip' if it marks padding, "
            "or negative='wrap' if it counts from the end."
        )
    if problem.indexed == "src" or not -size <= index < size:
        return OutOfRangeError(f"indices[{at}] is {index}, outside dim {axis}, whose size is {size}.")
    return LayoutError(
        f"indices[{at}] names slice {index % size} a second time, so it would get two values. Keep one of them."
    )


def _stride(problem: IndexedProblem) -> int:
    return (problem.indices.strides or (0,))[0] * problem.indices.dtype.itemsize
