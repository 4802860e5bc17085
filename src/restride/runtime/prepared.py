"""The prepared call: all that can be decided about a call before its memory and its numbers are seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from restride.arithmetic.constants import CONSTANTS, NO_CONSTANTS, with_fill
from restride.arrays.buffer import ADDRESS, LIBRARY, Fields
from restride.cpu.executable import InPlaceExecutable
from restride.dtypes import DTYPES, DType, as_dtype
from restride.layout import Layout
from restride.problem import PaddingProblem, Problem, ReorderProblem
from restride.runtime.allocators import Allocator, ArrayAllocator
from restride.runtime.backends import Executable, executable_on
from restride.runtime.bounds import BoundsCheck
from restride.runtime.cache import ENTRY_BYTES, cached
from restride.runtime.operands import Argument, Arguments
from restride.runtime.values import Binder, Values

Buffers = tuple[Fields, ...]

_MAX_COPIED = 1 << 20  # bytes. Copying a smaller input that overlaps the output is quicker than planning around that.


class Prepared:
    """A problem, its executable, and what a run needs besides.

    `allocator` makes the first outputs, if they were not given. `planned` is an executable that is already at hand.
    Otherwise one is made for this call alone, which costs less than finding it by its problem would save.

    A problem's layouts start at their elements of index 0. Where one is another view of an operand, `shifts` has the
    bytes from each given operand's address to that element: for a flip of 5 f32, that of the source is 16.

    `fill` has the bits that the padding gets if the call gives no fill, since a problem's layouts do not carry them.
    `preprocess` takes the buffer of the last input before each run. It checks its values, or returns a copy.
    """

    def __init__(
        self,
        problem: Problem,
        given: Arguments,
        allocator: Allocator | None = None,
        *,
        planned: Executable | None = None,
        shifts: tuple[int, ...] = (),
        fill: int = 0,
        preprocess: Callable[[Fields], Fields] | None = None,
    ) -> None:
        self.problem = problem
        self.allocator = allocator
        self.shifts = shifts
        self.preprocess = preprocess
        self.constants = CONSTANTS.pack(*with_fill(fill)) if fill else NO_CONSTANTS
        self.binder = Binder(problem, given, Converter, fill) if given.values else None
        self._device = given.device  # A plan may name any GPU, as "cuda".
        self.operand_device = (given.outputs or given.inputs)[0].library.device
        self._resident = self.binder.resident if self.binder else ()
        if planned is None or self._resident:
            planned = executable_on(problem, given.device, self._resident)
        self.executable = planned
        self._in_place: dict[int, Executable | None] = {}  # by the number of the input
        signature = problem.signature
        resident = {f"resident {name}": Layout._strided((), problem.working_type) for name in self._resident}
        self._layouts = signature.arrays | resident
        may_alias = all(each.may_alias for each in planned.passes)
        self.bounds = BoundsCheck(self._layouts, len(signature.outputs), may_alias=may_alias)

    @property
    def nbytes(self) -> int:
        return ENTRY_BYTES + self.executable.nbytes

    def bound(self, buffers: Buffers, values: Values | None) -> tuple[bytes, Buffers]:
        """Check a call's values. Return its constants, and its buffers with those of the values that are arrays."""
        return self.binder.bind(values, buffers) if self.binder and values else (self.constants, buffers)

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        """Run on the buffers of the outputs that were given and of the inputs, and return what was allocated."""
        if self.shifts:
            each = zip(buffers, self.shifts, strict=True)
            buffers = tuple([(buffer[ADDRESS] + shift, *buffer[1:]) for buffer, shift in each])
        if self.preprocess:
            buffers = (*buffers[:-1], self.preprocess(buffers[-1]))
        constants, buffers = self.bound(buffers, values)
        result, fresh = self.allocator() if self.allocator else (None, ())
        buffers = fresh + buffers
        if self.bounds.pass_quickly(buffers, len(fresh)):
            self.executable.run(constants, buffers)
        else:
            self._run_carefully(constants, buffers, len(fresh))
        return result

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        """Return what `RESTRIDE_VERBOSE` says of a run."""
        return [self.problem.key, *self.executable.report(origin, seconds, device)]

    def _run_carefully(self, constants: bytes, given: Buffers, fresh: int) -> None:
        """Where an output overlaps an input, the result is the one that a copy of the input gives."""
        buffers = dict(zip(self._layouts, given, strict=True))
        overlapped = self.bounds.overlapped(given, fresh)
        if overlapped and self._copies_onto_itself(given):
            padding = PaddingProblem(self._layouts["dst"])
            cached(executable_on, padding, self._device).run(constants, given[:1])
            return
        if in_place := self._in_place_executable(overlapped, buffers):
            in_place.run(constants, given)
            return
        copied = {}
        for name in overlapped:
            layout = self._layouts[name]
            if name in self.problem.signature.inputs:
                copied[name] = Layout._strided(layout.shape, layout.dtype.stored_as_bytes)
            else:  # An array of numbers is dense, and keeps its layout.
                layout = Layout._strided((layout.span,), layout.dtype)
            source = Argument(layout, buffers[name][LIBRARY], is_tensor=True)
            buffers[name] = cached(Converter, source, layout.dtype, self._device)(buffers[name])
        executable = self.executable
        if copied:
            executable = cached(executable_on, self.problem.with_inputs(copied), self._device, self._resident)
        executable.run(constants, tuple(buffers.values()))

    def _in_place_executable(self, overlapped: list[str], buffers: dict[str, Fields]) -> Executable | None:
        """Return an executable that needs no copy of a large input which starts where the output does."""
        output, *_ = buffers.values()
        if len(overlapped) != 1 or len(self.executable.passes) != 1 or self._device != "cpu":
            return None
        (name,) = overlapped
        if buffers[name][ADDRESS] != output[ADDRESS] or self._layouts[name].nbytes <= _MAX_COPIED:
            return None
        source = list(buffers).index(name)
        if source not in self._in_place:
            self._in_place[source] = InPlaceExecutable.of(self.executable.passes[0], source)
        return self._in_place[source]

    def _copies_onto_itself(self, buffers: Buffers) -> bool:
        """Return whether the call only copies each element to where it is, so that just the padding needs writing."""
        problem = self.problem
        if not isinstance(problem, ReorderProblem) or problem.converts or problem.tables:
            return False
        return buffers[0][ADDRESS] == buffers[1][ADDRESS] and problem.src._coincides(problem.dst)


class Converter:
    """Copies an operand's elements into new memory, row-major and as `dtype`."""

    def __init__(self, source: Argument, dtype: DType, device: str) -> None:
        result = Layout._strided(source.layout.shape, dtype.stored_as_bytes)
        self._allocator = ArrayAllocator(source.library, Layout._strided((result.nbytes,), DTYPES["u8"]), DTYPES["u8"])
        self._copy = Prepared(ReorderProblem(source.layout, result), Arguments([], [source], {}, device))

    @property
    def nbytes(self) -> int:
        return self._copy.nbytes

    def __call__(self, buffer: Fields) -> Fields:
        _, (copy,) = self._allocator()
        self._copy.run((copy, buffer), None)
        return copy


def row_major(given: Arguments, dtype: object) -> Prepared | None:
    """Prepare a row-major copy, or return None if the input is a row-major array of that type already."""
    (source,) = given.inputs
    layout = source.layout
    wanted = layout.dtype.stored_as_bits if dtype is None else as_dtype(dtype)
    if not source.is_tensor and wanted.stored_as_bytes is layout.dtype and layout.is_contiguous:
        return None
    problem, allocator = row_major_copy(source, wanted)
    return Prepared(problem, given, allocator)


def row_major_copy(source: Argument, dtype: DType) -> tuple[ReorderProblem, Allocator]:
    result = Layout._strided(source.layout.shape, dtype.stored_as_bytes)
    return ReorderProblem(source.layout, result), ArrayAllocator(source.library, result, dtype)
