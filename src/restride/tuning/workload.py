"""Made-up operands for a problem, on which it can be checked and timed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from restride.arithmetic.constants import CONSTANTS, DEFAULTS, NO_CONSTANTS, SCALARS
from restride.arrays import Array, aligned, read
from restride.cpu.executable import CpuExecutable
from restride.layout import Layout
from restride.lowering import lower
from restride.problem import Problem, ReorderProblem, RowProblem
from restride.runtime.calls import call
from restride.runtime.prepared import row_major
from restride.support.forks import preload
from restride.tensor import Tensor

_PERIOD = 100_003  # slots after which the data repeat: a prime, so that no stride hides a misplaced element


class Workload:
    """Every slot of every buffer, padding and holes too, starts out with a finite value that is seldom 0.

    `values` gives some of the problem's terms, and `alpha`. The others are made up.
    """

    def __init__(self, problem: Problem, values: Mapping[str, Any] = {}) -> None:
        preload("numpy.random")
        self.problem, signature, random = problem, problem.signature, np.random.default_rng(0)
        self.buffers = {name: _filled(layout, random, problem) for name, layout in problem.operands.items()}
        self._outputs = [(self.buffers[name], self.buffers[name].copy()) for name in signature.outputs]
        self.values = {name: _made_up(name, shape, random) for name, shape in problem.required_numbers.items()} | dict(
            values
        )
        scalars = {name: value for name, value in self.values.items() if name not in problem.varying_numbers}
        arrays: list[Any] = [
            Tensor(self.buffers[name], o) for name, o in (signature.outputs | signature.inputs).items()
        ]
        arrays += [
            np.ascontiguousarray(self.values[name], problem.working_type.long_name) for name in problem.varying_numbers
        ]
        constants = CONSTANTS.pack(b"", *map(scalars.get, SCALARS, DEFAULTS[1:]))
        self.arguments = (constants, (*map(read, arrays),))

    def result_of(self, executable: CpuExecutable) -> Array:
        """The outputs' bytes after one run from the start."""
        for output, old in self._outputs:
            output[:] = old
        executable.run(*self.arguments)
        return np.concatenate([output for output, _ in self._outputs])

    def agree(self, a: Array, b: Array) -> bool:
        """Whether two such results are the same, as far as two schedules promise."""
        if not isinstance(self.problem, RowProblem):
            return bool(np.array_equal(a, b))
        (dtype,) = [layout.dtype for layout in self.problem.signature.outputs.values()]
        flat = Layout(len(a) // dtype.itemsize, dtype=dtype)
        x, y = (call(row_major, ("f64",), (Tensor(each, flat),)) for each in (a, b))
        relative, absolute = (0, 1) if dtype.is_integer else (1e-4, 1e-5) if dtype.bits >= 32 else (2e-2, 1e-5)
        return bool(np.allclose(x, y, relative, absolute, equal_nan=True))


def _filled(layout: Layout, random: np.random.Generator, problem: Problem) -> Array:
    dtype, buffer = layout.dtype, aligned((layout.nbytes,))
    count = min(2 * _PERIOD, 2 * layout.nbytes)
    if isinstance(problem, RowProblem):  # as logits, as probabilities and as their logarithms, these do no harm
        numbers = random.uniform(-4, 1, count) * (8 if dtype.is_integer else 1)
    else:
        numbers = random.uniform(0.01 if dtype.family == "unsigned" or dtype == "e8m0" else -1, 1, count)
        numbers *= 6 if dtype.stored_as_bits.bits == 4 else 120
    pattern, flat = np.empty(dtype.nbytes(count), np.uint8), Layout(count, dtype=dtype)
    CpuExecutable(lower(ReorderProblem(Layout.of(numbers), flat))).run(NO_CONSTANTS, (read(pattern), read(numbers)))
    for start in range(0, len(buffer), max(1, len(pattern))):
        buffer[start : start + len(pattern)] = pattern[: len(buffer) - start]
    return buffer


def _made_up(name: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return random.integers(1, 4, shape) if name.endswith("zero_point") else 2.0 ** random.integers(-2, 3, shape)
