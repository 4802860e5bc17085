"""Timing that holds up on a busy machine."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping

Run = Callable[[], object]


def samples(run: Run, seconds: float, least: int = 1) -> list[float]:
    """The time of each of at least `least` runs, going on for `seconds`."""
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def race(contenders: Mapping[str, Run], seconds: float = 0.03, rounds: int = 3) -> dict[str, float]:
    """Each contender's best median. They take turns, so that a slow spell of the machine hits them alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            best[name] = min(best[name], statistics.median(samples(run, seconds)))
    return best
