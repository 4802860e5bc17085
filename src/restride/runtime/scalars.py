"""Single numbers as callers give them, turned into Python's own and checked."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np

from restride.arrays import numpy_type
from restride.arrays.buffer import on_device_error
from restride.arrays.scalars import unwrapped
from restride.arrays.torch_tensors import is_tensor
from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError, Option
from restride.floats import encode, has_nan, integer_range, rounded
from restride.layout import Layout

# These numbers need no closer look if their magnitude is ordinary. See `entry_abi.TINY`.
ANY_ORDINARY = {"src_scale", "src_zero_point", "dst_scale", "beta", "alpha", "scale"}


def number(value: Any, name: str) -> complex:
    """A Python number from one of any library."""
    if isinstance(value := value if type(value) in (int, float) else unwrapped(value), (int, float, complex)):
        return value
    if is_tensor(value) and not value.shape:
        raise on_device_error(str(value.device))
    raise DTypeError(Option(name), f" must be one number, not {value!r}.")


def as_parameter(value: Any, name: str) -> Any:
    """A real Python number, or something with a shape."""
    if isinstance(value, (list, tuple)):
        with contextlib.suppress(ValueError):
            value = array if (array := np.array(value)).dtype.kind in "biuf" else value
    value = value if getattr(value, "shape", None) else unwrapped(value)
    if isinstance(value, np.generic) or not (hasattr(value, "shape") or isinstance(value, (int, float))):
        raise DTypeError(Option(name), f" must be a real number or an array of them, not {value!r}.")
    return value


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "shape", ()))


def checked_scalar(value: Any, name: str, dst: DType, working: DType) -> float:
    """A scale, a zero point, alpha or beta, for a call that computes in `working`."""
    finite, (least, greatest) = abs(value) < math.inf, integer_range(dst) if name == "dst_zero_point" else (0, 0)
    if name == "dst_scale" and not (finite and value):
        fault = f"holds {value}, and values are divided by it. Every scale must be finite and not 0"
    elif name == "global_scale" and not (finite and value > 0):
        fault = f"is {value}, and must be finite and above 0"
    elif name == "dst_zero_point" and not (least <= value <= greatest and value == int(value)):
        fault = f"holds {value}, which {dst} cannot. Give whole numbers from {least} to {greatest}"
    elif name != "src_scale" and not finite:
        fault = f"is {value}, and must be finite"
    elif not (finite or has_nan(dst)):
        fault = f"holds {value}, which a result of {dst.stored_as_bits} cannot show. Give finite scales"
    elif name != "dst_zero_point" and value and encode(value, working) is None:
        fault = f"is {value}, out of the range of {working}, in which this call computes"
    else:  # a large integer is rounded just once
        return float(rounded(value, working) if isinstance(value, int) and abs(value) > 1 << 24 else value)
    raise LayoutError(Option(name), f" {fault}.")


def value_of_bits(bits: int, dtype: DType) -> Any:
    """The Python number that an element with these bits stands for."""
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), numpy_type(dtype)).item()


def padding_bits(value: Any, layout: Layout) -> int:
    """The bits that a call with `fill=value` writes to the padding of `layout`."""
    return layout._fill if value is None else fill_bits(value, layout.dtype)


def fill_bits(value: Any, dtype: DType) -> int:
    """None stands for zero bits, which every type has, whether or not they mean 0."""
    bits = 0 if value is None else _encoded(fill := number(value, "A fill"), repr(fill), dtype)
    if bits is None:
        cause = f"The type {dtype} cannot hold the fill {value!r}."
        raise LayoutError(f"{cause} Give one of its values, or leave ", Option("fill="), " out for zero bits.")
    return bits


@functools.lru_cache(maxsize=256)
def _encoded(value: complex, spelling: str, dtype: DType) -> int | None:
    """The spelling tells apart what compares equal, as 0.0 and -0.0 do."""
    return encode(value, dtype)
