"""Totals of a oneDNN or MIOpen log, kept in bounded memory, and replay of the log's reorders and softmaxes."""

from __future__ import annotations

import collections
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from restride.drivers import miopen, verbose
from restride.drivers.runner import Task, Trial
from restride.errors import Error
from restride.support.texts import escaped

MAX_DISTINCT_CALLS = 20_000
MAX_LINE_LENGTH = 65_535  # in characters; `lines_of` yields a longer line in pieces
MAX_CALL_LENGTH = 4096  # in characters; only reorders and softmaxes are kept, so only they are limited
_MAX_BAD_LINES_SHOWN = 5
_MIOPEN_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?\s+([a-z]\w*\s+-.*)")


class MIOpenCall(NamedTuple):
    """A logged MIOpenDriver softmax command. It has the same interface as `verbose.OneDnnCall`."""

    text: str
    kind: str = "softmax"

    def __str__(self) -> str:
        return self.text

    @property
    def is_understood(self) -> bool:
        """Whether the command is complete. MIOpen always logs all nine flags, so defaults would hide a cut line."""
        words = self.text.split()
        return len(miopen.parse(words).directions) == 1 and "-B" in words

    def task(self) -> Task:
        command = miopen.parse(self.text.split())
        return command.task(command.directions[0])


LoggedCall = verbose.OneDnnCall | MIOpenCall


@dataclass(slots=True)
class CallTotal:
    calls: int = 0
    milliseconds: float = 0.0

    def add(self, milliseconds: float) -> None:
        self.calls += 1
        self.milliseconds += milliseconds


class LogSummary:
    """The number of calls in a log and their logged time, by kind of primitive and by distinct problem."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.by_kind = {kind: CallTotal() for kind in ("reorder", "softmax", "other")}
        self.by_call = collections.defaultdict[LoggedCall, CallTotal](CallTotal)
        self.dropped_calls = 0  # counted in `by_kind`, but evicted from `by_call` to bound its size
        self.bad_line_count = 0
        self.first_bad_lines: list[tuple[int, str]] = []  # (line number, text)
        for number, line in enumerate(lines, 1):
            try:
                self._add_line(line.removesuffix("\n"))
            except ValueError:
                self.bad_line_count += 1
                if self.bad_line_count <= _MAX_BAD_LINES_SHOWN:
                    self.first_bad_lines.append((number, escaped(line.strip()[:300])))

    def _add_line(self, line: str) -> None:
        """Count the execution that a line records, if any. Raise `ValueError` if the line is not understood."""
        execution = _parse_line(line)
        if execution is None:
            return
        call, milliseconds = execution
        if call is None:
            self.by_kind["other"].add(milliseconds)
            return
        if call not in self.by_call and (sum(map(len, call)) > MAX_CALL_LENGTH or not call.is_understood):
            raise ValueError(line)
        self.by_kind[call.kind].add(milliseconds)
        self.by_call[call].add(milliseconds)
        if len(self.by_call) > MAX_DISTINCT_CALLS:
            for cheap_call, _ in self.ranked()[MAX_DISTINCT_CALLS // 2 :]:
                self.dropped_calls += self.by_call.pop(cheap_call).calls

    def ranked(self) -> list[tuple[LoggedCall, CallTotal]]:
        """Return the distinct calls in descending order of logged time, and then of call count."""
        return sorted(self.by_call.items(), key=lambda item: (-item[1].milliseconds, -item[1].calls))

    def share(self, kind: str) -> float | None:
        """Return a kind's fraction of the logged time, or None if the log has no times, as is the case for MIOpen."""
        logged_time = sum(total.milliseconds for total in self.by_kind.values())
        return self.by_kind[kind].milliseconds / logged_time if logged_time else None


def _parse_line(line: str) -> tuple[LoggedCall | None, float] | None:
    """Parse a line of either library's log. The result has the same meaning as that of `verbose.parse`."""
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(line)
    if prefix := verbose.PREFIX.search(line):
        return verbose.parse(line[prefix.end() :].rstrip())
    if command := _MIOPEN_COMMAND.search(line):
        words = command[1].split()
        call = MIOpenCall(" ".join(words)) if words[0].startswith("softmax") else None
        return call, 0.0
    return None


class ReplayResult(NamedTuple):
    status: str
    reason: str = ""
    seconds: float | None = None


def replay_call(call: LoggedCall) -> ReplayResult:
    """Check a logged call against the reference implementation, and time it if it passes."""
    try:
        trial = Trial(call.task())
        verdict = trial.check()
    except MemoryError:
        return ReplayResult("SKIPPED", "not enough memory")
    except Error as error:
        return ReplayResult("SKIPPED", str(error))
    if not verdict.ok:
        return ReplayResult("FAILED", f"{verdict.errors} wrong, first at {verdict.first[0]}")
    return ReplayResult("PASSED", seconds=statistics.median(trial.times(seconds=0.01, min_runs=3)))
