"""`restride replay`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from restride.cli.options import AsJson, Threads
from restride.cli.output import Exit, duration, print_json, print_table, progress_bar, with_progress
from restride.cpu.pool import get_threads, set_threads
from restride.cpu.target import host
from restride.drivers.replay import Call, Log, Outcome, Total, replayed
from restride.errors import FileError
from restride.support.texts import lines_of

_CAVEAT = "Logged times are single runs, perhaps from another machine."


def replay(
    log: Annotated[
        str, typer.Argument(help="A log of ONEDNN_VERBOSE or MIOPEN_ENABLE_LOGGING_CMD, or - for stdin.")
    ] = "-",
    top: Annotated[int | None, typer.Option(min=0, metavar="N", help="Run only the N costliest problems.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Rank a log's reorders and softmaxes by time, then check and time each one here. Exit 1 if one fails.

    Exit 2 if none could be checked. --top 0 asks for the totals alone.

    Example: ONEDNN_VERBOSE=1 python model.py | restride replay --top 10
    """
    if threads is not None:
        set_threads(threads)
    if log == "-" and sys.stdin.isatty():
        raise FileError("Give a log's name, or pipe one in.")
    read = Log(_lines(log))
    if not any(total.calls for total in read.kinds.values()):
        raise FileError(
            "\n".join(
                [f"{log} tells of no run. Log with ONEDNN_VERBOSE=1 or MIOPEN_ENABLE_LOGGING_CMD=1.", *_faults(read)]
            )
        )
    rows = [(call, total, replayed(call)) for call, total in with_progress(read.ranked()[:top], "Replaying")]
    if as_json:
        print_json(_facts(read, rows))
    else:
        _print(read, rows)
    if top != 0 and all(outcome.status == "SKIPPED" for *_, outcome in rows):
        cause = "every problem was skipped" if rows else f"{log} has no reorder and no softmax"
        raise FileError(f"Nothing was checked, because {cause}. For the totals alone, pass --top 0.")
    raise typer.Exit(Exit.FAILED if any(outcome.status == "FAILED" for *_, outcome in rows) else Exit.FINE)


def _lines(name: str) -> Iterator[str]:
    """Of a line that comes in parts, only the first, which is enough to refuse it."""
    is_first = True
    with (
        contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream,
        progress_bar("Reading") as progress,
    ):
        size = Path(name).stat().st_size if name != "-" and stream.seekable() else None
        for number, line in enumerate(lines_of(cast(io.BufferedReader, stream))):
            if number % 4096 == 0:
                progress(stream.tell() if size else 0, size)
            if is_first:
                yield line
            is_first = line.endswith("\n")


def _faults(log: Log) -> list[str]:
    head = [f"{log.faults} line{'s were' if log.faults > 1 else ' was'} not understood:"] * bool(log.faults)
    more = [f"  and {log.faults - len(log.first_faults)} more"] * (log.faults > len(log.first_faults))
    return [*head, *[f"  line {number}: {text}" for number, text in log.first_faults], *more]


def _print(log: Log, rows: list[tuple[Call, Total, Outcome]]) -> None:
    table = [
        (
            f"{call.kind} {call}",
            outcome.status + f" ({outcome.reason})" * bool(outcome.reason),
            str(total.calls),
            *[duration(total.milliseconds / 1e3 / n) if total.milliseconds else "-" for n in (1, total.calls)],
            "-" if outcome.seconds is None else duration(outcome.seconds),
        )
        for call, total, outcome in rows
    ]
    if table:
        print_table(("problem", "check", "calls", "logged", "a call", "here"), table, text_columns=2)
    for kind, name in (("reorder", "Reorders"), ("softmax", "Softmaxes"), ("other", "Others")):
        total, share = log.kinds[kind], log.share(kind)
        timed = "" if share is None else f", {duration(total.milliseconds / 1e3)}, {share:.1%} of the logged time"
        print(f"{name}: {total.calls} calls{timed}.")
    print(
        _CAVEAT if log.share("other") is not None else "This log has no times, so problems are ranked by their calls."
    )
    print(f"Times here are medians of warm runs on {host().cpu}, with up to {get_threads()} threads.")
    if log.dropped:
        print(f"There were too many distinct problems to keep. {log.dropped} cheap calls count only in the totals.")
    for line in _faults(log):
        print(line)


def _facts(log: Log, rows: list[tuple[Call, Total, Outcome]]) -> dict[str, Any]:
    return {
        "totals": {kind: dataclasses.asdict(total) | {"share": log.share(kind)} for kind, total in log.kinds.items()},
        "problems": [
            {"kind": call.kind, "problem": str(call), **dataclasses.asdict(total), **outcome._asdict()}
            for call, total, outcome in rows
        ],
        "dropped_calls": log.dropped,
        "not_understood": {"count": log.faults, "first": [{"line": n, "text": t} for n, t in log.first_faults]},
        "note": _CAVEAT,
    }
