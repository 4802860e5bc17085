"""The `restride` command: one file for each subcommand."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import restride
from restride.cli import (
    bench,
    benchdnn,
    cache,
    check,
    convert,
    diff,
    explain,
    formats,
    guess,
    miopen,
    models,
    repack,
    replay,
    tune,
)
from restride.cli.inputs import FLAGS
from restride.cli.output import Exit
from restride.errors import Caution, using_flags
from restride.files.truncation import surviving_truncation
from restride.support.texts import escaped

_ENDING = {"SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK"}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    explain.explain,
    formats.formats,
    convert.convert,
    models.quantize,
    models.dequantize,
    repack.repack,
    diff.diff,
    guess.guess,
    check.check,
    bench.bench,
    tune.tune,
):
    app.command()(command)
for dialect in (benchdnn.benchdnn, miopen.miopen):  # these read other programs' flags themselves
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(dialect)
app.command()(replay.replay)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"restride {restride.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Describe tensor memory layouts, and convert between them at the speed of a memory copy.

    Exit codes: 0 fine; 1 differs, dirty, failed or no match; 2 bad input; 3 ambiguous.
    """


def _complain(text: str) -> None:
    print(escaped(text, keep="\n"), file=sys.stderr)


@contextlib.contextmanager
def _cautions_as_lines() -> Iterator[None]:
    """Each goes to standard error once, in the command's own words, and leaves the exit code as it is."""
    shown, usual = set[str](), warnings.showwarning

    def show(message: Any, *rest: Any) -> None:
        if not isinstance(message, Caution):
            return usual(message, *rest)
        message.flags = FLAGS
        if str(message) not in shown:
            shown.add(str(message))
            _complain(f"warning: {message}")
        return None

    with warnings.catch_warnings(action="always", category=Caution):
        warnings.filterwarnings("ignore", "Detected pickle protocol|'torch.load' received")  # Our errors cover these.
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """As for Ctrl-C, so no half-written file stays. A signal that is ignored, as under nohup, stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if each.name in _ENDING and signal.getsignal(each) == signal.SIG_DFL]
    unwinding = False

    def unwind(number: int, _: object) -> None:
        nonlocal unwinding
        if not unwinding:  # a terminal that closes sends two, and the second must not stop the clearing up
            unwinding = True
            sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in numbers if is_main else []:
            stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not lose the answer
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with using_flags(FLAGS), _cautions_as_lines(), _unwinding_on_signals(), surviving_truncation():
            app(prog_name="restride")
    except (restride.Error, MemoryError) as error:
        _complain(f"error: {str(error) or 'Out of memory.'}")
        sys.exit(Exit.BAD_INPUT)
    except OSError as error:
        _complain(f"error: {f'{escaped(error.filename)}: ' if error.filename else ''}{error.strerror or error}.")
        sys.exit(Exit.BAD_INPUT)
