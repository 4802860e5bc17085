"""NumPy arrays, with ml_dtypes for the types that NumPy lacks."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from restride.arrays.buffer import Allocator, Array, Buffer, Fields, Shape
from restride.dtypes import DType
from restride.errors import LayoutError
from restride.pickling import reduced, restores
from restride.support.forks import unforked

ALIGNMENT = 64
_ALIGNED_FROM = 32 << 10  # bytes: aligning takes half a microsecond
_WRITABLE = 0x400  # among the flags. Asking `flags.writeable` makes some broadcast views warn.
_BYTE = np.dtype(np.uint8)
_ANYWHERE = sys.maxsize - 1  # NumPy keeps a view within its memory, so its bounds need no second check

# NumPy's C interface puts an array's address right after the object's header, and `id` is where that header lies.
# So `_ADDRESSES[id(array) >> 3]` is `array.ctypes.data`, at a twentieth of the cost.
_ADDRESSES = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))


def read(array: Array, aliased: bool = False) -> Fields:
    metadata = NUMPY, array.dtype, array.shape, array.strides
    return (
        _ADDRESSES[id(array) >> 3],
        1,
        _ANYWHERE,
        aliased and array.flags.num & _WRITABLE != 0,
        NUMPY,
        array,
        metadata,
    )


@functools.cache
def is_builtin(dtype: DType) -> bool:
    """Whether NumPy has this type without help."""
    return dtype.stored_as_bits.bits >= 8 and (dtype.family != "float" or dtype.name in ("f64", "f32", "f16"))


@functools.cache
def numpy_type(dtype: DType) -> np.dtype[Any]:
    if is_builtin(dtype):
        return np.dtype(dtype.long_name)
    with unforked:
        import ml_dtypes  # can take seconds, so only when one of its types is handed back

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.long_name))
    return found


def aligned(shape: Shape, dtype: np.dtype[Any] = _BYTE, steps: Shape | None = None, *, zeroed: bool = False) -> Array:
    """An array that starts on a cache line: row-major, or with these packed strides in bytes."""
    try:
        raw = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + ALIGNMENT, _BYTE)
        return np.ndarray(shape, dtype, raw, -_ADDRESSES[id(raw) >> 3] % ALIGNMENT, steps)
    except ValueError as error:
        raise LayoutError(f"No array of the shape {shape} can be made: {error}") from None


class NumPyLibrary:
    device = "cpu"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("numpy")

    def element_strides(self, shape: Shape, strides: Shape, dtype: DType) -> list[int]:
        itemsize = dtype.itemsize
        ragged = math.gcd(*strides) % itemsize and 0 not in shape
        if ragged and any(stride % itemsize and size > 1 for size, stride in zip(shape, strides, strict=True)):
            raise LayoutError(
                f"The array's strides, {strides} bytes, are not whole numbers of its {dtype} elements, as happens "
                "with a field of a packed record. Copy it first, with x.copy()."
            )
        return [stride * 8 // dtype.bits for stride in strides]

    def allocator(self, shape: Shape, strides: Shape, dtype: DType) -> Allocator:
        """The arrays start on a cache line if they are large enough to gain by it."""
        carrier = numpy_type(dtype)
        steps, nbytes = tuple([stride * carrier.itemsize for stride in strides]), math.prod(shape) * carrier.itemsize
        if nbytes >= _ALIGNED_FROM:
            new = functools.partial(aligned, shape, carrier, steps)
        elif not nbytes or np.empty(shape, carrier).strides == steps:
            new = functools.partial(np.empty, shape, carrier)
        else:
            new = functools.partial(np.ndarray, shape, carrier, None, 0, steps)

        def allocate() -> tuple[Array, tuple[Fields]]:
            array = new()
            return array, ((_ADDRESSES[id(array) >> 3], 1, _ANYWHERE, True, NUMPY, array, ()),)

        return allocate

    def new_bytes(self, count: int, *, zeroed: bool) -> tuple[Array, Fields]:
        memory = aligned((count,), zeroed=zeroed)
        return memory, (_ADDRESSES[id(memory) >> 3], 1, _ANYWHERE, True, NUMPY, memory, ())

    def bytes_of(self, buffer: Buffer, low: int, end: int) -> Array:
        data = buffer.address + low, not buffer.writable
        described = {"version": 3, "typestr": "|u1", "shape": (end - low,), "data": data}
        return np.asarray(SimpleNamespace(__array_interface__=described, owner=buffer.owner))

    def typed(self, memory: Array, dtype: DType, shape: Shape) -> Array:
        return memory.view(numpy_type(dtype)).reshape(shape)

    def place(self, owner: Any) -> None:
        """NumPy moves no memory that a view still points to."""

    def written(self, owner: Any) -> None:
        """NumPy keeps no record of writes."""


NUMPY = NumPyLibrary()
restores("numpy")(lambda: NUMPY)
