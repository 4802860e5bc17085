"""The numbers of a call: scales, zero points, alpha, beta and the fill.

Which of them a call has, and how those that are arrays lie, is part of its key. What they hold is not, so a new scale
plans nothing. That is checked at every run, as it is put into the constants or into a buffer of the working type.

    values      these, by name, as a call gives them
    numbers     the same in a signature, which lists all that a problem can take
    required    the numbers that a run must be given. PARAMETERS are the four that may be arrays.
    constants   the bytes in which a kernel gets the fill, and each of SCALARS that is not an array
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
from restride.errors import DTypeError, Option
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
            value = value if type(value) is np.ndarray else as_parameter(value, name)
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
        self._dst, self._working = next(iter(problem.signature.outputs.values())).dtype, problem.working_type
        homes = {name: value.library.device for name, value in given.values.items() if value}
        device = (given.outputs or given.inputs)[0].library.device
        for name, home in homes.items():
            if home != device and (home != "cpu" or name in problem.varying_numbers):
                raise mixed_devices_error(device, f"{home} for {name}")
        self.resident = tuple(
            name for name, home in homes.items() if home != "cpu" and name not in problem.varying_numbers
        )
        self.arrays = problem.varying_numbers + self.resident  # the names of the values that the executable takes
        self._scalars = [(name, k) for k, name in enumerate(SCALARS, 1) if name in given.values.keys() - self.arrays]
        self._steps = [
            (name, step) for name, value in given.values.items() if value for step in self._of(name, value, converter)
        ]

    @property
    def range_checks(self) -> dict[str, RangeCheck]:
        return {name: step for name, step in self._steps if isinstance(step, RangeCheck)}

    @property
    def converts(self) -> bool:
        """Whether an array must be converted before it is used."""
        return any(not isinstance(step, RangeCheck) for _, step in self._steps)

    def bind(self, values: Values, buffers: tuple[Fields, ...]) -> tuple[bytes, tuple[Fields, ...]]:
        for name, step in self._steps:
            if not isinstance(step, RangeCheck):
                values[name] = step(values[name])
            elif (at := step.first_invalid(values[name])) >= 0:
                checked_scalar(element(values[name], step.dtype, at), name, self._dst, self._working)
        fields: list[Any] = [*self._defaults]
        for name, place in self._scalars:
            if type(value := values[name]) is tuple:  # the buffer of an array with one element
                value = element(value, self._working, 0)
            if name not in ANY_ORDINARY or not TINY < abs(value) < HUGE:
                value = checked_scalar(number(value, name), name, self._dst, self._working)
            fields[place] = value
        if "fill" in values:
            fields[0] = fill_bits(values["fill"], self._dst).to_bytes(FILL_BYTES, "little")
        for name in self.arrays:
            buffers += (values[name],)
        return CONSTANTS.pack(*fields), buffers

    def _of(self, name: str, value: Argument, converter: ConverterType) -> Iterator[Conversion | RangeCheck]:
        """Yield the steps for an array. Our own kernels convert it, since they keep subnormals in any mode.

        What lies on a GPU goes unchecked, since looking at it would mean waiting for it.
        """
        layout, library, _ = value
        if layout.dtype.family == "complex":
            raise DTypeError(Option(name), f" must be real, but it holds {layout.dtype}.")
        # A zero point is checked before rounding can make a whole number of it.
        checked = layout.dtype if name == "dst_zero_point" and layout.dtype == "f64" else self._working
        must_be_finite = name != "src_scale" or not has_nan(self._dst)
        for dtype in dict.fromkeys([checked, self._working]):
            if not (layout.dtype is dtype and layout.is_contiguous):
                yield converter(Argument(layout, library, True), dtype, library.device)
                layout = Layout._strided(layout.shape, dtype)
            if dtype is checked and library.device == "cpu" and must_be_finite:
                yield self._range_check(name, layout)

    def _range_check(self, name: str, layout: Layout) -> RangeCheck:
        is_whole = name == "dst_zero_point"
        least, greatest = integer_range(self._dst) if is_whole else (-sys.float_info.max, sys.float_info.max)
        return RangeCheck(layout.size, layout.dtype, least, greatest, whole=is_whole, nonzero=name == "dst_scale")
