"""The kernel of softmax, log-softmax and their gradients. A program takes `ROWS` rows, `SPAN` positions at a time."""

import triton
import triton.language as tl

from restride.gpu.move import written
from restride.gpu.numbers import decoded, divided
from restride.gpu.walks import inside, loaded, number, offsets, program


@triton.jit
def softmax(
    dst, x, dy, mask, diagonal, scale, alpha, beta, dst_scale, counts,
    R: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, ACROSS: tl.constexpr,
    WHOLE: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Going backward, `x` is the forward result. A row that is not `WHOLE` in one tile is read once in each pass."""
    axis: tl.constexpr = 0 if ACROSS else 1
    zero = program(WIDE) * 0
    first = tl.expand_dims(zero + tl.arange(0, SPAN), 1 - axis)
    rows = tl.expand_dims(program(WIDE) * ROWS + tl.arange(0, ROWS), axis)
    # The least finite number stands in for the maximum of a row of -inf, whose sum is then 0 and not NaN.
    maximum = tl.full(rows.shape, R.working.lowest, R.working.float)
    if WHOLE:
        at = (first, rows, zero)
        values = _read(x, dy, mask, diagonal, scale, at, counts, R)
        if dy is None:
            maximum = _greatest(values[0], maximum, inside(counts, at), axis)
        total = _sum(values, maximum, inside(counts, at), axis, R)
        _write(dst, alpha, scale, beta, dst_scale, values, maximum, total, at, counts, R)
    else:
        start = zero
        if dy is None:
            while start < counts[0]:
                some = (start + first, rows, zero)
                maximum = _greatest(
                    _read(x, dy, mask, diagonal, scale, some, counts, R)[0], maximum, inside(counts, some), axis
                )
                start += SPAN
        start, sums = zero, tl.zeros(rows.shape, tl.float64)  # so that errors do not grow with the row
        while start < counts[0]:
            more = (start + first, rows, zero)
            sums += _sum(
                _read(x, dy, mask, diagonal, scale, more, counts, R), maximum, inside(counts, more), axis, R
            ).to(tl.float64)
            start += SPAN
        start, total = zero, sums.to(R.working.float)
        while start < counts[0]:
            at = (start + first, rows, zero)
            _write(
                dst,
                alpha,
                scale,
                beta,
                dst_scale,
                _read(x, dy, mask, diagonal, scale, at, counts, R),
                maximum,
                total,
                at,
                counts,
                R,
            )
            start += SPAN


@triton.jit
def _read(x, dy, mask, diagonal, scale, at, counts, R: tl.constexpr):
    """The logits; or going backward, both inputs and which of their elements are not hidden."""
    shown = inside(counts, at)
    if diagonal is not None:
        shown &= offsets(diagonal, at) <= 0
    if mask is not None and R.mask.family == "bool":
        shown &= loaded(mask, at, shown) != 0
    first = decoded(loaded(x, at, shown), R.src, R.working.float)
    if dy is None:
        first *= number(scale, at, shown, R.working)
        if mask is not None and R.mask.family != "bool":
            first += decoded(loaded(mask, at, shown), R.mask, R.working.float)
        first = tl.where(shown, first, float("-inf"))
    else:
        second = decoded(loaded(dy, at, inside(counts, at) if R.log else shown), R.other, R.working.float)
    return (first,) if dy is None else (first, second, shown)


@triton.jit
def _greatest(x, so_far, mask, axis: tl.constexpr):
    """NaN is passed over. It reaches the result through the sum."""
    return tl.max(tl.where(mask & (x > so_far), x, so_far), axis, keep_dims=True)


@triton.jit
def _sum(values, maximum, mask, axis: tl.constexpr, R: tl.constexpr):
    if len(values) == 1:
        terms = tl.exp(values[0] - maximum)
    else:
        terms = values[1] if R.log else values[0] * values[1]
    return tl.sum(tl.where(mask, terms, 0), axis, keep_dims=True)


@triton.jit
def _write(dst, alpha, scale, beta, dst_scale, values, maximum, total, at, counts, R: tl.constexpr):
    mask = inside(counts, at)
    weight = number(alpha, at, mask, R.working)
    if R.zero_if_masked:
        total = tl.where(total == 0, 1, total)
    if len(values) > 1:
        result = values[1] - tl.exp(values[0]) * total if R.log else values[0] * (values[1] - total)
        result = tl.where(values[2], result * (weight * number(scale, at, mask, R.working)), 0)
    elif R.log:
        result = (values[0] - maximum - tl.where(total > 0, tl.log(total), float("nan"))) * weight
    else:
        result = tl.exp(values[0] - maximum) * divided(weight, total)
    bits = written(result, dst, beta, dst_scale, None, at, mask, R)
    tl.debug_barrier()  # in place, an element that one thread writes may be one that another has yet to read
    tl.store(dst[0] + offsets(dst[1], at), bits, mask)
