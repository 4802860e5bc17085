"""A packed tensor whose storage is a Dask array.

Storage has an axis for each block. Only a dim's outermost block is ever cut, so that each chunk of storage is a whole
packed tensor of its own, with the same inner blocks and fewer outer ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from restride import arrays
from restride.arrays import Array, numpy_type
from restride.blocks import Block, ceil_div
from restride.dtypes import as_dtype
from restride.errors import DTypeError, LayoutError, UnreadableError
from restride.layout import Layout
from restride.pickling import reduced, restores
from restride.tensor import Tensor


def is_lazy(x: Any) -> bool:
    return isinstance(x, DaskTensor) or arrays.is_dask(x)


class Storage:
    """How a layout's storage is cut. For a 4-bit type, its last axis counts bytes."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._digits = layout, layout._storage_order
        self.per_slot = 2 if layout.dtype.bits < 8 else 1
        splits_bytes = self.per_slot > 1 and (not self._digits or self._digits[-1].size % 2)
        if layout != layout.packed() or splits_bytes:
            raise LayoutError(
                f"A Dask array cannot be cut into chunks of {layout}. That takes a packed layout with no offset and no "
                "negative stride, whose rows are whole bytes. Reorder each chunk by itself, with map_blocks."
            )
        if layout._trailing_padding:
            raise LayoutError(
                f"{layout} ends in trailing padding, which the chunks of a Dask array cannot hold. Compute the array "
                "first, and then reorder it."
            )
        # For each axis of the storage: its dim if it is the outermost block, and otherwise a label of its own.
        self.labels = [
            dim if level == len(layout.written_blocks[dim]) - 1 else layout.ndim + axis
            for axis, (dim, level, _, _) in enumerate(self._digits)
        ]
        self.shape = self._in_slots([digit.size for digit in self._digits])
        self.carrier = np.dtype(np.uint8) if self.per_slot > 1 else numpy_type(layout.dtype)
        self.grains = [  # indices for each step of a dim's axis
            size * (self.per_slot if dim == self.labels[-1] else 1) for dim, size in enumerate(layout.block_shape)
        ]

    def _in_slots(self, sizes: list[int]) -> tuple[int, ...]:
        return (*sizes[:-1], sizes[-1] // self.per_slot) if sizes else ()

    def steps(self, dim: int, size: int) -> int:
        """Along a dim's axis, in a chunk of this size. A dim that is not cut has all of its padding."""
        whole = size == self.layout.shape[dim]
        return self.shape[self.labels.index(dim)] if whole else ceil_div(size, self.grains[dim])

    def of_chunk(self, shape: Sequence[int]) -> tuple[Layout, tuple[int, ...]]:
        """The layout of a chunk of this logical shape, and the shape of its storage."""
        slots = [self.steps(k, shape[k]) if k < len(shape) else n for k, n in zip(self.labels, self.shape, strict=True)]
        sizes = [*slots[:-1], *[last * self.per_slot for last in slots[-1:]]]
        blocks = [list(dim) for dim in self.layout.written_blocks]
        for axis, (dim, level, _, _) in enumerate(self._digits):
            blocks[dim][level] = Block(sizes[axis], math.prod(sizes[axis + 1 :]))
        dims = [tuple(dim) for dim in blocks]
        return Layout._assemble(shape, self.layout.dtype, dims, None, fill=self.layout._fill), tuple(slots)


@restores("dask tensor")
class DaskTensor(Tensor):
    """Its `data` and `unpack()` are Dask arrays. It has no memory, so nothing can be written to it."""

    __slots__ = ("_chunks", "_storage")

    def __init__(self, buffer: Any, layout: Layout | None = None, *, exact: bool | None = None) -> None:
        if any(map(math.isnan, buffer.shape)):
            raise LayoutError("The Dask array's shape is not known. Call x.compute_chunk_sizes() first.")
        self._layout = Layout(buffer.shape, dtype=as_dtype(buffer.dtype).stored_as_bytes) if layout is None else layout
        if not isinstance(self._layout, Layout):
            raise DTypeError(f"The layout must be a Layout, not {layout!r}. Make one with Layout(shape, format).")
        self._storage = storage = Storage(self._layout)
        if buffer.dtype != storage.carrier or buffer.size != math.prod(storage.shape):
            raise LayoutError(
                f"The storage of {layout} is {storage.shape} of {storage.carrier}, but the Dask array is "
                f"{buffer.shape} of {buffer.dtype}."
            )
        inner = {axis: -1 for axis, label in enumerate(storage.labels) if label >= self._layout.ndim}
        self._chunks = buffer.reshape(storage.shape).rechunk(inner)

    @property
    def data(self) -> Any:
        if self._storage.per_slot == 1:
            return self._chunks
        return self._chunks.reshape(-1) if self._chunks.size else np.zeros_like(self._chunks, shape=(0,))

    def unpack(self) -> Any:
        import dask.array

        storage, dims = self._storage, range(self._layout.ndim)
        if storage.labels == list(dims) and storage.per_slot == 1:
            return self._chunks[tuple(map(slice, self.shape))]
        padded = dask.array.blockwise(
            functools.partial(_unpacked, storage), dims, self._chunks, storage.labels, concatenate=True,
            adjust_chunks={dim: grain.__mul__ for dim, grain in enumerate(storage.grains)},
            meta=np.empty((0,) * len(dims), numpy_type(self.dtype)), token="restride-unpack",
        )  # fmt: skip
        return padded[tuple(map(slice, self.shape))]

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("dask tensor", self._chunks, self._layout)

    def __getattr__(self, name: str) -> NoReturn:
        """Reached by whatever looks for an eager tensor's memory."""
        if name in Tensor.__slots__:
            raise UnreadableError(
                "This Tensor is lazy, and has no memory to read or write. Use its .data or .unpack(), which are Dask "
                "arrays, or compute it: restride.Tensor(t.data.compute(), t.layout)."
            )
        raise AttributeError(name)


def _unpacked(storage: Storage, chunk: Array) -> Any:
    """With its padding, which is sliced off afterwards."""
    shape = [chunk.shape[storage.labels.index(dim)] * grain for dim, grain in enumerate(storage.grains)]
    return Tensor(np.ascontiguousarray(chunk), storage.of_chunk(shape)[0]).unpack()
