"""Emitted functions, as built-in functions of Python's. A call costs tens of nanoseconds, and checks no argument."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from restride.cpu import compiler
from restride.cpu.abi import Builtins
from restride.cpu.target import host

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def builtin(name: str) -> Callable[..., Any]:
    """Return "launch", "check", "offset_table" or "range_check". The emitter of each says what it takes."""
    definition = _MethodDef(name.encode(), compiler.address_of(Builtins(), host(), f"_{name}"), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # it is needed until exit
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    function: Callable[..., Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), None, None
    )
    return function
