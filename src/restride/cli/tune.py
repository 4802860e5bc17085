"""The `restride tune` command, which searches for a faster schedule for one problem."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

import restride as rs
from restride.cli.options import AsJson, Axes, ElementType, SourceFormat, TargetFormat, TargetType, Threads
from restride.cli.output import print_json
from restride.notation.text import cleaned, parse_shape
from restride.problem import Problem, parse_key


def tune(
    problem: Annotated[str, typer.Argument(help="A shape, or any problem's key as RESTRIDE_VERBOSE=1 prints it.")],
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
    parsed_problem: Problem
    is_key = "=" in problem
    if not is_key:
        shape = parse_shape(problem)
        dtype = dtype or "f32"
        src = rs.Layout(shape, source, dtype=dtype, axes=axes)
        parsed_problem = rs.ReorderProblem(src, rs.Layout(shape, target, dtype=to_dtype or dtype, axes=axes))
    elif source or target or dtype or to_dtype or axes:
        raise rs.LayoutError("A key is a whole problem. Leave out --from, --to, --dtype, --to-dtype and --axes.")
    else:
        parsed_problem = parse_key(cleaned(problem))
    tuning = rs.tune(parsed_problem, seconds)
    if as_json:
        print_json(dataclasses.asdict(tuning) | {"kept": tuning.kept})
    else:
        print(tuning)
