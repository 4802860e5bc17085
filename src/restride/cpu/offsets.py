"""From the indices of a take or a put to the table of offsets that its kernels read, checking each on the way.

Take the indices 2 and -4, from a dim of 4 whose stride is 10 f32 to one whose stride is 3. For each of them the table
has an offset in the destination and one in the source. They count nibbles, so that they serve kernels of any width:

    0, 2 * 10 * 8        3 * 8, 0

Kernels never read the indices themselves, which another thread could change once they were checked.
"""

from __future__ import annotations

import numpy as np

from restride.arrays.buffer import Fields, check_within
from restride.arrays.numpy_kind import read
from restride.cpu.abi import Lookup, packed
from restride.cpu.builtins import builtin
from restride.errors import LayoutError, OutOfRangeError
from restride.problem import IndexedProblem


class Offsets:
    def __init__(self, problem: IndexedProblem) -> None:
        self._problem, indices, self._look_up = problem, problem.indices, builtin("look_up")
        stride = (indices.strides or (0,))[0] * indices.dtype.itemsize
        signed, puts = indices.dtype.family == "signed", problem.indexed == "dst"
        dims = [
            [word for size, stride in dim for word in (size, stride * getattr(problem, name).dtype.bits // 4)] or [1, 0]
            for name, dim in problem.along.items()
        ]
        facts = (
            problem.count,
            stride,
            indices.dtype.bits,
            signed,
            *indices._extent,
            -problem.size * signed,
            problem.size,
            puts,
        )
        self._rule = packed([*Lookup(*facts, *map(len, dims)), *dims[0], *dims[1]])
        self._words = 2 * problem.count + problem.size * puts // 64 + 1

    def table(self, indices: Fields) -> Fields:
        table = read(words := np.empty(self._words, np.int64))
        if (at := self._look_up(self._rule, indices, table[0])) < 0:
            return table
        check_within(indices, *self._problem.indices._extent)
        index, size, (axis,) = int(words[2 * at]), self._problem.size, self._problem.axis
        if self._problem.indices.dtype == "u64":
            index %= 1 << 64
        if not -size <= index < size:
            raise OutOfRangeError(f"indices[{at}] is {index}, outside dim {axis}, whose size is {size}.")
        raise LayoutError(
            f"indices[{at}] names slice {index % size} a second time, so it would get two values. Keep one of them."
        )
