"""Running a program from Python."""

from __future__ import annotations

from restride.cpu.abi import SMALL_COST, WORD_BYTES, Header
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.values import I64, PTR, VOID, Value


def emit_launch(f: Builtin, run: str) -> None:
    """Emit `launch(program, context, constants, buffers)`, which gives the runner's answer."""
    context, buffers = Pointer(f.argument(1).integer().cast("inttoptr", PTR)), f.argument(3)
    arrays = f.allocate(buffers.length() * WORD_BYTES)
    with f.loop(0, buffers.length()) as k:
        arrays[k] = buffers[k][0].integer()
    status = run_without_gil(f, run, f.argument(0).words(), context, arrays, f.argument(2).words())
    f.call("PyMem_RawFree", VOID, arrays)
    f.give(status)


def run_without_gil(
    f: Function, run: str, program: Pointer, context: Pointer, arrays: Pointer, constants: Pointer
) -> Value:
    """Call the runner, and let other Python threads run meanwhile if the program is large enough."""

    def directly() -> Value:
        return f.call(run, I64, program, context, arrays, constants)

    def released() -> Value:
        state = f.call("PyEval_SaveThread", PTR)
        status = directly()
        f.call("PyEval_RestoreThread", VOID, state)
        return status

    status: Value = f.either(program.record(Header).cost <= SMALL_COST, directly, released)
    return status
