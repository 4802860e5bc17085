"""Correlating two arrays that may differ by noise, by per-channel scales, or in a few corrupt elements."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from restride.arrays import Array

_QUANTILES = 256
_SAMPLE_SIZE = 1 << 16  # The quantiles are estimated from this many elements.
_MIN_SLICE_SIZE = 8  # Shorter slices correlate by chance.
_MIN_Z_SCORE = 5.5  # The best of a million unrelated layouts rarely reaches this many standard deviations.


class Correlation(NamedTuple):
    value: float
    scale_axis: int | None = None  # The dimension whose slices each have a scale of their own.


def correlation(got: Array, want: Array) -> Correlation:
    """Return the greatest of three correlation coefficients, or 0 if chance could explain it.

    Pearson's coefficient tolerates noise, and the rank correlation tolerates corrupt elements. The third is Pearson's
    after each slice along a dimension is standardised, which cancels a scale and a zero point for each channel.

    >>> want = np.random.default_rng(0).normal(size=(3, 50))
    >>> result = correlation(want * [[1], [10], [100]], want)
    >>> round(result.value, 6), result.scale_axis
    (1.0, 0)
    """
    linear = _cosine(standardized(got), standardized(want))
    monotonic = _cosine(standardized(ranks(got)), standardized(ranks(want)))
    best = Correlation(max(linear, monotonic))
    for axis in channel_axes(want.shape):
        value = _cosine(standardized(got, axis), standardized(want, axis))
        halves_the_shortfall = 2 * (1 - value) + 1e-6 < 1 - best.value
        if halves_the_shortfall:
            best = Correlation(value, axis)
    slice_count = 1 if best.scale_axis is None else want.shape[best.scale_axis]
    fisher_z = math.atanh(min(max(best.value, 0), 1 - 1e-12))
    z_score = fisher_z * math.sqrt(max(want.size - 3 * slice_count, 0))
    return best if z_score >= _MIN_Z_SCORE else Correlation(0)


def channel_axes(shape: tuple[int, ...]) -> list[int]:
    """List the dimensions along which a scale for each slice could be detected."""
    return [axis for axis, size in enumerate(shape) if size > 1 and math.prod(shape) >= size * _MIN_SLICE_SIZE]


def standardized(x: Array, axis: int | None = None) -> Array:
    """Give all of `x`, or each slice along `axis`, a mean of 0 and a norm of 1. NaN and infinity become 0."""
    reduced_dims = tuple(dim for dim in range(x.ndim) if dim != axis)
    is_finite = np.isfinite(x)
    with np.errstate(all="ignore"):
        mean = x.sum(reduced_dims, where=is_finite, keepdims=True) / is_finite.sum(reduced_dims, keepdims=True)
        centred = np.where(is_finite, x - mean, 0)
        result: Array = centred / np.sqrt(np.square(centred).sum(reduced_dims, keepdims=True))
    result[~np.isfinite(result)] = 0
    return result


def ranks(x: Array) -> Array:
    """Replace each value by its approximate rank, scaled to lie between 0 and 1. Equal values share a rank."""
    flat = x.reshape(-1)
    sample = np.sort(flat if flat.size <= _SAMPLE_SIZE else np.random.default_rng(0).choice(flat, _SAMPLE_SIZE))
    quantiles = sample[np.linspace(0, sample.size - 1, _QUANTILES).astype(np.intp)]
    twice_the_rank = np.searchsorted(quantiles, x, "left") + np.searchsorted(quantiles, x, "right")
    return np.asarray(twice_the_rank.astype(np.float32) / (2 * _QUANTILES))


def _cosine(a: Array, b: Array) -> float:
    norm_product = float(np.linalg.norm(a) * np.linalg.norm(b))
    return min(float(np.vdot(a, b)) / norm_product, 1.0) if norm_product else 0.0
