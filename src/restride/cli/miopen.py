"""The `restride miopen` command, which runs MIOpenDriver's softmax command lines."""

from __future__ import annotations

import typer

from restride.cli.options import AsJson
from restride.cli.output import ExitCode, print_json, with_progress
from restride.cpu.target import host
from restride.drivers import miopen as driver


def miopen(context: typer.Context, as_json: AsJson = False) -> None:
    """Run a command line of MIOpenDriver's softmax, softmaxfp16 or softmaxbfp16 on the CPU. Exit 1 if a check fails.

    \b
    -n 100 -c 3 -H 32 -W 32   the lengths
    -F 0                      0 both directions, 1 forward, 2 backward
    -a 1                      0 fast, 1 accurate, 2 log
    -m 1                      0 over C, H and W, 1 over C
    -A 1 -B 0                 alpha and beta
    -i 10 -V 1 -t 0 -w 0      repetitions; verify; print the kernel time; print the wall time

    Example: restride miopen softmaxfp16 -n 8 -c 21 -H 64 -W 64 -F 1 -t 1
    """
    has_program_name = context.args and "MIOpenDriver" in context.args[0]
    words = context.args[1:] if has_program_name else context.args
    command = driver.parse(words)
    results = [driver.run(command, direction) for direction in with_progress(command.directions, "Running")]
    if as_json:
        print_json({result.direction.lower(): _result_json(result) for result in results})
    else:
        print(f"MIOpenDriver {' '.join(words)}\nPRNG seed: 0\nrestride runs this on the CPU, {host().cpu}.")
        for result in results:
            for line in result.lines(command.flags):
                print(line)
    has_failure = any(result.verdict and not result.verdict.ok for result in results)
    raise typer.Exit(ExitCode.FAILED if has_failure else ExitCode.OK)


def _result_json(result: driver.MIOpenResult) -> dict[str, float]:
    report = {"ms": result.mean_seconds * 1e3}
    if result.verdict:
        report |= {"ok": result.verdict.ok, "err": result.verdict.rms}
    return report
