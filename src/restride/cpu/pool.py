"""The thread pool as Python sees it: how many threads it may use, and where it lies."""

from __future__ import annotations

import ctypes
import functools
import os

import numpy as np

from restride.arrays import aligned
from restride.cpu import compiler
from restride.cpu.abi import MAX_THREADS, WORDS_PER_LINE, Builtins, Context
from restride.cpu.quota import usable_cpus
from restride.cpu.target import host
from restride.errors import LayoutError
from restride.layout.checks import integer

_pool = aligned((MAX_THREADS * WORDS_PER_LINE,), np.dtype(np.int64), zeroed=True)


def get_threads() -> int:
    """The most threads that one call uses, the caller's included.

    Unless `set_threads` was called, that is `RESTRIDE_NUM_THREADS`, or else the CPUs that this process may run on.
    """
    if not _pool[0]:
        _pool[0] = min(_default_threads(), MAX_THREADS)
    return int(_pool[0])


def set_threads(count: int) -> None:
    """Let each call use at most `count` threads, the caller's included. Plans that already exist obey too."""
    if integer(count, "The number of threads") < 1:
        raise LayoutError(f"The number of threads is at least 1, which is the caller's own, not {count}.")
    _pool[0] = min(count, MAX_THREADS)


def _default_threads() -> int:
    if setting := os.environ.get("RESTRIDE_NUM_THREADS", "").strip():
        if not (setting.isascii() and setting.isdigit() and int(setting) > 0):
            raise LayoutError(f"RESTRIDE_NUM_THREADS is {setting!r}. Set it to a whole number from 1 up, or unset it.")
        return int(setting)
    return usable_cpus()


@functools.cache
def address() -> int:
    """Return the address of the pool, which starts with the `Context` that programs run with."""
    get_threads()
    _pool[Context._fields.index("parallel_for")] = compiler.address_of(Builtins(), host(), "_parallel_for")
    _pool[Context._fields.index("pool")] = _pool.ctypes.data
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pool))  # workers may look at it while Python shuts down
    return int(_pool.ctypes.data)


def _forget_workers() -> None:
    """Threads do not survive a fork. The child starts its own when it needs them."""
    _pool[WORDS_PER_LINE:] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
