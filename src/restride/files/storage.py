"""The storage array of a layout: the plain array that a file holds, and that other libraries see."""

from __future__ import annotations

from typing import Any

from restride.arrays import Array
from restride.dtypes import DTYPES, DType
from restride.layout import Layout
from restride.ops.reorder import reorder
from restride.tensor import Tensor


def storage_type_and_shape(layout: Layout) -> tuple[DType, tuple[int, ...]]:
    """Return the type and shape of the storage array. It is flat for a 4-bit type, or if slot 0 is not the lowest."""
    if layout.dtype.bits < 8:
        return DTYPES["u8"], (layout.nbytes,)
    if layout.lowest and layout.span:
        return layout.dtype, (layout._slot_count,)
    return layout.dtype, layout.storage_shape


def is_plain(layout: Layout) -> bool:
    """Return whether the storage array is the tensor itself, in row-major order."""
    return layout.is_contiguous and not layout.lowest and layout.storage_shape == layout.shape


def squeezed(shape: tuple[int, ...]) -> list[int]:
    """Return `shape` without its dimensions of size 1."""
    return [size for size in shape if size != 1]


def packed_bytes(x: Any) -> Array:
    """Return the bytes of an array or a tensor in row-major order, without a copy if it is already in that order."""
    tensor = x if isinstance(x, Tensor) else Tensor(x)
    if not tensor.layout.is_contiguous or tensor.layout.offset:
        tensor = reorder(tensor)
    memory: Array = tensor._memory
    return memory[: tensor.dtype.nbytes(tensor.layout.size)]
