"""The prepared call: all that can be decided about a call before its memory and its numbers are seen."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from restride.arithmetic.constants import CONSTANTS, NO_CONSTANTS, with_fill
from restride.arithmetic.transfer import transfer_of
from restride.arrays import read
from restride.arrays.buffer import Allocator, Buffer, Fields, check_within
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import LayoutError
from restride.layout import Layout
from restride.layout.overlap import share_memory
from restride.problem import PaddingProblem, Problem, ReorderProblem
from restride.runtime.backends import Executable, executable_on
from restride.runtime.cache import ENTRY_BYTES, cached
from restride.runtime.operands import Given, Operand
from restride.runtime.values import Binder, Values

Buffers = tuple[Fields, ...]
Run = Callable[[Buffers, Values | None], Any]  # takes the buffers of the outputs that were given, and of the inputs


class Prepared:
    """A problem, its executable, and what a run needs besides.

    `allocator` makes the first output, if that was not given. `planned` is an executable that is already at hand.
    Otherwise one is made for this call alone: that costs less than finding it by its problem would save.

    A problem's layouts start at their elements of index 0. Where one is another view of an operand, `shifts` has the
    bytes from each operand's address to that element: for a flip of 5 f32, that of the source is 16.

    `fill` has the bits that the padding gets if the call gives no fill. A problem's layouts do not carry them.
    """

    def __init__(
        self,
        problem: Problem,
        given: Given,
        allocator: Allocator | None = None,
        planned: Executable | None = None,
        shifts: tuple[int, ...] = (),
        fill: int = 0,
    ) -> None:
        binder = Binder(problem, given, Converter, fill) if given.values else None
        constants = CONSTANTS.pack(*with_fill(fill)) if fill else NO_CONSTANTS
        self.problem, self._device, self._resident = problem, given.device, binder.resident if binder else ()
        self.executable = (not self._resident and planned) or executable_on(problem, given.device, self._resident)
        self.nbytes = ENTRY_BYTES + self.executable.nbytes
        self._steps: tuple[Any, ...] = (
            shifts,
            constants,
            binder,
            *(allocator or (None, None)),
            self.executable.attempt,
        )

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        shifts, constants, binder, new, address, attempt = self._steps
        if shifts:
            buffers = tuple([(each[0] + shift, *each[1:]) for each, shift in zip(buffers, shifts, strict=True)])
        if values:
            constants, buffers = binder.bind(values, buffers)
        result = new() if new else None
        if attempt(constants, buffers, address(result) if address else 0):
            self._run_carefully(constants, (read(result), *buffers) if new else buffers)
        return result

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        """What `RESTRIDE_VERBOSE` says of a run."""
        return [self.problem.key, *self.executable.report(origin, seconds, device)]

    def _run_carefully(self, constants: bytes, given: Buffers) -> None:
        """Refuse a buffer that is too short. With overlap, the result is the one that copies of the inputs give."""
        problem, executable, (outputs, inputs, _) = self.problem, self.executable, self.problem.signature
        layouts = problem.signature.arrays | {
            f"given {n}": Layout._strided((), problem.working) for n in self._resident
        }
        buffers, copied = dict(zip(layouts, map(Buffer._make, given), strict=True)), dict[str, Any]()
        for name, layout in layouts.items():
            check_within(buffers[name], *layout._extent)
        for output, name in [(output, name) for output in outputs for name in layouts if name != output]:
            layout, distance = copied.get(name, layouts[name]), buffers[name].address - buffers[output].address
            if not distance and name in inputs and layout._coincides(outputs[output]):
                if problem.works_in_place:
                    continue
                if isinstance(problem, ReorderProblem) and not (transfer_of(problem).conversion or problem.tables):
                    cached(executable_on, PaddingProblem(layout), self._device).run(constants, (buffers[output],))
                    return
            if not share_memory(outputs[output], layout, distance):
                continue
            if name in outputs:
                raise LayoutError(f"The outputs {output} and {name} share memory. Give each its own.")
            source = layout if name in inputs else Layout._strided((layout.span,), layout.dtype)
            copy = cached(Converter, Operand(source, buffers[name].library, True), layout.dtype, self._device)
            buffers[name] = Buffer._make(copy(buffers[name]))
            if name in inputs:
                copied[name] = Layout._strided(layout.shape, layout.dtype.stored_as_bytes)
        if copied:
            executable = cached(executable_on, dataclasses.replace(problem, **copied), self._device, self._resident)
        executable.run(constants, (*buffers.values(),))


class Converter:
    """Copies an operand's elements into new memory, row-major and as `dtype`."""

    def __init__(self, source: Operand, dtype: DType, device: str) -> None:
        result = Layout._strided(source.layout.shape, dtype.stored_as_bytes)
        self._library = source.library
        self._result_bytes = result.nbytes
        self._allocator = source.library.allocator((result.nbytes,), (1,), DTYPES["u8"])
        self._copy = Prepared(ReorderProblem(source.layout, result), Given([], [source], {}, device), self._allocator)
        self.nbytes = self._copy.nbytes

    def __call__(self, buffer: Fields) -> Fields:
        memory = self._copy.run((buffer,), None)
        start = self._allocator.address(memory)
        return start, start, self._result_bytes, True, self._library, memory, ()


def row_major(given: Given, dtype: object) -> Prepared | None:
    """Prepare a row-major copy, or return None if the input is a row-major array of that type already."""
    (source,) = given.inputs
    layout = source.layout
    wanted = layout.dtype.stored_as_bits if dtype is None else as_dtype(dtype)
    if not source.is_tensor and wanted.stored_as_bytes is layout.dtype and layout.is_contiguous:
        return None
    problem, allocator = row_major_copy(source, wanted)
    return Prepared(problem, given, allocator)


def row_major_copy(source: Operand, dtype: DType) -> tuple[ReorderProblem, Allocator]:
    result = Layout._strided(source.layout.shape, dtype.stored_as_bytes)
    return ReorderProblem(source.layout, result), source.library.allocator(result.shape, result.strides or (), dtype)
