"""Emitted functions, wrapped as Python built-in functions. A call costs tens of nanoseconds, and checks no argument."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any

from restride.cpu import compiler
from restride.cpu.abi import Builtins
from restride.cpu.target import host

_CONVENTION = 0x82  # METH_FASTCALL | METH_KEYWORDS
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def builtin(name: str) -> Callable[..., Any]:
    """Return the function of this name, which `emit.render` must list. Its emitter documents its arguments."""
    return bound(Builtins(), name, None)


def bound(code: Hashable, name: str, instance: object) -> Callable[..., Any]:
    """Return a function of the code that `code` describes, bound to `instance` as a method is."""
    function: Callable[..., Any] = _new_function(ctypes.addressof(_definition(code, name)), instance, None)
    return function


@functools.cache
def _definition(code: Hashable, name: str) -> _MethodDef:
    definition = _MethodDef(name.encode(), compiler.address_of(code, host(), f"_{name}"), _CONVENTION, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # It is needed until exit.
    return definition
