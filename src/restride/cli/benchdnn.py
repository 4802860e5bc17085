"""The `restride benchdnn` command, which runs benchdnn's command lines."""

from __future__ import annotations

import typer

from restride.cli.options import AsJson
from restride.cli.output import ExitCode, print_json, progress_bar
from restride.drivers.benchdnn import results
from restride.drivers.benchdnn.batch import expand_batch_files
from restride.drivers.benchdnn.cases import Script
from restride.errors import LayoutError


def benchdnn(context: typer.Context, as_json: AsJson = False) -> None:
    """Run a command line of benchdnn's --zeropad, --reorder or --softmax driver. Exit 1 if a problem fails.

    Exit 2 if every problem is skipped, or if --match selects none.

    It takes benchdnn's options, comma lists and --batch files. --mode=C checks, P times and L lists.

    Example: restride benchdnn --reorder --ddt=f32,s8 --stag=abx --dtag=aBx16b 2x17x5x5
    """
    script = Script(expand_batch_files(context.args))
    summary = results.RunSummary()
    rows = []
    with progress_bar("Running") as progress:
        for index, case in enumerate(script):
            progress(index, script.total)
            if case.options["verbose"] and not as_json:
                print(f"run: {case.command}", flush=True)
            result = results.run(case, index)
            summary.add(result)
            if as_json:
                rows.append(result.as_dict())
            else:
                print(*result.lines(index), sep="\n", flush=result.elapsed_seconds > 0)
    if as_json:
        print_json({"results": rows, "summary": summary.counts, "skips": summary.skip_reasons})
    else:
        print(*summary.lines(), sep="\n")
    if not summary.counts["tests"]:
        raise LayoutError("Nothing was checked, because --match selects no problem. Widen the pattern.")
    if summary.counts["skipped"] == summary.counts["tests"]:
        reasons = "; ".join(summary.skip_reasons)
        raise LayoutError(f"Nothing was checked, because every problem was skipped: {reasons}.")
    raise typer.Exit(ExitCode.FAILED if summary.counts["failed"] else ExitCode.OK)
