"""Running a case in its mode, and benchdnn's lines for what came of it."""

from __future__ import annotations

import collections
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from restride.drivers.benchdnn.cases import Case
from restride.drivers.runner import SkipError, Trial
from restride.drivers.verdict import Verdict
from restride.errors import Error

_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
_COUNTS = ("tests", "passed", "skipped", "mistrusted", "unimplemented", "invalid_arguments", "failed", "listed")


@dataclass
class Result:
    case: Case
    status: str = "LISTED"
    reason: str = ""
    verdict: Verdict | None = None
    nbytes: int = 0
    planning: float = 0.0  # this and the next two are in seconds
    elapsed: float = 0.0
    times: list[float] = field(default_factory=list)

    def lines(self, index: int) -> Iterator[str]:
        notes = f" ({self.reason})" * bool(self.reason)
        if self.verdict and not self.verdict.ok:
            yield from (f"  {mismatch}" for mismatch in self.verdict.first)
            notes += f" (errors:{self.verdict.errors} total:{self.verdict.total})"
        yield f"{index}:{self.status}{notes} ({self.elapsed * 1e3:.0f} ms) __REPRO: {self.case.command}"
        if self.times:
            yield re.sub(r"%([-0+]?)([KMG]?)(\w+)%", self._field, self.case.options["perf-template"])

    def _field(self, match: re.Match[str]) -> str:
        """These problems do next to no arithmetic, so an operation is a byte moved, and flops are bandwidth."""
        which, unit, name = match.groups()
        seconds = {"0": statistics.fmean, "+": max}.get(which, min)(self.times)  # type: ignore[operator]
        numbers = {"time": seconds * 1e3, "ctime": self.planning * 1e3, "ops": self.nbytes, "iobytes": self.nbytes}
        numbers["flops"] = numbers["bw"] = self.nbytes / seconds
        words = {"engine": "cpu", "impl": "restride", "name": self.case.name, "prb": self.case.command}
        words |= {"driver": self.case.driver, "desc": "x".join(map(str, self.case.shape))}
        return f"{numbers[name] / _UNITS[unit]:g}" if name in numbers else words.get(name, match[0])

    def as_dict(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"status": self.status, "reason": self.reason, "repro": self.case.command}
        if self.verdict:
            facts |= {"errors": self.verdict.errors, "total": self.verdict.total, "first": self.verdict.first}
        if self.times:
            facts |= {
                "bytes": self.nbytes,
                "min_ms": min(self.times) * 1e3,
                "avg_ms": statistics.fmean(self.times) * 1e3,
            }
        return facts


def run(case: Case, index: int = 0) -> Result:
    mode, result, start = case.options["mode"], Result(case), time.perf_counter()
    if index < case.options["start"]:
        return Result(case, "SKIPPED", "before --start")
    if mode == "l":
        return result
    try:
        trial = Trial(case.task(), checked="c" in mode)
        result.nbytes, result.planning = trial.task.nbytes, trial.planning_time
        if "c" in mode:
            result.verdict = trial.check()
            result.status = "PASSED" if result.verdict.ok else "FAILED"
        else:
            trial.run()
            result.status = "EXECUTED" if mode == "r" else "PASSED"
        if "p" in mode or mode == "f":
            fixed, most = case.options["fix-times-per-prb"], case.options["max-ms-per-prb"] / 1e3
            result.times = trial.times(0, fixed) if fixed > 0 else trial.times(0.01 if mode == "f" else most, 5)
    except (SkipError, MemoryError) as skip:
        result.status, result.reason = "SKIPPED", str(skip) if isinstance(skip, SkipError) else "not enough memory"
    except Error as error:
        result.status, result.reason = "INVALID_ARGUMENTS", str(error)
    result.elapsed = time.perf_counter() - start
    return result


class Summary:
    def __init__(self) -> None:
        self.counts, self.skips = dict.fromkeys(_COUNTS, 0), collections.Counter[str]()
        self._least = self._mean = 0.0

    def add(self, result: Result) -> None:
        name = result.status.lower().replace("executed", "passed")
        for counted in ("tests", name, *["failed"] * (name == "invalid_arguments")):
            self.counts[counted] += 1
        self.skips.update([result.reason] * (name == "skipped"))
        if result.times:
            self._least += min(result.times)
            self._mean += statistics.fmean(result.times)

    def lines(self) -> Iterator[str]:
        yield " ".join(f"{name}:{count}" for name, count in self.counts.items())
        if self._least:
            yield f"total perf: min(ms):{self._least * 1e3:g} avg(ms):{self._mean * 1e3:g}"
