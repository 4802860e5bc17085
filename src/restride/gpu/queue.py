"""Queueing kernels on the current stream of a GPU, without waiting for them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.arrays.buffer import check_aligned
from restride.gpu.compiler import Device, Launcher
from restride.gpu.emit.kernels import TritonKernel
from restride.gpu.plan.grids import MAX_ACCESS_BYTES
from restride.ir.passes import TEMPORARY

_MAX_ALIGNMENT_PATTERNS = 64  # A call with many arrays could otherwise collect any number of them.


class KernelCall(NamedTuple):
    """A kernel, and where its arguments come from. `KernelParameters` explains `arrays` and `words`."""

    kernel: TritonKernel
    arrays: list[int]
    words: list[int]
    sizes: slice  # of the call's sizes: the number of programs, and then the kernel's numbers


_LoadedCall = tuple[Launcher, list[int], list[int], slice]  # a `KernelCall` whose kernel is on the device


class KernelQueue:
    """The kernels of a call on one device. They hold none of the call's sizes, so they serve a whole class of shapes.

    `item_sizes` has the bytes of an element of each array that a kernel accesses.
    """

    def __init__(self, device: Device, calls: Sequence[KernelCall], item_sizes: Mapping[int, int]) -> None:
        self._device = device
        self._calls = calls
        self._item_sizes = item_sizes
        self._loaded: dict[tuple[int, ...], list[_LoadedCall]] = {}

    def run(self, sizes: Sequence[int], addresses: Sequence[int], constants: Sequence[int]) -> None:
        """Queue the kernels. The first of `sizes` is the bytes of scratch memory, and `constants` are words."""
        device = self._device
        if not device.is_current():
            with device.entered():
                self.run(sizes, addresses, constants)
            return
        is_aligned = math.gcd(MAX_ACCESS_BYTES, *addresses) == MAX_ACCESS_BYTES
        alignments = () if is_aligned else tuple([math.gcd(MAX_ACCESS_BYTES, address) for address in addresses])
        launches = self._loaded.get(alignments) or self._load(alignments, len(addresses))
        if sizes[0]:
            scratch = device.scratch(sizes[0])
            addresses = [*addresses, scratch.data_ptr()]
        stream = device.stream()
        address_of = addresses.__getitem__
        word_at = constants.__getitem__
        for launcher, arrays, words, part in launches:
            programs, *numbers = sizes[part]
            launcher(programs, stream, *map(address_of, arrays), *map(word_at, words), *numbers)

    def _load(self, alignments: tuple[int, ...], array_count: int) -> list[_LoadedCall]:
        """Check the arrays' alignments, and load the kernels for them. With no `alignments`, all are fully aligned."""
        by_array = dict(enumerate(alignments))
        for array, item_size in self._item_sizes.items():
            check_aligned(by_array.get(array, MAX_ACCESS_BYTES), item_size)
        launches = []
        for kernel, arrays, words, part in self._calls:
            aligned = kernel.specialised([by_array.get(array, MAX_ACCESS_BYTES) for array in arrays])
            positions = [array_count if array == TEMPORARY else array for array in arrays]  # `run` appends the scratch.
            launches.append((self._device.launcher(aligned), positions, words, part))
        if len(self._loaded) >= _MAX_ALIGNMENT_PATTERNS:
            self._loaded.clear()
        self._loaded[alignments] = launches
        return launches
