"""Timing functions in a way that tolerates other load on the machine."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping

Run = Callable[[], object]


def samples(run: Run, seconds: float, min_runs: int = 1) -> list[float]:
    """Run a function repeatedly for `seconds`, and at least `min_runs` times. Return the time of each run."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def race(contenders: Mapping[str, Run], seconds: float = 0.03, rounds: int = 3) -> dict[str, float]:
    """Return each contender's best median time. They take turns, so a slow period affects them all alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            best[name] = min(best[name], statistics.median(samples(run, seconds)))
    return best
