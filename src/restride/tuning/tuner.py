"""Timing the planner's other choices for one problem, and keeping one that is clearly better."""

from __future__ import annotations

import functools
import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

from restride.cpu.executable import CpuExecutable
from restride.cpu.plan.options import OPTIONS
from restride.cpu.plan.planner import schedule
from restride.cpu.target import host, machine_for
from restride.errors import DTypeError, Error, LayoutError
from restride.lowering import lower
from restride.problem import IndexedProblem, Problem
from restride.runtime.backends import tuned
from restride.runtime.cache import forget_plans
from restride.runtime.scalars import number
from restride.store.tunings import TuningRecord, tunings
from restride.tuning.timing import race, samples
from restride.tuning.workload import Workload

CLEARLY_FASTER = 1.07  # and in two races running: less than this is noise on a shared machine
_SEARCH_SHARE = 0.75  # of the budget. The rest confirms the winner.


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Times are in seconds."""

    key: str
    tried: int  # distinct schedules, the planner's own among them
    default_time: float
    best_time: float
    choices: dict[str, Any]  # empty if the planner's own schedule stays

    @property
    def kept(self) -> bool:
        return bool(self.choices)

    def __str__(self) -> str:
        head = f"{self.key}\nTried {self.tried} schedules. The planner's own takes {self.default_time * 1e6:.1f} us"
        if not self.kept:
            return f"{head}, and none was clearly faster."
        return f"{head}. Kept one that takes {self.best_time * 1e6:.1f} us: {self.choices}."


def tune(problem: Problem, seconds: float = 1.0) -> Tuning:
    """Search for about `seconds` for a faster schedule, and store it for this CPU. Plans made from then on use it.

    One decision is varied at a time, and every schedule's result is checked against that of the planner's own.
    A stored schedule stays unless another one, which may be the planner's own, is clearly faster in two races.
    """
    if not isinstance(problem, Problem) or isinstance(problem, IndexedProblem):
        raise DTypeError(f"tune() takes a problem, such as ReorderProblem(src, dst), not {problem!r}.")
    if not 0 < number(seconds, "seconds").real < math.inf:
        raise LayoutError(f"seconds is the time to search for, and must be above 0, not {seconds}.")
    passes = lower(problem)
    workload, default = Workload(problem), CpuExecutable(passes)
    deadline, slice_ = time.perf_counter() + seconds * _SEARCH_SHARE, seconds / 100
    want = workload.result_of(default)

    def run(executable: CpuExecutable) -> functools.partial[None]:
        return functools.partial(executable.run, *workload.arguments)

    times: dict[CpuExecutable, float] = {}  # the latest measurement of each schedule

    def measure(executable: CpuExecutable, least_runs: int = 1) -> float:
        times[executable] = statistics.median(samples(run(executable), slice_, least_runs))
        return times[executable]

    def check(candidate: CpuExecutable) -> None:
        if not workload.agree(workload.result_of(candidate), want):
            made = candidate.choices.made
            raise Error(f"The choices {made} give a wrong result for {problem.key}. Please report this.")

    def beats(challenger: CpuExecutable, holder: CpuExecutable) -> bool:
        for _ in range(2):
            raced = race({"holder": run(holder), "challenger": run(challenger)}, 2 * slice_)
            times.update({holder: raced["holder"], challenger: raced["challenger"]})
            if times[holder] < times[challenger] * CLEARLY_FASTER:
                return False
        return True

    measure(default, least_runs=2)
    best = default
    tried = {default.schedule}
    for name in 2 * list(OPTIONS):
        for choices in [best.choices._replace(**{name: value}) for value in OPTIONS[name]]:
            if time.perf_counter() > deadline or schedule(passes, machine_for(host()), choices) in tried:
                continue
            candidate = CpuExecutable(passes, choices)
            tried.add(candidate.schedule)
            check(candidate)
            if measure(candidate) * 1.02 < times[best]:
                best = candidate

    winner = default
    if (stored := tuned(problem)).choices.made:
        tried.add(stored.schedule)
        check(stored)
        if beats(default, stored):
            tunings().remove(problem.key, host().name)
        else:
            winner = stored
    is_new = best.schedule not in (default.schedule, winner.schedule)
    if is_new and beats(best, winner):
        winner = best
        tunings().save(
            TuningRecord(problem.key, host().name, best.choices.made, round(times[default] / times[best], 2))
        )
    forget_plans()
    return Tuning(problem.key, len(tried), times[default], times[winner], winner.choices.made)
