"""How closely two arrays follow each other, when they may differ by noise, by scales or in a few corrupt elements."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from restride.arrays import Array

_QUANTILES = 256
_SAMPLE = 1 << 16  # elements from which the quantiles are estimated
_SHORTEST_SLICE = 8  # shorter slices correlate by chance
_SIGNIFICANT = 5.5  # standard deviations, which the best of a million unrelated layouts rarely reaches


class Correlation(NamedTuple):
    value: float
    scale_axis: int | None = None  # the dim whose slices each have a scale of their own


def correlation(got: Array, want: Array) -> Correlation:
    """Return the greatest of three coefficients, or 0 if chance could explain it.

    Pearson's suits noise, and the rank correlation suits corrupt elements. The third is Pearson's after each slice
    along a dim is standardised, which cancels a scale and a zero point for each channel.

    >>> want = np.random.default_rng(0).normal(size=(3, 50))
    >>> found = correlation(want * [[1], [10], [100]], want)
    >>> round(found.value, 6), found.scale_axis
    (1.0, 0)
    """
    linear = _cosine(standardized(got), standardized(want))
    monotonic = _cosine(standardized(ranks(got)), standardized(ranks(want)))
    best = Correlation(max(linear, monotonic))
    for axis in channel_axes(want.shape):
        value = _cosine(standardized(got, axis), standardized(want, axis))
        explains_most_of_the_rest = 2 * (1 - value) + 1e-6 < 1 - best.value
        if explains_most_of_the_rest:
            best = Correlation(value, axis)
    slices = 1 if best.scale_axis is None else want.shape[best.scale_axis]
    fisher_z = math.atanh(min(max(best.value, 0), 1 - 1e-12))
    deviations = fisher_z * math.sqrt(max(want.size - 3 * slices, 0))
    return best if deviations >= _SIGNIFICANT else Correlation(0)


def channel_axes(shape: tuple[int, ...]) -> list[int]:
    """List the dims along which a scale for each slice could be detected."""
    return [axis for axis, size in enumerate(shape) if size > 1 and math.prod(shape) >= size * _SHORTEST_SLICE]


def standardized(x: Array, axis: int | None = None) -> Array:
    """Give all of `x`, or each slice along `axis`, a mean of 0 and a norm of 1. NaN and infinity become 0."""
    within = tuple(dim for dim in range(x.ndim) if dim != axis)
    is_finite = np.isfinite(x)
    with np.errstate(all="ignore"):
        mean = x.sum(within, where=is_finite, keepdims=True) / is_finite.sum(within, keepdims=True)
        centred = np.where(is_finite, x - mean, 0)
        result: Array = centred / np.sqrt(np.square(centred).sum(within, keepdims=True))
    result[~np.isfinite(result)] = 0
    return result


def ranks(x: Array) -> Array:
    """Replace each value by its approximate rank, scaled to lie between 0 and 1. Equal values share a rank."""
    flat = x.reshape(-1)
    sample = np.sort(flat if flat.size <= _SAMPLE else np.random.default_rng(0).choice(flat, _SAMPLE))
    quantiles = sample[np.linspace(0, sample.size - 1, _QUANTILES).astype(np.intp)]
    doubled = np.searchsorted(quantiles, x, "left") + np.searchsorted(quantiles, x, "right")
    return np.asarray(doubled.astype(np.float32) / (2 * _QUANTILES))


def _cosine(a: Array, b: Array) -> float:
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    return min(float(np.vdot(a, b)) / norms, 1.0) if norms else 0.0
