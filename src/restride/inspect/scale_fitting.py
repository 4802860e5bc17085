"""The scale and the zero point of a quantised dump, before its layout is known.

Quantising keeps the order of values. So whatever the layout, the smallest code belongs to the smallest value, the next
to the next, and so on. Sorted, the codes -1, 0, 3 and the values 0.5, 1, 2.5 lie on the line 0.5 * (code + 2).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType
from restride.floats import integer_range

Numbers = dict[str, float]  # the options of `reorder` that dequantise
_NEAR = 8  # zero points either side of the line's, which is unsure if all values lie far from 0
_LEAST_CODES = 4  # any two lie on a line


def estimates(stored: Array, want: Array, dtype: DType) -> Iterator[Numbers]:
    """From an item for each slot. Slots that are no elements most likely all hold one value, but may hold anything."""
    values, spare = np.sort(want[np.isfinite(want)]), len(stored) - want.size
    if spare < 0 or len(values) < want.size:
        return
    codes, counts = np.unique(stored, return_counts=True)
    codes = codes.astype(np.float64)
    fills = [at for at in np.argsort(-counts)[:2] if counts[at] >= spare]
    for at in fills if spare else fills[:1]:
        yield from fitted(np.repeat(codes, counts - spare * (np.arange(len(codes)) == at)), values, dtype)
    if not fills and spare <= want.size:
        yield from fitted(np.linspace(codes[0], codes[-1], 8), np.linspace(values[0], values[-1], 8), dtype)


def fitted(codes: Array, values: Array, dtype: DType) -> list[Numbers]:
    """From elements that belong together, if they show a line. Those that may have been clamped are passed over."""
    if not np.isfinite(codes).all() or not np.isfinite(values).all() or len(np.unique(codes)) < _LEAST_CODES:
        return []
    if not dtype.is_integer:
        return [{"src_scale": float(f"{scale:.4g}")}] if (scale := _slope(codes, values)) > 0 else []
    inner = ~np.isin(codes, integer_range(dtype))
    if len(np.unique(codes[inner])) >= _LEAST_CODES:
        codes, values = codes[inner], values[inner]
    if not (scale := _slope(codes - codes.mean(), values - values.mean())) > 0:
        return []
    nearest = round(codes.mean() - values.mean() / scale)
    ends = np.flatnonzero(np.diff(codes[order := np.lexsort((values, codes))]))
    extremes = order[np.r_[0, ends, ends + 1, -1]]  # of each code, the least and the greatest value
    for zero_point in sorted(range(nearest - _NEAR, nearest + _NEAR + 1), key=lambda point: abs(point - nearest)):
        if simplest := _simplest(codes[extremes] - zero_point, values[extremes]):
            return [{"src_scale": simplest, "src_zero_point": zero_point}]
    scale, zero_point = float(f"{_slope(codes - nearest, values):.6g}"), nearest
    return [{"src_scale": scale, "src_zero_point": zero_point}] if scale > 0 else []


def _slope(x: Array, y: Array) -> float:
    return float(x @ y / (x @ x))


def _simplest(steps: Array, values: Array) -> float | None:
    """The scale with the fewest digits by which every value rounds to its step, if there is one."""
    ratios, sizes = (values * np.sign(steps))[steps != 0], np.abs(steps[steps != 0])
    least, most = (ratios / (sizes + 0.5)).max(), (ratios / (sizes - 0.5)).min()
    shortened = (float(f"{(least + most) / 2:.{digits}g}") for digits in range(1, 10))
    return next((each for each in shortened if 0 < least * (1 - 3e-7) <= each <= most * (1 + 3e-7)), None)
