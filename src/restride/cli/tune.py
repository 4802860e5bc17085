"""The `restride tune` command, which searches for a faster schedule for one problem."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

import restride as rs
from restride.cli.options import AsJson, Axes, ElementType, SourceFormat, TargetFormat, TargetType, Threads
from restride.cli.output import print_json
from restride.cli.problems import ProblemText, parse_problem


def tune(
    problem: ProblemText,
    source: SourceFormat = None,
    target: TargetFormat = None,
    dtype: ElementType = None,
    to_dtype: TargetType = None,
    axes: Axes = None,
    seconds: Annotated[float, typer.Option(help="How long to search.")] = 3.0,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Search for a faster schedule for one problem, and store it for this CPU.

    Example: restride tune 4096x4096 --from ab --to ba --dtype f32
    """
    if threads is not None:
        rs.set_threads(threads)
    tuning = rs.tune(parse_problem(problem, source, target, dtype, to_dtype, axes), seconds)
    if as_json:
        print_json(dataclasses.asdict(tuning) | {"kept": tuning.kept})
    else:
        print(tuning)
