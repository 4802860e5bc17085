"""Running a benchdnn case in its mode, and formatting the result as benchdnn does."""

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
from restride.drivers.benchdnn.cases import IMPLEMENTATION, BenchdnnCase
from restride.drivers.benchdnn.options import DRIVER_OPTIONS
from restride.drivers.runner import SkipError, Trial
from restride.drivers.verdict import Verdict
from restride.errors import Error

# How long each problem is timed for, by default and under --mode=F.
_DEFAULT_MILLISECONDS = 3000
_FAST_MILLISECONDS = 10

_COUNTER_NAMES = ("tests", "passed", "skipped", "mistrusted", "unimplemented", "invalid_arguments", "failed", "listed")


@dataclass
class CaseResult:
    case: BenchdnnCase
    status: str = "LISTED"
    reason: str = ""
    verdict: Verdict | None = None
    nbytes: int = 0
    planning_seconds: float = 0.0
    elapsed_seconds: float = 0.0
    times: list[float] = field(default_factory=list)  # of the timed runs, in seconds

    def lines(self, index: int) -> Iterator[str]:
        """Yield any mismatches, the status line and, if the case was timed, the timing line."""
        details = f" ({self.reason})" if self.reason else ""
        if self.verdict and not self.verdict.ok:
            yield from (f"  {mismatch}" for mismatch in self.verdict.first)
            details += f" (errors:{self.verdict.errors} total:{self.verdict.total})"
        yield f"{index}:{self.status}{details} ({self.elapsed_seconds * 1e3:.0f} ms) __REPRO: {self.case.command}"
        if self.times:
            times = {"-": min(self.times), "0": statistics.fmean(self.times), "+": max(self.times)}
            numbers = {statistic: self._number_fields(seconds) for statistic, seconds in times.items()}
            yield templates.fill_template(self.case.options["perf-template"], self._text_fields(index), numbers)

    def _number_fields(self, seconds: float) -> dict[str, float]:
        """Return the numeric fields of the timing line.

        These problems do almost no arithmetic, so an operation is defined as a byte moved, and flops equal bandwidth.
        """
        return {
            "time": seconds * 1e3,
            "ctime": self.planning_seconds * 1e3,
            **dict.fromkeys(("ops", "iobytes"), self.nbytes),
            **dict.fromkeys(("flops", "bw"), self.nbytes / seconds),
        }

    def _text_fields(self, index: int) -> dict[str, str]:
        case = self.case
        options = {name: case.texts.get(name, "") for name in templates.OPTION_FIELDS}
        for shared_option, per_side_options in (("dt", ("sdt", "ddt")), ("tag", ("stag", "dtag"))):
            if options[shared_option]:
                options |= dict.fromkeys(per_side_options, options[shared_option])
        attributes = [
            f"--{name}={case.texts[name]}"
            for name, option in DRIVER_OPTIONS[case.driver].items()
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
        report: dict[str, Any] = {"status": self.status, "reason": self.reason, "repro": self.case.command}
        if self.verdict:
            report |= {"errors": self.verdict.errors, "total": self.verdict.total, "first": self.verdict.first}
        if self.times:
            report |= {
                "bytes": self.nbytes,
                "min_ms": min(self.times) * 1e3,
                "avg_ms": statistics.fmean(self.times) * 1e3,
            }
        return report


def run(case: BenchdnnCase, index: int = 0) -> CaseResult:
    """List, run, check or time a case, as its `--mode` says. `index` is the case's position, for `--start`."""
    mode = case.options["mode"]
    result = CaseResult(case)
    start = time.perf_counter()
    if index < case.options["start"]:
        return CaseResult(case, "SKIPPED", "before --start")
    if mode == "l":
        return result
    try:
        with _thread_limit(case.options["ctx-init"].threads):
            trial = Trial(case.task(), checked="c" in mode, checks_memory=case.options["mem-check"])
        result.nbytes = trial.task.nbytes
        result.planning_seconds = trial.planning_time
        with _thread_limit(case.options["ctx-exe"].threads):
            if "c" in mode:
                result.verdict = trial.check()
                result.status = "PASSED" if result.verdict.ok else "FAILED"
            else:
                trial.run()
                result.status = "EXECUTED" if mode == "r" else "PASSED"
            if case.is_timed:
                result.times = _measure(trial, case)
    except (SkipError, MemoryError) as error:
        result.status = "SKIPPED"
        result.reason = str(error) if isinstance(error, SkipError) else "not enough memory"
    except Error as error:
        result.status = "INVALID_ARGUMENTS"
        result.reason = str(error)
    result.elapsed_seconds = time.perf_counter() - start
    return result


def _measure(trial: Trial, case: BenchdnnCase) -> list[float]:
    if runs := case.options["fix-times-per-prb"]:
        return trial.times(seconds=0, min_runs=runs)
    default = _FAST_MILLISECONDS if case.options["mode"] == "f" else _DEFAULT_MILLISECONDS
    milliseconds = case.options["max-ms-per-prb"] or default
    return trial.times(seconds=milliseconds / 1e3, min_runs=5)


@contextlib.contextmanager
def _thread_limit(count: int | None) -> Iterator[None]:
    previous = get_threads()
    set_threads(count or previous)
    try:
        yield
    finally:
        set_threads(previous)


class RunSummary:
    """The totals that benchdnn prints after the last case."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTER_NAMES, 0)
        self.skip_reasons = collections.Counter[str]()
        self._total_min_seconds = 0.0
        self._total_mean_seconds = 0.0
        self._failures: list[str] = []  # the lines that --summary=failures repeats

    def add(self, result: CaseResult) -> None:
        index = self.counts["tests"]
        counter = "passed" if result.status == "EXECUTED" else result.status.lower()
        self.counts["tests"] += 1
        self.counts[counter] += 1
        if counter == "invalid_arguments":
            self.counts["failed"] += 1
        if counter == "skipped":
            self.skip_reasons[result.reason] += 1
        if counter in ("failed", "invalid_arguments") and result.case.options["summary"]:
            self._failures.append(f"{index}:{result.status} __REPRO: {result.case.command}")
        if result.times:
            self._total_min_seconds += min(result.times)
            self._total_mean_seconds += statistics.fmean(result.times)

    def lines(self) -> Iterator[str]:
        if self._failures:
            yield "Failed cases:"
            yield from self._failures
        yield " ".join(f"{name}:{count}" for name, count in self.counts.items())
        if self._total_min_seconds:
            yield f"total perf: min(ms):{self._total_min_seconds * 1e3:g} avg(ms):{self._total_mean_seconds * 1e3:g}"
