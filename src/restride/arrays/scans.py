"""Finding the slots of a strided window that do not hold some bits, on the host or on a GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType

Found = tuple[int, list[tuple[int, int]]]  # how many; and of the first few, the position in the window and the bits


def scanner(memory: Any, dtype: DType, expected: int) -> Callable[[int, list[int], list[int], int], Found]:
    """`scan(start, shape, strides, most)`, over these bytes."""
    wanted = expected.to_bytes(dtype.itemsize, "little")
    is_on_host = isinstance(memory, np.ndarray)
    if dtype.bits < 8:
        memory = (np if is_on_host else sys.modules["torch"]).stack([memory & 15, memory >> 4], -1).reshape(-1)
    if not is_on_host:
        return functools.partial(_on_device, memory, wanted)
    slot = np.dtype(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else f"V{dtype.itemsize}")
    return functools.partial(_on_host, memory.view(slot), np.frombuffer(wanted, slot)[0])


def _on_host(slots: Array, wanted: Any, start: int, shape: list[int], strides: list[int], most: int) -> Found:
    window = np.lib.stride_tricks.as_strided(slots[start:], shape, [stride * slots.itemsize for stride in strides])
    dirty, first, after = (window != wanted).reshape(-1), list[tuple[int, int]](), 0
    # One at a time, since listing them all would take eight bytes each.
    while len(first) < most and after < len(dirty) and dirty[at := after + int(dirty[after:].argmax())]:
        first.append((at, int.from_bytes(window.flat[at].tobytes(), "little")))
        after = at + 1
    return int(np.count_nonzero(dirty)), first


def _on_device(memory: Any, wanted: bytes, start: int, shape: list[int], strides: list[int], most: int) -> Found:
    """Only the count and the first few come to the host."""
    size = len(wanted)
    window = memory[start * size :].as_strided([*shape, size], [*[stride * size for stride in strides], 1])
    dirty = (window != memory.new_tensor(list(wanted))).any(-1).reshape(-1)
    count = int(dirty.sum())
    first = dirty.nonzero()[:most, 0].tolist() if count else []
    return count, [(at, int.from_bytes(bytes(window[np.unravel_index(at, shape)].tolist()), "little")) for at in first]
