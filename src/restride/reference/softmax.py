"""Softmax and its gradients by the textbook, in float64."""

from __future__ import annotations

import numpy as np

from restride.arrays import Array


def unmasked(shape: tuple[int, ...], mask: Array | None, causal: object) -> Array:
    """Whether each logit is left in by a mask of bools and by the diagonal."""
    keep = np.ones(shape, bool) if mask is None or mask.dtype != bool else np.broadcast_to(mask, shape)
    if not causal:
        return keep
    queries, keys = shape[-2:]
    return np.asarray(keep & np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, bool))


def logits(x: Array, working: str, scale: float = 1, mask: Array | None = None, causal: object = False) -> Array:
    """What the softmax is taken of. The product and the sum are each rounded to the NumPy type `working`."""
    with np.errstate(all="ignore"):
        x = x.astype(working) * np.array(scale, working)
        x = x if mask is None or mask.dtype == bool else x + mask.astype(working)
    return np.where(unmasked(x.shape, mask, causal), x, -np.inf)


def forward(x: Array, axis: tuple[int, ...], *, log: bool, masked: str = "nan") -> Array:
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(axis, keepdims=True)
        result = shifted - np.log(total) if log else np.exp(shifted) / total
    all_masked = (x == -np.inf).all(axis, keepdims=True) & (masked == "zero")
    return np.where(all_masked, -np.inf if log else 0, result)


def backward(y: Array, dy: Array, axis: tuple[int, ...], *, log: bool, keep: Array | bool = True) -> Array:
    with np.errstate(all="ignore"):
        y, dy = y.astype(np.float64), dy.astype(np.float64)
        if log:
            return np.where(keep, dy - np.exp(y) * dy.sum(axis, keepdims=True), 0)
        return np.where(keep, y * (dy - (y * dy).sum(axis, keepdims=True, where=keep)), 0)
