"""`restride bench`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from restride.cli.options import AsJson, Axes, ElementType, SourceFormat, TargetFormat, Threads
from restride.cli.output import Exit, duration, print_json, print_table, with_progress
from restride.cpu.pool import get_threads, set_threads
from restride.cpu.target import host
from restride.drivers.bench import REAL_SHAPES, BenchCase, BenchResult, measure
from restride.drivers.devices import torch_for
from restride.errors import LayoutError
from restride.notation.text import parse_shape
from restride.runtime.backends import checked_device


def bench(
    shape: Annotated[
        str | None, typer.Argument(help="The logical shape. Without it, a set of real shapes is run.")
    ] = None,
    source: SourceFormat = None,
    target: TargetFormat = None,
    dtype: ElementType = None,
    axes: Axes = None,
    softmax: Annotated[int | None, typer.Option(metavar="AXIS", help="Run a softmax over this axis.")] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda for an NVIDIA or AMD GPU.")] = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check a reorder or a softmax, and time it beside a plain copy and NumPy, or on a GPU torch.

    Example: restride bench 32x64x56x56 --from nchw --to nChw16c --dtype f16
    """
    if threads is not None and device != "cpu":
        raise LayoutError(f"--threads counts CPU threads, and has no effect on {device}. Remove it.")
    if threads is not None:
        set_threads(threads)
    if shape is None and (source or target or dtype or axes or softmax is not None):
        raise LayoutError("--from, --to and the like describe one problem, which needs a shape such as 8x64x56x56.")
    where, peer = f"CPU {host().cpu}, threads {get_threads()}", "NumPy"
    if device != "cpu":
        (torch, home), peer = torch_for(checked_device(device)), "torch"
        where = "Triton's interpreter, whose times mean nothing" if home == "cpu" else torch.cuda.get_device_name(home)
    cases: Sequence[BenchCase] = REAL_SHAPES
    if shape is not None:
        target = target or (None if softmax is None else source)
        cases = [BenchCase("", parse_shape(shape), dtype or "f32", source, target, axes, softmax)]
        if 0 in cases[0].shape:
            raise LayoutError(f"A tensor of {shape} has no elements to check or time. Give sizes of 1 or more.")
    results = [(case, measure(case, device)) for case in with_progress(cases, "Checking and timing")]
    if as_json:
        rows = [case._asdict() | {"ok": r.verdict.ok, "bytes": r.nbytes, "seconds": r.seconds} for case, r in results]
        print_json({"device": where, "cpu": host().cpu, "threads": get_threads(), "cases": rows})
    else:
        headers = ("case", "formats", "check", "time", "GB/s", f"vs {peer}", "of copy")
        print_table(headers, [_row(case, result, peer.lower()) for case, result in results], text_columns=3)
        print(f"{where}. GB/s counts bytes read and written.")
    for case, result in results:
        if not result.verdict.ok:
            print(
                f"{case.shape}: {result.verdict.errors} wrong slots, first {result.verdict.first[0]}", file=sys.stderr
            )
    raise typer.Exit(Exit.FINE if all(result.verdict.ok for _, result in results) else Exit.FAILED)


def _row(case: BenchCase, result: BenchResult, peer: str) -> tuple[str, ...]:
    own = result.seconds["restride"]
    return (
        f"{case.dtype} {'x'.join(map(str, case.shape))} {case.name}".strip(),
        f"{case.source or 'row-major'} > {case.target or 'row-major'}" + ", softmax" * (case.softmax is not None),
        "ok" if result.verdict.ok else "FAILED",
        duration(own),
        f"{result.nbytes / own / 1e9:.1f}",
        f"{result.seconds[peer] / own:.1f}x" if peer in result.seconds else "-",
        f"{result.seconds['copy'] / own:.0%}",
    )
