"""Other libraries' arrays, read without a copy and handed back in kind.

Each type of array has a reader, which takes a few hundred nanoseconds and gives a `Buffer`'s fields.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.arrays import dlpack, numpy_arrays, torch_tensors
from restride.arrays.buffer import Array, ArrayLibrary, Buffer, Fields, Metadata, on_device_error
from restride.arrays.numpy_arrays import NUMPY, aligned, numpy_type
from restride.blocks import offset_range
from restride.dtypes import DType, as_dtype
from restride.errors import DTypeError, UnreadableError

__all__ = [
    "NUMPY",
    "READERS",
    "Array",
    "ArrayLibrary",
    "Buffer",
    "Metadata",
    "aligned",
    "as_numpy",
    "library_of",
    "numpy_type",
    "read",
]

Reader = Callable[[Any, bool], Fields]
"""Its flag says that the array's own memory is needed. Otherwise one that does not hold its values is copied."""


READERS: dict[type, Reader] = {np.ndarray: numpy_arrays.read}
"""By type. `Tensor` adds its own, and torch's are added as they are met."""


def read(x: Any, aliased: bool = False) -> Buffer:
    return Buffer._make(READERS.get(type(x), read_other)(x, aliased))


def read_other(x: Any, aliased: bool) -> Fields:
    """For a type that has no reader yet. What is neither torch's nor ours is seen through NumPy."""
    if torch_tensors.is_tensor(x):
        return READERS.setdefault(type(x), torch_tensors.reader(type(x)))(x, aliased)
    inherited = [READERS[base] for base in type(x).__mro__ if base in READERS and base is not np.ndarray]
    return inherited[0](x, aliased) if inherited else numpy_arrays.read(_as_ndarray(x), aliased)


def library_of(example: Any) -> ArrayLibrary:
    """The kind of array to hand to a caller who holds `example`. Its values are not needed."""
    if torch_tensors.is_tensor(example):
        example = example.detach().new_empty(0)
    library: ArrayLibrary = NUMPY if example is None else read(example).metadata[0]
    return library


def as_numpy(x: Any) -> tuple[Array, DType]:
    """An array of the host's as a NumPy array over the same memory, and its type. For looking at values."""
    library, held, shape, strides = (buffer := read(x)).metadata
    dtype = as_dtype(held)
    if library is NUMPY:
        return buffer.owner, dtype
    if library.device != "cpu":
        raise on_device_error(library.device)
    steps = [stride * dtype.itemsize for stride in strides]
    memory = library.bytes_of(
        buffer, 0, 0 if 0 in shape else offset_range(zip(shape, steps, strict=True))[1] + dtype.itemsize
    )
    return np.ndarray(shape, numpy_type(dtype), memory, 0, steps), dtype


def is_dask(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("dask.array"), "Array", ()))


def _as_ndarray(source: Any) -> Array:
    if "numpy.ma" in sys.modules and isinstance(source, sys.modules["numpy.ma"].MaskedArray):
        raise DTypeError("A masked array would lose its mask. Pass x.filled(value) or x.data.")
    if isinstance(source, np.ndarray | np.generic):
        return np.asarray(source)
    if is_dask(source):
        raise UnreadableError(
            "Only reorder, ascontiguous, softmax and quantising take a Dask array, and never as out=. Compute it first."
        )
    if hasattr(source, "__dlpack__"):
        return dlpack.imported(source)
    try:
        return np.asarray(memoryview(source))
    except (TypeError, ValueError) as error:
        raise DTypeError(
            f"A {type(source).__name__} has no memory that restride can see ({error}). "
            "Give a NumPy array, a torch tensor or an object with a buffer or DLPack."
        ) from None
