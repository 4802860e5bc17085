"""Checking that an integer type holds every value of a tensor exactly."""

from __future__ import annotations

import numpy as np

from restride.arrays import NUMPY, Array, numpy_type
from restride.arrays.buffer import Buffer, Fields, check_within
from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError
from restride.floats import can_represent, integer_range
from restride.layout import Layout
from restride.problem.base import check_convertible
from restride.runtime.cache import cached
from restride.runtime.operands import Argument
from restride.runtime.prepared import Converter

_CHUNK = 1 << 15  # elements, so that the second and third scans of a chunk read the cache


def may_be_inexact(source: Argument, dtype: DType) -> bool:
    """Return whether the values need checking. Raise an error if they do but are on a GPU, since a read would wait."""
    src = source.layout.dtype.stored_as_bits
    check_convertible(src, dtype)
    if not dtype.is_integer or can_represent(dtype.stored_as_bits, src) or not source.layout.size:
        return False
    if source.library.device != "cpu":
        raise DTypeError(
            f"{dtype.long_name} does not hold every {src.long_name}, and values on {source.library.device} are not "
            f"inspected. To round and clamp them, use restride.reorder(x, dtype='{dtype}').data."
        )
    return True


def checked_exact(source: Argument, dtype: DType, buffer: Fields) -> Fields:
    """Return the buffer, after checking that the type holds each of its values."""
    values = _values(buffer, source)
    least, greatest = integer_range(dtype)
    has_fractions = source.layout.dtype.family == "float"
    if values.dtype.itemsize < 4 and (has_fractions or values.dtype.kind == "V"):  # NumPy scans these types slowly.
        scanned = np.dtype(np.float32)
    else:
        scanned = values.dtype
    chunks = np.nditer(values, ["external_loop", "buffered"], op_dtypes=[scanned], buffersize=_CHUNK)
    for chunk in chunks if values.size > _CHUNK else [values.astype(scanned, copy=False)]:
        assert isinstance(chunk, np.ndarray)
        wrong = [value for value in (chunk.min().item(), chunk.max().item()) if not least <= value <= greatest]
        if has_fractions and not wrong:
            wrong = chunk[np.trunc(chunk) != chunk][:1].tolist()
        if wrong:
            raise LayoutError(
                f"The array holds {wrong[0]}, which {dtype.long_name} cannot represent. To round to nearest and clamp, "
                f"use restride.reorder(x, dtype='{dtype}').unpack(). To truncate, add rounding='trunc' there."
            )
    return buffer


def _values(buffer: Fields, source: Argument) -> Array:
    """View the elements as a NumPy array. They are copied first if strides cannot describe them."""
    layout = source.layout
    if layout.strides is None or layout.dtype.bits < 8:
        buffer = cached(Converter, source, layout.dtype, "cpu")(buffer)
        layout = Layout._strided(layout.shape, layout.dtype.stored_as_bytes)
    low, end = layout._byte_range
    check_within(buffer, low, end)
    memory = NUMPY.bytes_of(Buffer._make(buffer), low, end)
    strides = [stride * layout.dtype.itemsize for stride in layout.strides or ()]
    return np.ndarray(layout.shape, numpy_type(layout.dtype), memory, -low, strides)
