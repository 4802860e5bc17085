"""MIOpenDriver's softmax: its flags, and its lines."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from restride.drivers.runner import Task, Trial
from restride.drivers.verdict import Verdict
from restride.errors import LayoutError
from restride.layout import Layout
from restride.notation.diagnostics import suggestion
from restride.problem import SoftmaxBackwardProblem, SoftmaxProblem

OPERATIONS = {"softmax": "f32", "softmaxfp16": "f16", "softmaxbfp16": "bf16"}

_COUNT, _SWITCH = range(1, 2**63), range(2)
# The long name, the letter, the default, and the whole numbers that it takes, or None for any finite number.
_FLAGS = (
    ("batchsize", "n", 100, _COUNT),
    ("in_channels", "c", 3, _COUNT),
    ("in_h", "H", 32, _COUNT),
    ("in_w", "W", 32, _COUNT),
    ("forw", "F", 0, range(3)),
    ("algorithm", "a", 1, range(3)),
    ("mode", "m", 1, _SWITCH),
    ("alpha", "A", 1.0, None),
    ("beta", "B", 0.0, None),
    ("iter", "i", 10, range(1, 10**9)),
    ("verify", "V", 1, _SWITCH),
    ("time", "t", 0, _SWITCH),
    ("wall", "w", 0, _SWITCH),
)
_SPELLINGS = {spelling: flag for flag in _FLAGS for spelling in (f"--{flag[0]}", f"-{flag[1]}")}


class Command(NamedTuple):
    dtype: str
    flags: dict[str, Any]

    @property
    def directions(self) -> tuple[str, ...]:
        return (("Forward", "Backward"), ("Forward",), ("Backward",))[int(self.flags["forw"])]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.flags[name] for name in ("batchsize", "in_channels", "in_h", "in_w"))

    def task(self, direction: str) -> Task:
        """FAST differs from ACCURATE only in that it may overflow, so both are run accurately."""
        flags = self.flags
        layout = Layout(self.shape, dtype=self.dtype)
        axis, log, accumulate = (1,) if flags["mode"] else (1, 2, 3), flags["algorithm"] == 2, bool(flags["beta"])
        values = {name: flags[name] for name, unchanged in (("alpha", 1), ("beta", 0)) if flags[name] != unchanged}
        if direction == "Forward":
            return Task(SoftmaxProblem(layout, layout, axis, log=log, accumulate=accumulate), values)
        return Task(SoftmaxBackwardProblem(layout, layout, layout, axis, log=log, accumulate=accumulate), values)


def parse(words: Sequence[str]) -> Command:
    """The words after `MIOpenDriver`."""
    operation, *rest = words or [""]
    if operation not in OPERATIONS:
        raise LayoutError(f"The first word is one of {', '.join(OPERATIONS)}, and not {operation!r}.")
    flags = {name: default for name, _, default, _ in _FLAGS}
    for word, text in zip(rest[::2], [*rest[1::2], ""], strict=False):
        if word not in _SPELLINGS:
            known = suggestion(word, _SPELLINGS) or f" It has {' '.join(f'-{flag[1]}' for flag in _FLAGS)}."
            raise LayoutError(f"{operation} has no flag {word!r}.{known}")
        name, _, _, allowed = _SPELLINGS[word]
        try:
            flags[name] = float(text) if allowed is None else int(text)
            fine = math.isfinite(flags[name]) if allowed is None else flags[name] in allowed
        except ValueError:
            fine = False
        if not fine:
            takes = "a finite number" if allowed is None else f"a whole number from {allowed[0]} to {allowed[-1]}"
            raise LayoutError(f"{word} takes {takes} as the next word, and not {text!r}.")
    return Command(OPERATIONS[operation], flags)


class Result(NamedTuple):
    direction: str
    verdict: Verdict | None
    first_call: float  # in seconds, planning included
    mean: float  # of the later calls, if there are any

    def lines(self, flags: dict[str, Any]) -> Iterator[str]:
        """Scripts look for these very words, so they say GPU even on a CPU."""
        name = f"{self.direction} Softmax"
        if flags["wall"]:
            overhead = f", First Call Overhead: {(self.first_call - self.mean) * 1e3:f} ms" * (flags["iter"] > 1)
            yield f"Wall-clock Time {name} Elapsed: {self.mean * 1e3:f} ms{overhead}"
        if flags["time"]:
            yield f"GPU Kernel Time {name} Elapsed: {self.mean * 1e3:f} ms"
        if self.verdict and self.verdict.ok:
            yield f"{name} Verifies on CPU and GPU (err={self.verdict.rms:f})"
        elif self.verdict:
            yield from (f"  {mismatch}" for mismatch in self.verdict.first)
            yield f"{name} FAILED: {self.verdict.rms:g}"


def run(command: Command, direction: str) -> Result:
    """The check is of one call, so that `beta` is applied once."""
    trial = Trial(command.task(direction), checked=bool(command.flags["verify"]))
    verdict = trial.check() if command.flags["verify"] else None
    first, *later = trial.times(0, command.flags["iter"])
    return Result(direction, verdict, trial.planning_time + first, statistics.fmean(later or [first]))
