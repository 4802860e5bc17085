"""The one runner: it gives a problem buffers, runs it as a user would, has the reference judge it, and times it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.drivers import devices
from restride.drivers.verdict import Verdict, judge
from restride.errors import Error
from restride.ops.plans import plan
from restride.problem import PaddingProblem, Problem, QuantizeProblem
from restride.quantized import Quantized
from restride.tensor import Tensor
from restride.tuning.timing import samples
from restride.tuning.workload import Workload

_REFERENCE_BYTES = 96  # that the reference needs for each slot, at its peak


class SkipError(Error):
    """The problem is not run, for the reason given. That is neither a pass nor a failure."""


class Task(NamedTuple):
    problem: Problem
    values: Mapping[str, Any] = {}  # for the plan. Those that the problem needs and that are not here are made up.
    in_place: bool = False  # whether the last input is the output too

    @property
    def nbytes(self) -> int:
        """Read and written. For a padding problem that is the padding alone."""
        if isinstance(self.problem, PaddingProblem):
            return self.problem.layout.dtype.nbytes(self.problem.layout.padding_size)
        layouts = self.problem.operands.values()
        return sum(layout.dtype.nbytes(layout.size + layout.padding_size) for layout in layouts)


class Trial:
    """No byte of the output starts as zero, and the inputs' padding is dirty, so no slip can go unseen."""

    def __init__(self, task: Task, *, checked: bool = True, checks_memory: bool = True, device: str = "cpu") -> None:
        self.task, self.problem = task, task.problem
        layouts = list(task.problem.operands.values())
        dst, *_ = task.problem.signature.outputs.values()
        needed = sum(layout.nbytes for layout in layouts) + 3 * dst.nbytes
        needed += checked * _REFERENCE_BYTES * (dst.size + dst.padding_size)
        if checks_memory and needed > available_memory():
            raise SkipError("not enough memory")
        start = time.perf_counter()
        self._plan = plan(task.problem, device)
        self.planning_time = time.perf_counter() - start
        workload = Workload(task.problem, task.values)
        self.buffers, self._values = list(workload.buffers.values()), workload.values
        self._inputs = len(task.problem.signature.inputs)
        if task.in_place:
            self.buffers[-1] = self.buffers[-2]
        for output in () if task.in_place or "beta" in self._values else self.buffers[self._inputs :]:
            output |= 0x11
        self.memories: list[Any] = self.buffers if device == "cpu" else devices.uploaded(self.buffers, device)
        self._operands: list[Any] = list(map(Tensor, self.memories, layouts))
        if isinstance(problem := task.problem, QuantizeProblem):
            parts = dict(zip(problem.operands, self._operands, strict=True))
            self._operands = [
                parts.pop("src"),
                Quantized(**parts, scheme=problem.scheme, group_shape=problem.group_shape),
            ]

    def run(self) -> None:
        self._plan(*self._operands, **self._values)

    def check(self) -> Verdict:
        inputs, outputs = self.buffers[: self._inputs], self.buffers[self._inputs :]
        old = [each.copy() for each in outputs]
        inputs = [old[0] if each is outputs[0] else each for each in inputs]
        self.run()
        for output, memory in zip(outputs, self.memories[self._inputs :], strict=True):
            if memory is not output:
                output[:] = memory.cpu().numpy()
        with np.errstate(all="ignore"):
            return judge(self.problem, self._values, inputs, old, outputs)

    def times(self, seconds: float, least: int) -> list[float]:
        return samples(self.run, seconds, least)


def available_memory() -> float:
    """What a trial may take, as far as this system tells."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path, pattern, unit in (
        ("/proc/meminfo", r"Available:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            limits += [unit * int(found) for found in re.findall(pattern, Path(path).read_text())]
    return 0.75 * min(limits)
