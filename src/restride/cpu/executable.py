"""A problem, planned and compiled for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType

import numpy as np

from restride.arrays import Buffer, read
from restride.arrays.buffer import Fields
from restride.cpu import compiler, offsets, pool, program
from restride.cpu.abi import INDICES
from restride.cpu.builtins import builtin
from restride.cpu.plan.choices import NO_CHOICES, Choices
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.options import choices_of
from restride.cpu.plan.planner import schedule
from restride.cpu.plan.schedule import Schedule
from restride.cpu.target import Target, host, machine_for
from restride.errors import LayoutError
from restride.problem import IndexedProblem, Problem
from restride.store.tunings import tunings
from restride.support.lazy import lazy

_MOST_STEPS_SHOWN = 12
_OBJECT_BYTES = 3 << 10  # an executable and its problem, as tracemalloc counts them


class CpuExecutable:
    def __init__(
        self,
        problem: Problem,
        choices: Choices = NO_CHOICES,
        target: Target | None = None,
        *,
        aligned: bool = True,
        sharers: int = 1,
    ) -> None:
        self.problem, self.choices, self._target, self._aligned = problem, choices, target or host(), aligned
        self._sharers = sharers
        planned = schedule(problem, self._machine, choices, aligned=aligned)
        self._program, self._launch = program.assemble(problem, planned, self._target), builtin("launch")
        self._preludes, self._shared_bytes = list[bytes](), planned.shared_bytes
        while planned.prelude:
            planned = planned.prelude
            self._preludes.insert(0, program.assemble(problem, planned, self._target))
        self.attempt: Callable[..., int] = (lambda *_: 1) if self._preludes else MethodType(self._launch, self._program)

    @property
    def nbytes(self) -> int:
        return _OBJECT_BYTES + len(self._program) + sum(map(len, self._preludes))

    @property
    def _machine(self) -> Machine:
        whole = machine_for(self._target)
        return whole._replace(last_cache_bytes=whole.last_cache_bytes // self._sharers) if self._sharers > 1 else whole

    @lazy
    def schedule(self) -> Schedule:
        """It is made again for those who ask, which spares the garbage collector a thousand of them."""
        return schedule(self.problem, self._machine, self.choices, aligned=self._aligned)

    def run(self, constants: bytes, buffers: tuple[Buffer, ...]) -> None:
        shared: list[Fields] = [read(np.empty(self._shared_bytes, np.uint8))] if self._preludes else []
        answers = (self._launch(each, constants, (*buffers, *shared)) for each in (*self._preludes, self._program))
        if (answer := next(filter(None, answers), 0)) < 0:
            assert isinstance(self.problem, IndexedProblem)
            raise offsets.refusal(self.problem, buffers[INDICES][0], -1 - answer)
        if answer:
            self._unaligned.run(constants, buffers)  # no pass before the one that streams reads an output

    @lazy
    def _unaligned(self) -> CpuExecutable:
        return CpuExecutable(self.problem, self.choices, self._target, aligned=False, sharers=self._sharers)

    def describe(self) -> list[str]:
        steps = self.schedule.all_steps
        tuned = [f"tuned: {made}"] if (made := self.choices.made) else []
        more = [f"and {len(steps) - _MOST_STEPS_SHOWN} more steps"] * (len(steps) > _MOST_STEPS_SHOWN)
        shown = [*map(str, steps[:_MOST_STEPS_SHOWN]), *more] or ["nothing to do"]
        return [f"threads: {min(self.schedule.threads, pool.get_threads())}", *tuned, *shown]

    def source(self, stage: str) -> list[str]:
        if stage not in ("ir", "asm"):
            raise LayoutError(f"The stages of a plan for the CPU are 'ir' and 'asm', not {stage!r}.")
        text_of = compiler.ir if stage == "ir" else compiler.assembly
        return [text_of(kernel, self._target) for kernel in self.schedule.kernels]

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        plan = f"plan: {'tuned, ' * bool(self.choices.made)}{origin}"
        return [", ".join(self.schedule.strategies) or "nothing", plan, f"{seconds * 1e3:.3f} ms"]


def tuned(problem: Problem, sharers: int = 1) -> CpuExecutable:
    """With the tuned schedule, if a record names one that this release knows and that fits the problem."""
    records = tunings()
    record = records.load(problem.key, host().name) if records else None
    choices = (choices_of(record.choices) if record else None) or NO_CHOICES
    if choices.strategy and choices.strategy not in schedule(problem, machine_for(host()), choices).strategies:
        choices = NO_CHOICES
    return CpuExecutable(problem, choices, sharers=sharers)
