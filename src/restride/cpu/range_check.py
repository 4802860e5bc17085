"""Checking an array of scales or zero points, in one pass of emitted code."""

from __future__ import annotations

import math

from restride.arrays.buffer import Fields
from restride.cpu.abi import ValueRange, bits_of_f64, packed
from restride.cpu.builtins import builtin
from restride.dtypes import DType


class RangeCheck:
    """Checks the values of a dense array of `size` f32 or f64 elements."""

    def __init__(self, size: int, dtype: DType, least: float, greatest: float, *, whole: bool, nonzero: bool) -> None:
        upper = float(greatest)
        if upper > greatest:  # The limit of a 64-bit integer type rounds up as a float.
            upper = math.nextafter(upper, 0)
        self.dtype = dtype
        self.rule = ValueRange(size, dtype.bits, bits_of_f64(least), bits_of_f64(upper), int(whole), int(nonzero))

    def first_invalid(self, buffer: Fields) -> int:
        """Return the position of the first value that is not allowed, or -1.

        If the buffer is too short, nothing is read, and the result is the last position.
        """
        position: int = builtin("range_check")(packed(self.rule), buffer)
        return position
