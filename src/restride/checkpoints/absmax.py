"""The absmax of a float tensor, computed at the speed of reading the tensor."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from restride.cpu.pool import get_threads
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.tensor import Tensor

_CHUNK_ELEMENTS = 1 << 18  # a chunk is read twice, and must stay in the cache between the two reads


def absmax(x: Tensor) -> float:
    """Return the largest magnitude in a tensor of floats, or NaN if the tensor holds a NaN.

    The elements are compared by their bit patterns. The largest signed integer is the largest positive float, and the
    largest unsigned integer is the most negative float, if there is one.
    """
    contiguous = x if x.layout.is_contiguous else reorder(x)
    signed = contiguous.view(f"s{x.dtype.bits}").data.reshape(-1)
    unsigned = contiguous.view(f"u{x.dtype.bits}").data.reshape(-1)
    magnitude_mask = np.iinfo(signed.dtype).max

    def absmax_bits(chunks: list[slice]) -> int:
        bits = 0
        for chunk in chunks:
            bits = max(bits, int(signed[chunk].max()), int(unsigned[chunk].max()) & magnitude_mask)
        return bits

    chunks = [slice(start, start + _CHUNK_ELEMENTS) for start in range(0, len(signed), _CHUNK_ELEMENTS)]
    threads = get_threads()
    with ThreadPoolExecutor(threads) as pool:
        bits = max(pool.map(absmax_bits, [chunks[thread::threads] for thread in range(threads)]))
    return float(ascontiguous(Tensor(np.array([bits], signed.dtype)).view(x.dtype), "f32")[0])
