"""Single numbers as callers give them, turned into Python's own and checked."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import struct
from typing import Any

import numpy as np

from restride.arrays import READERS, read_other
from restride.arrays.buffer import ADDRESS, KIND, Fields, check_within, on_device_error
from restride.arrays.torch_kind import is_tensor
from restride.arrays.tracing import untraced
from restride.dtypes import DType, as_dtype
from restride.errors import DTypeError, LayoutError, Option
from restride.floats import FORMATS, encode, integer_range
from restride.runtime.operands import operand


def number(value: Any, name: str) -> complex:
    """A Python number from one of any library."""
    if type(value) is float or type(value) is int:
        return value
    if is_tensor(value := _unwrapped(value)) and not value.shape:
        raise on_device_error(operand(value).kind.device)
    if not isinstance(value, int | float | complex):
        raise DTypeError(Option(name), f" must be one number, not {value!r}.")
    return value


def as_parameter(value: Any, name: str) -> Any:
    """A real Python number, or something with a shape."""
    if isinstance(value, (list, tuple)):
        with contextlib.suppress(ValueError):
            value = array if (array := np.array(value)).dtype.kind in "biuf" else value
    value = value if getattr(value, "shape", None) else _unwrapped(value)
    if isinstance(value, np.generic) or not (hasattr(value, "shape") or isinstance(value, (int, float))):
        raise DTypeError(Option(name), f" must be a real number or an array of them, not {value!r}.")
    return value


@untraced
def _unwrapped(value: Any) -> Any:
    """The number in an array of rank 0. All else stays as it is, and so does one that is on a GPU."""
    if getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    if isinstance(value, np.generic) and (found := value.item()):
        return found
    buffer = READERS.get(type(value), read_other)(value, False)
    if buffer[KIND].device != "cpu":
        return value
    check_within(buffer, 0, value.itemsize)
    return value.item() or (
        element(buffer, of, 0) if (of := as_dtype(value.dtype)) in ("f32", "bf16") else value.item()
    )


def element(buffer: Fields, dtype: DType, at: int) -> float:
    """A float in the host's memory. A subnormal stays one, even if this thread was told to flush those."""
    check_within(buffer, 0, (at + 1) * dtype.itemsize)
    raw = ctypes.string_at(buffer[ADDRESS] + at * dtype.itemsize, dtype.itemsize)
    value: float = struct.unpack("d" if dtype.bits == 64 else "f", raw.rjust(4, b"\0"))[0]
    sign, magnitude = divmod(int.from_bytes(raw, "little"), FORMATS[dtype.name].sign)
    return value or math.copysign(magnitude and FORMATS[dtype.name].value(magnitude), -sign)


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "shape", ()))


def checked_scalar(value: Any, name: str, dst: DType, working: DType) -> float:
    """A scale, a zero point, alpha or beta, for a call that computes in `working`."""
    finite = abs(value) < math.inf
    if name == "dst_scale" and not (finite and value):
        raise LayoutError(
            Option(name), f" holds {value}, and values are divided by it. Every scale must be finite and not 0."
        )
    if name == "dst_zero_point":
        least, greatest = integer_range(dst)
        if not (least <= value <= greatest and value == int(value)):
            raise LayoutError(
                Option(name), f" holds {value}, which {dst} cannot. Give whole numbers from {least} to {greatest}."
            )
    elif name != "src_scale" and not finite:
        raise LayoutError(Option(name), f" is {value}, and must be finite.")
    elif value and encode(value, working) is None:
        raise LayoutError(Option(name), f" is {value}, out of the range of {working}, in which this call computes.")
    return float(value)


def fill_bits(value: Any, dtype: DType) -> int:
    """None stands for zero bits, which every type has, whether or not they mean 0."""
    if value is None:
        return 0
    bits = _encoded(fill := number(value, "A fill"), repr(fill), dtype)
    if bits is None:
        raise LayoutError(
            f"The type {dtype} cannot hold the fill {value!r}. Give one of its values, or leave ",
            Option("fill="),
            " out for zero bits.",
        )
    return bits


@functools.lru_cache(maxsize=256)
def _encoded(value: complex, spelling: str, dtype: DType) -> int | None:
    """The spelling tells apart what compares equal, as 0.0 and -0.0 do."""
    return encode(value, dtype)
