"""Adding up a log of oneDNN's or MIOpen's in bounded memory, and running its reorders and softmaxes here."""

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

MOST_DISTINCT = 20_000
LONGEST_LINE = 65_535  # characters: `lines_of` gives a longer one in parts
LONGEST_CALL = 4096  # characters of a reorder or a softmax, which are kept
_MOST_SHOWN = 5
_MIOPEN = re.compile(r"MIOpenDriver(?:\.exe)?\s+([a-z]\w*\s+-.*)")


class MIOpenCall(NamedTuple):
    text: str
    kind: str = "softmax"

    def __str__(self) -> str:
        return self.text

    @property
    def is_understood(self) -> bool:
        """The log always has all nine flags, so defaults would only hide a cut."""
        words = self.text.split()
        return len(miopen.parse(words).directions) == 1 and "-B" in words

    def task(self) -> Task:
        command = miopen.parse(self.text.split())
        return command.task(command.directions[0])


Call = verbose.Call | MIOpenCall


@dataclass(slots=True)
class Total:
    calls: int = 0
    milliseconds: float = 0.0


class Log:
    def __init__(self, lines: Iterable[str]) -> None:
        self.kinds = {kind: Total() for kind in ("reorder", "softmax", "other")}
        self.distinct = collections.defaultdict[Call, Total](Total)
        self.dropped = 0  # calls that count in `kinds`, but whose problems were too many to keep
        self.faults, self.first_faults = 0, list[tuple[int, str]]()
        for number, line in enumerate(lines, 1):
            try:
                self._read(line.removesuffix("\n"))
            except ValueError:
                self.faults += 1
                self.first_faults += [(number, escaped(line.strip()[:300]))] if self.faults <= _MOST_SHOWN else []

    def _read(self, line: str) -> None:
        call: Call | None
        if len(line) > LONGEST_LINE:
            raise ValueError(line)
        if prefix := verbose.PREFIX.search(line):
            if (parsed := verbose.parse(line[prefix.end() :].rstrip())) is None:
                return
            call, milliseconds = parsed
        elif command := _MIOPEN.search(line):
            words, milliseconds = command[1].split(), 0.0
            call = MIOpenCall(" ".join(words)) if words[0].startswith("softmax") else None
        else:
            return
        if call and call not in self.distinct and (sum(map(len, call)) > LONGEST_CALL or not call.is_understood):
            raise ValueError(line)
        for total in (self.kinds[call.kind], self.distinct[call]) if call else (self.kinds["other"],):
            total.calls += 1
            total.milliseconds += milliseconds
        if len(self.distinct) > MOST_DISTINCT:
            for cheap, _ in self.ranked()[MOST_DISTINCT // 2 :]:
                self.dropped += self.distinct.pop(cheap).calls

    def ranked(self) -> list[tuple[Call, Total]]:
        return sorted(self.distinct.items(), key=lambda item: (-item[1].milliseconds, -item[1].calls))

    def share(self, kind: str) -> float | None:
        """Of all the logged time. MIOpen logs none."""
        whole = sum(total.milliseconds for total in self.kinds.values())
        return self.kinds[kind].milliseconds / whole if whole else None


class Outcome(NamedTuple):
    status: str
    reason: str = ""
    seconds: float | None = None


def replayed(call: Call) -> Outcome:
    try:
        trial = Trial(call.task())
        verdict = trial.check()
    except (Error, MemoryError) as error:
        return Outcome("SKIPPED", "not enough memory" if isinstance(error, MemoryError) else str(error))
    if not verdict.ok:
        return Outcome("FAILED", f"{verdict.errors} wrong, first at {verdict.first[0]}")
    return Outcome("PASSED", "", statistics.median(trial.times(0.01, 3)))
