"""Running a case in its mode, and benchdnn's lines for what came of it."""

from __future__ import annotations

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from restride.cpu.pool import get_threads, set_threads
from restride.drivers.benchdnn import templates
from restride.drivers.benchdnn.cases import IMPLEMENTATION, Case
from restride.drivers.benchdnn.options import DRIVERS
from restride.drivers.runner import SkipError, Trial
from restride.drivers.verdict import Verdict
from restride.errors import Error

_DEFAULT_MILLISECONDS, _FAST_MILLISECONDS = 3000, 10  # of timing for each problem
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
            times = {"-": min(self.times), "0": statistics.fmean(self.times), "+": max(self.times)}
            numbers = {sign: self._number_fields(seconds) for sign, seconds in times.items()}
            yield templates.filled(self.case.options["perf-template"], self._text_fields(index), numbers)

    def _number_fields(self, seconds: float) -> dict[str, float]:
        """These problems do next to no arithmetic, so an operation is a byte moved, and flops are bandwidth."""
        return {
            "time": seconds * 1e3,
            "ctime": self.planning * 1e3,
            **dict.fromkeys(("ops", "iobytes"), self.nbytes),
            **dict.fromkeys(("flops", "bw"), self.nbytes / seconds),
        }

    def _text_fields(self, index: int) -> dict[str, str]:
        case = self.case
        options = {name: case.texts.get(name, "") for name in templates.OPTION_FIELDS}
        for both, sides in (("dt", ("sdt", "ddt")), ("tag", ("stag", "dtag"))):
            if options[both]:
                options |= dict.fromkeys(sides, options[both])
        attributes = [
            f"--{name}={case.texts[name]}"
            for name, option in DRIVERS[case.driver].items()
            if name.startswith("attr-") and case.texts[name] != option.default
        ]
        return {
            **options,
            **dict.fromkeys(("desc", "DESC"), "x".join(map(str, case.shape))),
            "engine": "cpu",
            "impl": IMPLEMENTATION,
            "driver": case.driver,
            "idx": str(index),
            "name": case.name,
            "prb": case.command,
            "attr": " ".join(attributes),
            "flags": case.texts.get("oflag", ""),
        }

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
        with _limited_threads(case.options["ctx-init"].threads):
            trial = Trial(case.task(), checked="c" in mode, checks_memory=case.options["mem-check"])
        result.nbytes, result.planning = trial.task.nbytes, trial.planning_time
        with _limited_threads(case.options["ctx-exe"].threads):
            if "c" in mode:
                result.verdict = trial.check()
                result.status = "PASSED" if result.verdict.ok else "FAILED"
            else:
                trial.run()
                result.status = "EXECUTED" if mode == "r" else "PASSED"
            if case.is_timed:
                result.times = _times(trial, case)
    except (SkipError, MemoryError) as skip:
        result.status, result.reason = "SKIPPED", str(skip) if isinstance(skip, SkipError) else "not enough memory"
    except Error as error:
        result.status, result.reason = "INVALID_ARGUMENTS", str(error)
    result.elapsed = time.perf_counter() - start
    return result


def _times(trial: Trial, case: Case) -> list[float]:
    if runs := case.options["fix-times-per-prb"]:
        return trial.times(0, runs)
    default = _FAST_MILLISECONDS if case.options["mode"] == "f" else _DEFAULT_MILLISECONDS
    return trial.times((case.options["max-ms-per-prb"] or default) / 1e3, 5)


@contextlib.contextmanager
def _limited_threads(count: int | None) -> Iterator[None]:
    before = get_threads()
    set_threads(count or before)
    try:
        yield
    finally:
        set_threads(before)


class Summary:
    def __init__(self) -> None:
        self.counts, self.skips = dict.fromkeys(_COUNTS, 0), collections.Counter[str]()
        self._least = self._mean = 0.0
        self._failures = list[str]()  # the lines that --summary=failures repeats

    def add(self, result: Result) -> None:
        name = result.status.lower().replace("executed", "passed")
        for counted in ("tests", name, *["failed"] * (name == "invalid_arguments")):
            self.counts[counted] += 1
        self.skips.update([result.reason] * (name == "skipped"))
        if name in ("failed", "invalid_arguments") and result.case.options["summary"]:
            self._failures.append(f"{self.counts['tests'] - 1}:{result.status} __REPRO: {result.case.command}")
        if result.times:
            self._least += min(result.times)
            self._mean += statistics.fmean(result.times)

    def lines(self) -> Iterator[str]:
        if self._failures:
            yield "Failed cases:"
            yield from self._failures
        yield " ".join(f"{name}:{count}" for name, count in self.counts.items())
        if self._least:
            yield f"total perf: min(ms):{self._least * 1e3:g} avg(ms):{self._mean * 1e3:g}"
