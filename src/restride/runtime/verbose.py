"""The line that `RESTRIDE_VERBOSE` prints for each call."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from restride.arrays.buffer import KIND
from restride.cpu import compiler
from restride.problem import Problem
from restride.runtime.backends import Executable


def is_verbose() -> bool:
    return os.environ.get("RESTRIDE_VERBOSE", "").strip() not in ("", "0")


class Reporter:
    """It is made just before a call is planned, so that it can tell what that took."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), compiler.counts.copy()

    def around(self, run: Callable[..., Any], problem: Problem, executable: Executable) -> Callable[..., Any]:
        sources = [source for source in ("compiled", "store") if compiler.counts[source] > self._before[source]]
        first = [f"{(*sources, 'planned')[0]} in {(time.perf_counter() - self._start) * 1e3:.3f} ms"]

        def run_aloud(buffers: Any, values: Any) -> Any:
            start, result = time.perf_counter(), run(buffers, values)
            words = executable.report(
                first.pop() if first else "memory", time.perf_counter() - start, buffers[0][KIND].device
            )
            sys.stderr.write(" | ".join(["restride", problem.key, *words]) + "\n")
            return result

        return run_aloud
