"""Single numbers, read out of arrays. A subnormal stays one, even if this thread was told to flush those."""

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
    """The Python number in an array of rank 0. All else stays as it is, and so does such an array on a GPU."""
    if getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    if isinstance(value, np.generic) and (found := value.item()):
        return found
    buffer = READERS.get(type(value), read_other)(value, False)
    if buffer[LIBRARY].device != "cpu":
        return value
    check_within(buffer, 0, value.itemsize)
    found = value.item()
    return found if found or (dtype := as_dtype(value.dtype)) not in ("f32", "bf16") else element(buffer, dtype, 0)


def element(buffer: Fields, dtype: DType, at: int) -> float:
    """Of a dense array of f64, f32 or bf16 in the host's memory."""
    check_within(buffer, 0, (at + 1) * dtype.itemsize)
    raw = ctypes.string_at(buffer[ADDRESS] + at * dtype.itemsize, dtype.itemsize)
    value: float = struct.unpack("d" if dtype.bits == 64 else "f", raw.rjust(4, b"\0"))[0]
    sign, magnitude = divmod(int.from_bytes(raw, "little"), FORMATS[dtype.name].sign_bit)
    return value or math.copysign(magnitude and FORMATS[dtype.name].value(magnitude), -sign)
