"""Descriptions of the results that a call allocates. The Python path calls them, and `launches` translates them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from restride.arrays import ArrayLibrary
from restride.arrays.buffer import ADDRESS, Allocate, Fields
from restride.dtypes import DType
from restride.layout import Layout
from restride.support.lazy import lazy


@dataclass(frozen=True, eq=False)
class ArrayAllocator:
    """Allocates an array that has the shape and the strides of a layout with no gaps, and holds `dtype`."""

    library: ArrayLibrary
    layout: Layout
    dtype: DType

    @lazy
    def _allocate(self) -> Allocate:
        return self.library.allocator(self.layout.shape, self.layout.strides or (), self.dtype)

    def __call__(self) -> tuple[Any, tuple[Fields, ...]]:
        return self._allocate()


@dataclass(frozen=True, eq=False)
class TensorAllocator:
    """Allocates a `Tensor` for each of the `stored` layouts, in which all but the elements and the padding is zero.

    Those tensors are the outputs, unless there are `views`: layouts over the memory of the only stored tensor.
    """

    library: ArrayLibrary
    new_tensor: Callable[[Layout, ArrayLibrary, Any, Fields], Any]  # It takes the memory, and its buffer.
    stored: Sequence[Layout]
    views: Sequence[Layout] = ()
    wrap: Callable[..., Any] | None = None  # It makes the result from the stored tensors and the views.

    @property
    def tensors(self) -> list[tuple[int, Layout]]:
        """The layout of each tensor, with the number of the allocation that it lies in."""
        return [*enumerate(self.stored), *[(0, view) for view in self.views]]

    @property
    def outputs(self) -> list[tuple[int, Layout]]:
        return self.tensors[len(self.stored) :] if self.views else self.tensors

    @lazy
    def _sizes(self) -> list[tuple[int, bool]]:
        return [(layout.nbytes, has_gaps(layout)) for layout in self.stored]

    def __call__(self) -> tuple[Any, tuple[Fields, ...]]:
        library = self.library
        memory = [library.new_bytes(nbytes, zeroed=zeroed) for nbytes, zeroed in self._sizes]
        tensors = [self.new_tensor(layout, library, *memory[k]) for k, layout in self.tensors]
        buffers = [(memory[k][1][ADDRESS] + layout._origin_byte, *memory[k][1][1:]) for k, layout in self.outputs]
        return self.wrap(*tensors) if self.wrap else tensors[0], tuple(buffers)


Allocator = ArrayAllocator | TensorAllocator


def has_gaps(layout: Layout) -> bool:
    """Return whether a layout's buffer has any bits that belong to no element and no padding."""
    return not (layout.is_packed and layout.span * layout.dtype.bits == 8 * layout.nbytes)
