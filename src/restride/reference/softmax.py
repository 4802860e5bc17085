"""The textbook definitions of softmax and its gradient, in float64."""

from __future__ import annotations

import numpy as np

from restride.arrays import Array


def unmasked(shape: tuple[int, ...], mask: Array | None, causal: object) -> Array:
    """Return an array that is True for each logit that neither a boolean mask nor the causal mask hides."""
    keep = np.ones(shape, bool) if mask is None or mask.dtype != bool else np.broadcast_to(mask, shape)
    if not causal:
        return keep
    queries, keys = shape[-2:]
    diagonal = keys - queries if causal == "bottom_right" else 0
    return np.asarray(keep & np.tri(queries, keys, diagonal, bool))


def logits(x: Array, working: str, scale: float = 1, mask: Array | None = None, causal: object = False) -> Array:
    """Return `x * scale + mask`, or -inf where masked. The product and the sum are each rounded to `working`."""
    with np.errstate(all="ignore"):
        x = x.astype(working) * np.array(scale, working)
        if mask is not None and mask.dtype != bool:
            x = x + mask.astype(working)
    return np.where(unmasked(x.shape, mask, causal), x, -np.inf)


def forward(x: Array, axis: tuple[int, ...], *, log: bool, masked: str = "nan") -> Array:
    """Return the softmax or the log-softmax. A fully masked row gives NaN, or probability 0 if `masked="zero"`."""
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(axis, keepdims=True)
        result = shifted - np.log(total) if log else np.exp(shifted) / total
    is_zeroed = (x == -np.inf).all(axis, keepdims=True) & (masked == "zero")
    return np.where(is_zeroed, -np.inf if log else 0, result)


def backward(y: Array, dy: Array, axis: tuple[int, ...], *, log: bool, keep: Array | bool = True) -> Array:
    """Return the gradient for the logits, given the forward result `y`. It is 0 where `keep` is False."""
    with np.errstate(all="ignore"):
        y, dy = y.astype(np.float64), dy.astype(np.float64)
        if log:
            return np.where(keep, dy - np.exp(y) * dy.sum(axis, keepdims=True), 0)
        return np.where(keep, y * (dy - (y * dy).sum(axis, keepdims=True, where=keep)), 0)
