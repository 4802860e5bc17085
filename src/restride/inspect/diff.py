"""Comparing two tensors by logical index, whatever their layouts and types."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import Array
from restride.dtypes import DTYPES, DType
from restride.errors import LayoutError
from restride.layout import Layout
from restride.layout.pieces import Piece, pieces
from restride.ops.contiguous import ascontiguous
from restride.ops.padding import PaddingReport, check_padding
from restride.ops.pieces import check_options, options_for_piece
from restride.ops.quantize import dequantize
from restride.ops.reorder import reorder
from restride.quantized import Quantized
from restride.runtime.operands import check_on_host, operand
from restride.runtime.scalars import as_parameter, number
from restride.tensor import Tensor

MOST_SHOWN = 8
_PIECE = 1 << 18


class Mismatch(NamedTuple):
    at: tuple[int, ...]
    got: Any
    want: Any
    error: float  # infinite where only one is NaN

    def __str__(self) -> str:
        got, want = map(_spelt, (self.got, self.want))
        return f"{self.at}: got {got}, want {want}, off by {self.error:.3g}"


def _spelt(value: Any) -> str:
    """With digits enough to tell it from its neighbours: nine do that for an f32."""
    with np.errstate(all="ignore"):
        is_short = not isinstance(value, int) and complex(np.complex64(value)) == value
    return format(value, ".9g" if is_short else "")


@dataclass(frozen=True)
class Difference:
    """True when no element differs by more than the tolerance. Padding is reported apart, and never counts."""

    size: int
    count: int  # elements that differ
    first: tuple[Mismatch, ...]  # the first few of them, in logical order
    worst: Mismatch | None  # among all elements, those within the tolerance too. None if all are equal.
    padding: Mapping[str, PaddingReport]  # of "got" and "want", if they have any, against zero bits
    cosine: float = math.nan  # of the angle between the two, as vectors. It is 0 if just one is all zeros.
    snr: float = math.nan  # the energy of `want` over that of the error, in decibels

    @property
    def ok(self) -> bool:
        return self.count == 0

    @property
    def max_error(self) -> float:
        return self.worst.error if self.worst else 0.0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.count:
            lines = [f"{self.count} of {self.size} elements differ ({100 * self.count / self.size:.3g}%)."]
        else:
            lines = [f"All {self.size} elements {'agree within the tolerance' if self.worst else 'are equal'}."]
        lines += [f"  worst {self.worst}"] if self.worst else []
        lines += [f"  {'' if k else 'first':5} {mismatch}" for k, mismatch in enumerate(self.first)]
        lines += (
            [f"The cosine is {self.cosine:.6f}, and the signal-to-noise ratio {self.snr:.1f} dB."] if self.worst else []
        )
        for side, report in self.padding.items():
            state = f"{report.count or 'none'} of its {report.layout.padding_size} slots are not zero"
            lines.append(f"The padding of {side} was not compared: {state}.")
        return "\n".join(lines)


def diff(
    got: Any, want: Any, *, atol: float = 0, rtol: float = 0, scale: Any = None, zero_point: Any = None
) -> Difference:
    """Compare the values of two arrays or tensors of one logical shape. `scale` and `zero_point` dequantise `got`.

    An element differs if `abs(got - want) > atol + rtol * abs(want)`. NaN equals NaN, and -0.0 equals 0.0.
    Either may be a `Quantized`, which is judged by the report's `cosine` and `snr`, the signal-to-noise ratio in dB.

    >>> print(diff(np.float32([[1, 2], [3, 4]]).T, np.int8([[1, 3], [2, 5]])))
    1 of 4 elements differ (25%).
      worst (1, 1): got 4, want 5, off by 1
      first (1, 1): got 4, want 5, off by 1
    The cosine is 0.993999, and the signal-to-noise ratio 15.9 dB.
    """
    check_on_host(*map(_values, (got, want)))
    return compare(got, want, atol, rtol, dequantising(scale, zero_point))


def dequantising(scale: Any, zero_point: Any) -> dict[str, Any]:
    given = {"src_scale": scale, "src_zero_point": zero_point}
    return {name: as_parameter(value, name[4:]) for name, value in given.items() if value is not None}


def check_tolerances(**tolerances: float) -> None:
    for name, value in tolerances.items():
        if not 0 <= number(value, name).real < math.inf:
            raise LayoutError(f"{name} is {value}. A tolerance is a finite number, 0 or more.")


def compare(
    got: Any,
    want: Any,
    atol: float,
    rtol: float,
    options: Mapping[str, Any],
    progress: Callable[[int, int], None] | None = None,
) -> Difference:
    """`options` are those with which `reorder` reads `got`."""
    check_tolerances(atol=atol, rtol=rtol)
    if options and isinstance(got, Quantized):
        raise LayoutError("A Quantized brings its own scales. Leave the scale and the zero point out.")
    layouts = [operand(_values(each)).layout for each in (got, want)]
    shape = layouts[1].shape
    types = [DTYPES["f32"] if isinstance(x, Quantized) else o.dtype for x, o in zip((got, want), layouts, strict=True)]
    if layouts[0].shape != shape:
        hint = " If they are one tensor in two orders, transpose one." * (sorted(layouts[0].shape) == sorted(shape))
        raise LayoutError(f"The logical shapes differ: got {layouts[0].shape}, want {shape}.{hint}")
    wide = _common_types(types, bool(options))
    check_options(layouts[0], Layout(shape, dtype=wide[0]), options)

    count, first, worst, energies = 0, list[Mismatch](), None, np.zeros(4)
    groups = [
        options.get("group_shape") or (1,) * len(shape),
        *[x._grains for x in (got, want) if isinstance(x, Quantized)],
    ]
    cuts = pieces([*layouts, Layout(shape)], _PIECE, [math.lcm(*each) for each in zip(*groups, strict=True)])
    for done, piece in enumerate(cuts, 1):
        part = [_numbers(each, piece if len(cuts) > 1 else None) for each in (got, want)]
        if options:  # in f32, as `reorder` would give it
            real = "f64" if "f64" in types or types[0].bits > 32 else "f32"
            part[0] = reorder(part[0], dtype=real, **options_for_piece(options, piece, shape))
        a, b = (np.asarray(ascontiguous(each, dtype)).reshape(-1) for each, dtype in zip(part, wide, strict=True))
        at, errors = unequal(a, b)
        with np.errstate(all="ignore"):
            energies += _energies(a, b, errors)
        beyond = np.flatnonzero(exceeds(errors, b[at], atol, rtol))
        count += len(beyond)
        if len(at):
            top, *shown = (
                Mismatch(_index(at[k], piece), a[at[k]].item(), b[at[k]].item(), float(errors[k]))
                for k in (errors.argmax(), *beyond[:MOST_SHOWN])
            )
            worst = top if worst is None or top.error > worst.error else worst
            first = sorted(first + shown, key=lambda mismatch: mismatch.at)[:MOST_SHOWN]
        if progress:
            progress(done, len(cuts))
    padded = {"got": _values(got), "want": _values(want)}.items()
    padding = {side: check_padding(each) for side, each in padded if isinstance(each, Tensor) and each.layout.is_padded}
    return Difference(
        math.prod(shape), count, tuple(first), worst, padding, *(_likeness(*energies) if worst else (1.0, math.inf))
    )


def _values(x: Any) -> Any:
    return x.values if isinstance(x, Quantized) else x


def _numbers(x: Any, piece: Piece | None) -> Any:
    if isinstance(x, Quantized):
        return dequantize(x if piece is None else x._piece(piece))
    return x if piece is None else x[piece]


def _energies(got: Array, want: Array, errors: Array) -> list[float]:
    """The product of the two, and the squares of each and of the errors. NaN and infinity count only as errors."""
    finite = np.isfinite(got) & np.isfinite(want)
    a, b = (
        (each if finite.all() else each[finite]).astype(np.result_type(each, 1.0), copy=False) for each in (got, want)
    )
    return [np.vdot(x, y).real for x, y in ((a, b), (a, a), (b, b), (errors, errors))]


def _likeness(product: Any, got: Any, want: Any, error: Any) -> tuple[float, float]:
    """The cosine and the signal-to-noise ratio, of two that differ. Squares that leave the range of f64 give NaN."""
    if not error:
        return math.nan, math.nan
    with np.errstate(all="ignore"):
        cosine = np.clip(product / (np.sqrt(got) * np.sqrt(want)), -1, 1) if got and want else 0
        return float(cosine) if error < math.inf else math.nan, float(10 * np.log10(want / error))


def unequal(a: Array, b: Array) -> tuple[Array, Array]:
    """Where two flat arrays differ, and by how much."""
    if (a.dtype.kind == "f") != (b.dtype.kind == "f"):
        return _unequal_mixed(*((b, a) if a.dtype.kind == "f" else (a, b)))
    at = np.flatnonzero(a != b)
    at = at[(a[at] == a[at]) | (b[at] == b[at])]
    x, y = a[at], b[at]
    if x.dtype.kind in "iu":  # f64 cannot tell neighbouring 64-bit integers apart
        return at, np.abs(x.astype(object) - y.astype(object)).astype(np.float64)
    with np.errstate(all="ignore"):
        return at, np.nan_to_num(np.abs(x - y), nan=math.inf, posinf=math.inf)


def _unequal_mixed(whole: Array, real: Array) -> tuple[Array, Array]:
    """Past 2**53, f64 would round the integers."""
    errors = np.nan_to_num(np.abs(whole - real), nan=math.inf, posinf=math.inf)
    large = np.flatnonzero((np.abs(real) >= 2**53) & np.isfinite(real))
    errors[large] = [float(abs(i - int(x))) for i, x in zip(whole[large].tolist(), real[large].tolist(), strict=True)]
    at = np.flatnonzero(errors)
    return at, errors[at]


def exceeds(errors: Array, want: Array, atol: float, rtol: float) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(~(errors <= atol + rtol * np.abs(want + 0.0)) | (errors == math.inf))


def _common_types(types: list[DType], scaled: bool) -> list[str]:
    """Types that hold both sides' values exactly."""
    if any(dtype.family == "complex" for dtype in types):
        return ["c128"] * 2
    if all(dtype.is_integer for dtype in types) and any(dtype.bits == 64 for dtype in types) and not scaled:
        return ["u64" if dtype == "u64" else "s64" for dtype in types]
    return [dtype.name if dtype in ("s64", "u64") and not scaled else "f64" for dtype in types]


def _index(flat: int, piece: tuple[slice, ...]) -> tuple[int, ...]:
    within = np.unravel_index(flat, [cut.stop - cut.start for cut in piece]) if piece else ()
    return tuple(cut.start + int(i) for cut, i in zip(piece, within, strict=True))
