"""From a tile's indices to addresses. See `grids`.

An operand is `(pointer, walk)`. A term is that too, or `(bits,)` if the host knows it, or None. `at` is a tile's
indices `(row, col, outer)`, of which the first two broadcast against each other.
"""

import triton
import triton.language as tl


@triton.jit
def program(WIDE: tl.constexpr):
    """All offsets take their type from this."""
    return tl.program_id(0).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def offsets(walk, at):
    return walk[0] + _offset(at[2], walk[3]) + _offset(at[1], walk[2]) + _offset(at[0], walk[1])


@triton.jit
def _offset(index, digits):
    total = tl.zeros_like(index)
    for k in tl.static_range(len(digits)):
        digit = index
        if k < len(digits) - 1:
            digit = index % digits[k][0]
            index //= digits[k][0]
        for j in tl.static_range(1, len(digits[k]) - 1, 2):
            total += digit % digits[k][j] * digits[k][j + 1]
            digit //= digits[k][j]
        total += digit * digits[k][len(digits[k]) - 1]
    return total


@triton.jit
def inside(counts, at):
    return (at[0] < counts[0]) & (at[1] < counts[1])


@triton.jit
def real(counts, limits, at):
    """Which of the tile's slots are elements, and not padding."""
    mask = inside(counts, at)
    indices = (at[0], at[1], at[2] + tl.zeros_like(at[0]))  # the interpreter cannot combine a scalar with a mask
    for side in tl.static_range(3):
        for k in tl.static_range(len(limits[side])):
            mask &= indices[side] // limits[side][k][0] % limits[side][k][1] < limits[side][k][2]
    return mask


@triton.jit
def loaded(operand, at, mask):
    return tl.load(operand[0] + offsets(operand[1], at), mask, other=0)


@triton.jit
def number(term, at, mask, T: tl.constexpr):
    """Of a term that is not None."""
    if len(term) == 1:
        raw = tl.full((), term[0], T.lane)
    else:
        raw = loaded(term, at, mask)
    return raw.to(T.float, bitcast=True)
