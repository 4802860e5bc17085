"""The largest magnitude in a tensor of floats, at the speed of reading it."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from restride.cpu.pool import get_threads
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.tensor import Tensor

_CHUNK = 1 << 18  # elements that stay in the cache from one look at them to the next


def peak_of(x: Tensor) -> float:
    """From the bits. As signed integers the largest is the largest float, and as unsigned ones the least."""
    plain = x if x.layout.is_contiguous else reorder(x)
    signed, unsigned = (plain.view(f"{sign}{x.dtype.bits}").data.reshape(-1) for sign in "su")
    top, chunks = np.iinfo(signed.dtype).max, [slice(at, at + _CHUNK) for at in range(0, len(signed), _CHUNK)]

    def largest_in(share: list[slice]) -> int:
        return max((max(int(signed[chunk].max()), int(unsigned[chunk].max()) & top) for chunk in share), default=0)

    with ThreadPoolExecutor(threads := get_threads()) as pool:
        bits = max(pool.map(largest_in, [chunks[k::threads] for k in range(threads)]))
    return float(ascontiguous(Tensor(np.array([bits], signed.dtype)).view(x.dtype), "f32")[0])
