"""Estimating the scale and the zero point of a quantised dump, before its layout is known.

Quantisation preserves the order of values. So whatever the layout, the smallest code belongs to the smallest value, and
so on. For example, the sorted codes -1, 0, 3 and the sorted values 0.5, 1, 2.5 lie on the line 0.5 * (code + 2).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType
from restride.floats import integer_range

Dequantization = dict[str, float]  # The `src_scale` and `src_zero_point` arguments of `reorder`.

# Zero points this far from the fitted line's are also tried, since that is imprecise if all values are far from 0.
_ZERO_POINT_RADIUS = 8
_MIN_DISTINCT_CODES = 4  # Any two points lie on a line, so a few more are needed as evidence.
_F32_SLACK = 3e-7  # This relative error allows for a quantiser that computed in f32.


def estimate_from_sorted(slot_codes: Array, reference: Array, dtype: DType) -> Iterator[Dequantization]:
    """Yield estimates that pair the sorted codes of all the dump's slots with the sorted values of the reference.

    The dump may have more slots than the reference has elements. The surplus slots most likely all hold one fill, so
    the commonest codes are tried as that fill. If no code is common enough, only the extremes are paired.
    """
    values = np.sort(reference[np.isfinite(reference)])
    surplus = len(slot_codes) - reference.size
    if surplus < 0 or len(values) < reference.size:
        return
    codes, counts = np.unique(slot_codes, return_counts=True)
    codes = codes.astype(np.float64)
    commonest = np.argsort(-counts)[: 2 if surplus else 1]
    possible_fills = [position for position in commonest if counts[position] >= surplus]
    for fill_position in possible_fills:
        element_counts = counts.copy()
        element_counts[fill_position] -= surplus
        if estimate := fit_pairs(np.repeat(codes, element_counts), values, dtype):
            yield estimate
    if not possible_fills and surplus <= reference.size:
        estimate = fit_pairs(np.linspace(codes[0], codes[-1], 8), np.linspace(values[0], values[-1], 8), dtype)
        if estimate:
            yield estimate


def fit_pairs(codes: Array, values: Array, dtype: DType) -> Dequantization | None:
    """Fit a positive scale, and for integers a zero point, to corresponding codes and values. Return None on failure.

    Codes at the ends of the type's range may have been clamped, so they are left out if enough others remain.
    """
    if not np.isfinite(codes).all() or not np.isfinite(values).all() or len(np.unique(codes)) < _MIN_DISTINCT_CODES:
        return None
    if not dtype.is_integer:
        scale = _slope(codes, values)
        return {"src_scale": float(f"{scale:.4g}")} if scale > 0 else None

    is_unclamped = ~np.isin(codes, integer_range(dtype))
    if len(np.unique(codes[is_unclamped])) >= _MIN_DISTINCT_CODES:
        codes = codes[is_unclamped]
        values = values[is_unclamped]
    scale = _slope(codes - codes.mean(), values - values.mean())
    if not scale > 0:
        return None
    fitted_zero_point = round(codes.mean() - values.mean() / scale)

    # Prefer a zero point and a short scale that reproduce every code exactly.
    extremes = _extremes_of_each_code(codes, values)
    for shift in sorted(range(-_ZERO_POINT_RADIUS, _ZERO_POINT_RADIUS + 1), key=abs):
        zero_point = fitted_zero_point + shift
        if exact_scale := _shortest_exact_scale(codes[extremes] - zero_point, values[extremes]):
            return {"src_scale": exact_scale, "src_zero_point": zero_point}
    scale = float(f"{_slope(codes - fitted_zero_point, values):.6g}")
    return {"src_scale": scale, "src_zero_point": fitted_zero_point} if scale > 0 else None


def _slope(x: Array, y: Array) -> float:
    """Return the slope of the least-squares line through the origin."""
    return float(x @ y / (x @ x))


def _extremes_of_each_code(codes: Array, values: Array) -> Array:
    """Return the positions of the smallest and the largest value that each distinct code stands for."""
    order = np.lexsort((values, codes))
    run_ends = np.flatnonzero(np.diff(codes[order]))
    return np.asarray(order[np.r_[0, run_ends, run_ends + 1, -1]])


def _shortest_exact_scale(centred_codes: Array, values: Array) -> float | None:
    """Return the scale with the fewest digits for which each `value / scale` rounds to its code, if there is one."""
    is_nonzero = centred_codes != 0
    code_magnitudes = np.abs(centred_codes[is_nonzero])
    value_magnitudes = (values * np.sign(centred_codes))[is_nonzero]  # Negative if a value has the wrong sign.
    min_scale = (value_magnitudes / (code_magnitudes + 0.5)).max()
    max_scale = (value_magnitudes / (code_magnitudes - 0.5)).min()
    for digits in range(1, 10):
        scale = float(f"{(min_scale + max_scale) / 2:.{digits}g}")
        if 0 < min_scale * (1 - _F32_SLACK) <= scale <= max_scale * (1 + _F32_SLACK):
            return scale
    return None
