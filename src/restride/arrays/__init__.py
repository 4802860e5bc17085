"""Other libraries' arrays, read without a copy and handed back in kind.

    facts, buffer = READERS[type(x)](x, aliased)

That is all that a call asks of an operand, and it takes a few hundred nanoseconds. See `buffer` for the two results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.arrays import dlpack, numpy_kind, torch_kind
from restride.arrays.buffer import Array, Buffer, Facts, Kind, on_device_error
from restride.arrays.numpy_kind import NUMPY, aligned, numpy_type
from restride.blocks import reach
from restride.dtypes import DType, as_dtype
from restride.errors import DTypeError, UnreadableError

__all__ = ["NUMPY", "READERS", "Array", "Buffer", "Facts", "Kind", "aligned", "as_numpy", "kind_of", "numpy_type"]

Reader = Callable[[Any, bool], tuple[Facts, Buffer]]
"""Its flag says that the array's own memory is needed. Otherwise one that does not hold its values is copied."""


class _Readers(dict[type, Reader]):
    """By type. `Tensor` adds its own, which its subclasses inherit."""

    def __missing__(self, of: type) -> Reader:
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        if tensor and issubclass(of, tensor):
            return self.setdefault(of, torch_kind.read if of is tensor else torch_kind.read_subclass)
        inherited = [self[base] for base in of.__mro__ if base in self and base is not np.ndarray]
        return inherited[0] if inherited else _read_through_numpy


READERS = _Readers({np.ndarray: numpy_kind.read})


def kind_of(example: Any) -> Kind:
    """The kind of array to hand to a caller who holds `example`. Its values are not needed."""
    if torch_kind.is_tensor(example):
        example = example.detach().new_empty(0)
    kind: Kind = NUMPY if example is None else READERS[type(example)](example, False)[0][0]
    return kind


def as_numpy(x: Any) -> tuple[Array, DType]:
    """An array of the host's as a NumPy array over the same memory, and its type. For looking at values."""
    (kind, held, shape, strides), buffer = READERS[type(x)](x, False)
    dtype = as_dtype(held)
    if kind is NUMPY:
        return buffer.owner, dtype
    if kind.device != "cpu":
        raise on_device_error(kind.device)
    steps = [stride * dtype.itemsize for stride in strides]
    memory = kind.bytes_of(buffer, 0, 0 if 0 in shape else reach(zip(shape, steps, strict=True))[1] + dtype.itemsize)
    return np.ndarray(shape, numpy_type(dtype), memory, 0, steps), dtype


def is_dask(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("dask.array"), "Array", ()))


def _read_through_numpy(source: Any, aliased: bool) -> tuple[Facts, Buffer]:
    return numpy_kind.read(_as_ndarray(source))


def _as_ndarray(source: Any) -> Array:
    if "numpy.ma" in sys.modules and isinstance(source, sys.modules["numpy.ma"].MaskedArray):
        raise DTypeError("A masked array would lose its mask. Pass x.filled(value) or x.data.")
    if isinstance(source, np.generic):  # a write to this copy would be lost
        return np.frombuffer(source.tobytes(), source.dtype).reshape(())
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    if is_dask(source):
        raise UnreadableError(
            "Only reorder, ascontiguous and softmax take a Dask array, and never as out=. Compute it first."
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
