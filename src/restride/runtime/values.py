"""The numbers of a call: scales, zero points, alpha, beta and the fill.

A call's cache key says which of these it has, and gives the layout of any that is an array. Their values are not in the
key, so a new scale needs no new plan. The values are checked on every run, as they are put into the constants or into
a buffer of the working type.

    values      the numbers that a call gives, by name
    numbers     all the numbers that a problem can take, as its signature lists them
    required    the numbers that a run must be given. PARAMETERS are the four that may be arrays.
    constants   the bytes in which a kernel gets the fill value, and each of SCALARS that is not an array
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from restride.arithmetic.constants import CONSTANTS, FILL_BYTES, SCALARS, with_fill
from restride.arrays import READERS, read_other
from restride.arrays.buffer import METADATA, Fields
from restride.arrays.scalars import element
from restride.cpu.entry_abi import HUGE, TINY
from restride.cpu.range_check import RangeCheck
from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError, Option
from restride.floats import has_nan, integer_range
from restride.layout import Layout
from restride.problem import Problem
from restride.runtime.operands import Argument, Arguments, mixed_devices_error
from restride.runtime.scalars import ANY_ORDINARY, as_parameter, checked_scalar, fill_bits, number

Values = dict[str, Any]
Conversion = Callable[[Fields], Fields]
ConverterType = Callable[[Argument, DType, str], Conversion]

PLAIN = (float, int, bool, np.float32, np.float64)


def read_values(values: Values) -> tuple[tuple[Any, ...], Values]:
    """Return the values' part of the cache key, and the values with a buffer in place of each array."""
    key: tuple[Any, ...] = ()
    numbers = values.copy()
    for name, value in values.items():
        metadata: Any = ()
        if type(value) not in PLAIN and name != "fill":
            # An array of rank 0 stays an array, since the entry point may read it as one. See `launches._scalars`.
            value = value if type(value) in READERS else as_parameter(value, name)
            if hasattr(value, "shape"):
                value = READERS.get(type(value), read_other)(value, False)
                metadata = value[METADATA]
            numbers[name] = value
        key += ((name, metadata),)
    return key, numbers


class Binder:
    """Turns one call's values into the constants and the further buffers that its executable takes."""

    def __init__(self, problem: Problem, given: Arguments, converter: ConverterType, fill: int) -> None:
        self._defaults = with_fill(fill)
        self._dst = next(iter(problem.signature.outputs.values())).dtype
        self._working = problem.working_type
        arrays = {name: value for name, value in given.values.items() if value}
        if unknown := given.values.keys() - {*SCALARS, "fill"}:
            raise TypeError(f"A call has no number named {min(unknown)}. Add it to SCALARS.")
        for name, array in arrays.items():
            if name not in problem.varying_numbers and array.layout.size != 1:
                raise LayoutError(Option(name), f" must be one number, but it has the shape {array.layout.shape}.")
        devices = {name: array.library.device for name, array in arrays.items()}
        call_device = (given.outputs or given.inputs)[0].library.device
        for name, device in devices.items():
            if device != call_device and (device != "cpu" or name in problem.varying_numbers):
                raise mixed_devices_error(call_device, f"{device} for {name}")
        # Single numbers that are in a GPU's memory are passed as arrays, since reading them would mean waiting.
        self.resident = tuple(
            name for name, device in devices.items() if device != "cpu" and name not in problem.varying_numbers
        )
        self.arrays = problem.varying_numbers + self.resident  # the names of the values that the executable takes
        self._scalars = [(name, k) for k, name in enumerate(SCALARS, 1) if name in given.values.keys() - self.arrays]
        self._steps = [
            (name, step) for name, array in arrays.items() for step in self._steps_for(name, array, converter)
        ]

    @property
    def range_checks(self) -> dict[str, RangeCheck]:
        return {name: step for name, step in self._steps if isinstance(step, RangeCheck)}

    @property
    def converts(self) -> bool:
        """Whether an array must be converted before it is used."""
        return any(not isinstance(step, RangeCheck) for _, step in self._steps)

    def bind(self, values: Values, buffers: tuple[Fields, ...]) -> tuple[bytes, tuple[Fields, ...]]:
        """Check and convert a call's values. Return the constants, and `buffers` followed by the values' arrays."""
        for name, step in self._steps:
            if not isinstance(step, RangeCheck):
                values[name] = step(values[name])
            elif (position := step.first_invalid(values[name])) >= 0:  # `checked_scalar` raises the error.
                checked_scalar(element(values[name], step.dtype, position), name, self._dst, self._working)
        fields: list[Any] = [*self._defaults]
        for name, field in self._scalars:
            value = values[name]
            if type(value) is tuple:  # the buffer of an array with one element
                value = element(value, self._working, 0)
            if name not in ANY_ORDINARY or not TINY < abs(value) < HUGE:
                value = checked_scalar(number(value, name), name, self._dst, self._working)
            fields[field] = value
        if "fill" in values:
            fields[0] = fill_bits(values["fill"], self._dst).to_bytes(FILL_BYTES, "little")
        for name in self.arrays:
            buffers += (values[name],)
        return CONSTANTS.pack(*fields), buffers

    def _steps_for(self, name: str, value: Argument, converter: ConverterType) -> Iterator[Conversion | RangeCheck]:
        """Yield the conversions and checks of an array. Our kernels convert it, since they never flush subnormals.

        An array on a GPU is not checked, since reading it would mean waiting for the device.
        """
        layout, library, _ = value
        if layout.dtype.family == "complex":
            raise DTypeError(Option(name), f" must be real, but it holds {layout.dtype}.")
        # A zero point is checked before rounding can make a whole number of it.
        checked = layout.dtype if name == "dst_zero_point" and layout.dtype == "f64" else self._working
        for dtype in dict.fromkeys([checked, self._working]):
            if not (layout.dtype is dtype and layout.is_contiguous):
                yield converter(Argument(layout, library, is_tensor=True), dtype, library.device)
                layout = Layout._strided(layout.shape, dtype)
            if dtype is checked and library.device == "cpu" and must_be_finite(name, self._dst):
                yield range_check_of(name, layout, self._dst)


def must_be_finite(name: str, dst: DType) -> bool:
    """Return whether a number must be finite. A source's scale need not be, if the result's type can show that."""
    return name != "src_scale" or not has_nan(dst)


def range_check_of(name: str, layout: Layout, dst: DType) -> RangeCheck:
    """Return the check of a dense array of scales or zero points that `must_be_finite`."""
    is_whole = name == "dst_zero_point"
    least, greatest = integer_range(dst) if is_whole else (-sys.float_info.max, sys.float_info.max)
    if name == "global_scale":
        least = 0
    is_divisor = name in ("dst_scale", "global_scale")
    return RangeCheck(layout.size, layout.dtype, least, greatest, whole=is_whole, nonzero=is_divisor)
