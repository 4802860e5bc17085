"""Finding the slots of a strided view that differ from an expected bit pattern, on the host or on a GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType

Mismatches = tuple[int, list[tuple[int, int]]]
"""The number of slots that differ, and for the first few of them, the flat index in the view and the bits."""


def scanner(memory: Any, dtype: DType, expected: int) -> Callable[[int, list[int], list[int], int], Mismatches]:
    """Return `scan(start, shape, strides, max_listed)`, which scans a view of these bytes. It counts in slots."""
    pattern = expected.to_bytes(dtype.itemsize, "little")
    is_on_host = isinstance(memory, np.ndarray)
    if dtype.bits < 8:  # Give each 4-bit slot a byte of its own.
        library = np if is_on_host else sys.modules["torch"]
        memory = library.stack([memory & 15, memory >> 4], -1).reshape(-1)
    if not is_on_host:
        return functools.partial(_scan_on_device, memory, pattern)
    slot_type = np.dtype(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else f"V{dtype.itemsize}")
    return functools.partial(_scan_on_host, memory.view(slot_type), np.frombuffer(pattern, slot_type)[0])


def _scan_on_host(
    slots: Array, pattern: Any, start: int, shape: list[int], strides: list[int], max_listed: int
) -> Mismatches:
    view = np.lib.stride_tricks.as_strided(slots[start:], shape, [stride * slots.itemsize for stride in strides])
    differs = (view != pattern).reshape(-1)
    count = int(np.count_nonzero(differs))
    listed = []
    index = -1
    for _ in range(min(count, max_listed)):  # `nonzero` would take eight bytes for every mismatch.
        index += 1 + int(differs[index + 1 :].argmax())
        listed.append((index, int.from_bytes(view.flat[index].tobytes(), "little")))
    return count, listed


def _scan_on_device(
    memory: Any, pattern: bytes, start: int, shape: list[int], strides: list[int], max_listed: int
) -> Mismatches:
    """Compare on the GPU, and copy only the count and the listed slots to the host."""
    size = len(pattern)
    view = memory[start * size :].as_strided([*shape, size], [*[stride * size for stride in strides], 1])
    differs = (view != memory.new_tensor(list(pattern))).any(-1).reshape(-1)
    count = int(differs.sum())
    indices = differs.nonzero()[:max_listed, 0].tolist() if count else []
    slots = [bytes(view[np.unravel_index(index, shape)].tolist()) for index in indices]
    return count, [(index, int.from_bytes(slot, "little")) for index, slot in zip(indices, slots, strict=True)]
