"""The prepared call, and the one cache of them.

Take `softmax(x)` on a 4 x 9 array. `call` reads the array's raw facts and looks up

    (prepare, (False, -1, None, "nan"), ((NUMPY, float32, (4, 9), (36, 4)),))

The first time that is a miss. The verb's `prepare` gets layouts made from those facts and the options, checks them,
builds a problem, and returns a `Prepared`, which plans it. From then on a call only allocates and launches. Since
`prepare` sees nothing but the key, nothing that it decides can be wrong for a later call.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from restride.arithmetic.constants import NO_CONSTANTS
from restride.arithmetic.transfer import transfer_of
from restride.arrays import READERS, Buffer, Facts
from restride.arrays.buffer import Allocate, check_within
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import Error, LayoutError
from restride.layout import Layout
from restride.problem import PaddingProblem, Problem, ReorderProblem
from restride.runtime.backends import Executable, executable_on
from restride.runtime.operands import Given, Operand, given_by
from restride.runtime.overlap import share_memory
from restride.runtime.values import Binder, Pass, Values, read_values

MOST_PLANS = 1024

Buffers = tuple[Buffer, ...]
Run = Callable[[Buffers, Values | None], Any]  # takes the buffers of the outputs that were given, and of the inputs
Prepare = Callable[..., Run]  # takes a `Given`, and then the options


@functools.lru_cache(maxsize=MOST_PLANS)
def cached(make: Callable[..., Any], *key: Any) -> Any:
    """Two threads that miss together both prepare, and either result will do."""
    return make(*key)


forget_plans = cached.cache_clear


def call(
    prepare: Prepare,
    options: tuple[Any, ...],
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...] = (),
    values: Values | None = None,
) -> Any:
    """Run a verb, and give the result that was allocated, or else the last output.

    `options` are hashable, and mean the same whenever they are equal. `values` are the numbers, and are used up.
    """
    facts: tuple[Facts, ...] = ()
    buffers: Buffers = ()
    for x in outputs:
        fact, buffer = writable(x)
        facts += (fact,)
        buffers += (buffer,)
    for x in inputs:
        fact, buffer = READERS[type(x)](x, False)
        facts += (fact,)
        buffers += (buffer,)
    named = read_values(values) if values else ()
    try:
        run = cached(_prepared, prepare, options, len(outputs), facts, named)
    except TypeError as error:
        if isinstance(error, Error):
            raise
        run = _prepared(prepare, options, len(outputs), facts, named)  # to refuse by name what cannot be hashed
    if not outputs:
        return run(buffers, values)
    run(buffers, values)
    for buffer in buffers[: len(outputs)]:
        buffer.kind.written(buffer.owner)
    return outputs[-1]


def writable(x: Any) -> tuple[Facts, Buffer]:
    found = READERS[type(x)](x, True)
    if not found[1].writable:
        raise LayoutError(
            f"The destination, a {type(x).__name__}, is read-only. Give a writable one, such as a copy, a bytearray "
            "or what restride.empty(layout) makes."
        )
    return found


def _prepared(prepare: Prepare, options: tuple[Any, ...], outputs: int, facts: tuple[Facts, ...], named: Any) -> Run:
    return prepare(given_by(facts, outputs, named), *options)


class Prepared:
    """All that can be decided about a call before its memory and its numbers are seen.

    `allocate` makes the outputs, if none were given. `planned` is an executable of the problem that is already at hand.
    """

    def __init__(
        self,
        problem: Problem,
        given: Given,
        allocate: Allocate | None = None,
        planned: Executable | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self._problem, self._allocate, self._device = problem, allocate, given.device
        self._resident: tuple[str, ...] = ()
        if given.values:
            binder = Binder(problem, given, _converter)
            self._bind, self._resident = binder.bind, binder.resident
        if planned is None or self._resident:
            planned = executable_on(problem, self._device, self._resident)
        self._executable, self._attempt = planned, planned.attempt
        if not quiet and os.environ.get("RESTRIDE_VERBOSE", "").strip() not in ("", "0"):
            self._attempt = self._run_aloud

    def run(self, buffers: Buffers, values: Values | None = None) -> Any:
        constants, result = NO_CONSTANTS, None
        if values:
            constants, numbers = self._bind(values)
            buffers += numbers
        if self._allocate:
            result, outputs = self._allocate()
            buffers = outputs + buffers
        if self._attempt(constants, *buffers):
            self._run_carefully(constants, buffers)
        return result

    def _run_aloud(self, constants: bytes, *buffers: Buffer) -> int:
        start = time.perf_counter()
        if self._executable.attempt(constants, *buffers):
            self._run_carefully(constants, buffers)
        words = self._executable.report(time.perf_counter() - start, buffers[0].kind.device)
        sys.stderr.write(" | ".join(["restride", self._problem.key, *words]) + "\n")
        return 0

    def _run_carefully(self, constants: bytes, given: Buffers) -> None:
        """Refuse a buffer that is too short. With overlap, the result is the one that copies of the inputs give."""
        problem, executable, (outputs, inputs, _) = self._problem, self._executable, self._problem.signature
        layouts = problem.signature.arrays | dict.fromkeys(self._resident, Layout._strided((), problem.working))
        buffers, copied = dict(zip(layouts, given, strict=True)), dict[str, Any]()
        for name, layout in layouts.items():
            check_within(buffers[name], *layout._extent)
        for output, name in [(output, name) for output in outputs for name in layouts if name != output]:
            layout, distance = copied.get(name, layouts[name]), buffers[name].address - buffers[output].address
            if not distance and name in inputs and layout._coincides(outputs[output]):
                if problem.works_in_place:
                    continue
                if isinstance(problem, ReorderProblem) and not transfer_of(problem).conversion:
                    cached(executable_on, PaddingProblem(layout), self._device).run(constants, given[0])
                    return
            if not share_memory(outputs[output], layout, distance):
                continue
            if name in outputs:
                raise LayoutError(f"The outputs {output} and {name} share memory. Give each its own.")
            source = layout if name in inputs else Layout._strided((layout.span,), layout.dtype)
            copy = cached(_converter, Operand(source, buffers[name].kind, True), layout.dtype, self._device)
            buffers[name] = copy(buffers[name])
            if name in inputs:
                copied[name] = Layout._strided(layout.shape, layout.dtype.stored_as_bytes)
        if copied:
            executable = cached(executable_on, dataclasses.replace(problem, **copied), self._device, self._resident)
        executable.run(constants, *buffers.values())


def _converter(source: Operand, dtype: DType, device: str) -> Pass:
    """What copies an operand's elements into new memory, row-major and as `dtype`."""
    result = Layout._strided(source.layout.shape, dtype.stored_as_bytes)
    new = source.kind.allocator((result.nbytes,), (1,), DTYPES["u8"])
    run = Prepared(ReorderProblem(source.layout, result), Given([], [source], {}, device), quiet=True).run

    def convert(buffer: Buffer) -> Buffer:
        _, (copy,) = new()
        run((copy, buffer))
        return copy

    return convert


def row_major(given: Given, dtype: object) -> Run:
    """Prepares `ascontiguous` and `Tensor.unpack`."""
    ((layout, kind, is_tensor),) = given.inputs
    wanted = layout.dtype.stored_as_bits if dtype is None else as_dtype(dtype)
    if not is_tensor and wanted.stored_as_bytes is layout.dtype and layout.is_contiguous:
        return lambda buffers, _: buffers[0].owner
    result = Layout._strided(layout.shape, wanted.stored_as_bytes)
    return Prepared(
        ReorderProblem(layout, result), given, kind.allocator(result.shape, result.strides or (), wanted)
    ).run
