"""Running a program, and instantiating a template, from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable

from restride.cpu.abi import DONE, OUT_OF_MEMORY, SMALL_COST, WORD_BYTES, Header, Instance
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.instantiate import free_instance, new_instance, words_of
from restride.cpu.emit.python import Builtin, new_bytes
from restride.cpu.emit.values import I64, PTR, VOID, Value


def emit_launch(f: Builtin, run: str) -> None:
    """Emit `launch(program, context, constants, buffers)`, which gives the runner's answer."""
    context, buffers = Pointer(f.argument(1).integer().cast("inttoptr", PTR)), f.argument(3)
    arrays = f.allocate(buffers.length() * WORD_BYTES)
    with f.loop(0, buffers.length()) as k:
        arrays[k] = buffers[k][0].integer()
    status = run_without_gil(
        f, functools.partial(f.call, run, I64), f.argument(0).words(), context, arrays, f.argument(2).words()
    )
    f.call("PyMem_RawFree", VOID, arrays)
    f.give(status)


def emit_instantiate_builtin(f: Builtin, instantiate: str) -> None:
    """Emit `instantiate(template, inputs)`, which gives the words, or no bytes if a guard fails."""
    instance = new_instance(f, links=False)
    status = f.call(instantiate, I64, f.argument(0).words(), f.argument(1).words(), instance)
    length = status.equals(DONE).select(instance.record(Instance).length, 0)
    words = f.either(
        status.differs(OUT_OF_MEMORY),
        lambda: new_bytes(f, words_of(instance), length).address,
        lambda: f.call("PyErr_NoMemory", PTR),
    )
    free_instance(f, instance)
    f.finish(words)


def run_without_gil(
    f: Function, run: Callable[..., Value], program: Pointer, context: Pointer, arrays: Pointer, constants: Pointer
) -> Value:
    """Call the runner, and let other Python threads run meanwhile if the program is large enough."""

    def directly() -> Value:
        return run(program, context, arrays, constants)

    def released() -> Value:
        state = f.call("PyEval_SaveThread", PTR)
        status = directly()
        f.call("PyEval_RestoreThread", VOID, state)
        return status

    status: Value = f.either(program.record(Header).cost <= SMALL_COST, directly, released)
    return status
