"""Checking an array of scales or zero points, in one pass of emitted code."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable

from restride.arrays.buffer import Fields
from restride.cpu.abi import ValueRange
from restride.cpu.builtins import builtin
from restride.dtypes import DType


def range_checker(
    size: int, dtype: DType, least: float, greatest: float, *, whole: bool, nonzero: bool
) -> Callable[[Fields], int]:
    """Takes a buffer of so many f32 or f64, and gives the position of the first that is not allowed, or -1.

    If the buffer is too short, it reads nothing and gives the last position.
    """
    top = float(greatest) if float(greatest) <= greatest else math.nextafter(greatest, 0)
    return functools.partial(
        builtin("range_check"), struct.pack("qqddqq", *ValueRange(size, dtype.bits, least, top, whole, nonzero))
    )
