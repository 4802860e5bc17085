"""Reading single numbers out of arrays. Subnormals are preserved, even if the thread flushes them to zero."""

from __future__ import annotations

import ctypes
import math
import struct
from typing import Any

import numpy as np

from restride.arrays import READERS, read_other
from restride.arrays.buffer import ADDRESS, LIBRARY, Fields, check_within
from restride.arrays.tracing import untraced
from restride.dtypes import DType, as_dtype
from restride.floats import FORMATS


@untraced
def unwrapped(value: Any) -> Any:
    """Return the Python number in a host array of rank 0. Any other value is returned unchanged."""
    if getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    if isinstance(value, np.generic) and (number := value.item()):
        return number
    buffer = READERS.get(type(value), read_other)(value, False)
    if buffer[LIBRARY].device != "cpu":
        return value
    check_within(buffer, 0, value.itemsize)
    if number := value.item():
        return number
    dtype = as_dtype(value.dtype)
    may_be_flushed = dtype in ("f32", "bf16")
    return element(buffer, dtype, 0) if may_be_flushed else number


def element(buffer: Fields, dtype: DType, index: int) -> float:
    """Return one element of a dense array of f64, f32 or bf16 in host memory."""
    check_within(buffer, 0, (index + 1) * dtype.itemsize)
    raw = ctypes.string_at(buffer[ADDRESS] + index * dtype.itemsize, dtype.itemsize)
    value: float = struct.unpack("d" if dtype.bits == 64 else "f", raw.rjust(4, b"\0"))[0]
    if value:
        return value
    # The conversion may have flushed a subnormal, so decode the bits without the CPU's help.
    format = FORMATS[dtype.name]
    sign, magnitude = divmod(int.from_bytes(raw, "little"), format.sign_bit)
    return math.copysign(format.value(magnitude) if magnitude else 0, -sign)
