"""The way of every call: read the operands, look up the prepared call, and run it.

Take `softmax(x)` on a 4 x 9 array. Its key is the operation's `prepare`, the options, and the array's raw metadata:

    softmax.prepare    (False, -1, None, "nan")    (NUMPY, float32, (4, 9), (36, 4))

The first time that is a miss. `prepare` gets the options, and layouts that are made from the metadata. It checks them,
builds a problem, and has a `Prepared` plan it. From then on a call only allocates and launches. Since `prepare` sees
nothing but the key, nothing that it decides can be wrong for a later call.
"""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from numpy import generic

from restride.arrays import READERS, read_other
from restride.arrays.buffer import LIBRARY, METADATA, OWNER, WRITABLE, Fields
from restride.arrays.tracing import eagerly, is_compiling
from restride.cpu.compiler import counts
from restride.errors import LayoutError, UnreadableError
from restride.layout import Layout
from restride.runtime.cache import ENTRY_BYTES, plans
from restride.runtime.operands import arguments_of
from restride.runtime.prepared import Buffers, Prepared
from restride.runtime.values import Values, read_values

Prepare = Callable[..., Prepared | None]
"""Takes the `Arguments`, and then the options. None means that the input will do as it is."""

HANDLERS: dict[Prepare, list[Callable[..., Any]]] = {}
"""Each operation's dispatch handlers, which `interop` registers. They are tried only under `torch.compile`, or if an
operand cannot be read. A handler takes the last four arguments of `call`, and returns `NotImplemented` to decline."""


def call(
    prepare: Prepare, options: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...] = (), values: Values | None = None
) -> Any:
    """Run an operation, and return the result that was allocated, or else the last output.

    `options` are a tuple of hashable values. `values` are the numbers, by name.
    """
    if "torch._dynamo" in sys.modules and is_compiling():
        result = _dispatch_to_handlers(prepare, options, inputs, outputs, values)
        return eagerly(call, prepare, options, inputs, outputs, values) if result is NotImplemented else result
    try:
        buffers, numbers, metadata = _read_all(inputs, outputs, values)
    except UnreadableError:
        buffers = ()
    if not buffers:  # This is outside `except`, so that a handler's errors are not chained to that error.
        if (result := _dispatch_to_handlers(prepare, options, inputs, outputs, values)) is not NotImplemented:
            return result
        buffers, numbers, metadata = _read_all(inputs, outputs, values)  # It refuses them again.
    key = prepare, _exactly(options), metadata
    try:
        prepared = plans.get(key)
    except TypeError:  # An option cannot be hashed, and `prepare` refuses it by name.
        prepared = _prepared(prepare, options, metadata)
    prepared = prepared or plans.add(key, lambda: _prepared(prepare, options, metadata))
    result = prepared.run(buffers, numbers)
    for buffer in buffers[: len(outputs)]:
        buffer[LIBRARY].written(buffer[OWNER])
    return outputs[-1] if result is None else result


def _read_all(inputs: Any, outputs: Any, values: Values | None) -> tuple[Buffers, Values | None, tuple[Any, ...]]:
    """Return the buffers, the values with buffers in place of arrays, and the metadata of both for `arguments_of`."""
    named, numbers = read_values(values) if values else ((), None)
    buffers = (*map(writable, outputs), *[READERS.get(type(x), read_other)(x, False) for x in inputs])
    return buffers, numbers, (len(outputs), named, *[buffer[METADATA] for buffer in buffers])


def _exactly(option: Any) -> object:
    """Return a key that tells apart options which are equal but act differently.

    2 equals 2.0, a type equals its name, and equal layouts may differ in their padding's fill and in their spelling.
    """
    kind = type(option)
    if kind is tuple:
        return tuple([each if type(each) in _ONLY_EQUAL_TO_ITSELF else _exactly(each) for each in option])
    return kind, option, option._spelling if kind is Layout else None


_ONLY_EQUAL_TO_ITSELF = (type(None), str, int)  # once every other type is wrapped


def writable(x: Any) -> Fields:
    buffer = READERS.get(type(x), read_other)(x, True)
    if not buffer[WRITABLE] or isinstance(x, generic):  # a NumPy scalar is read as a copy
        raise LayoutError(
            f"The destination, a {type(x).__name__}, is read-only. Give a writable one, such as a copy, a bytearray "
            "or what restride.empty(layout) makes."
        )
    return buffer


def _dispatch_to_handlers(prepare: Prepare, *arguments: Any) -> Any:
    for handler in HANDLERS.get(prepare, ()):
        if (result := handler(*arguments)) is not NotImplemented:
            return result
    return NotImplemented


def _prepared(prepare: Prepare, options: Any, metadata: tuple[Any, ...]) -> Prepared | _Unchanged | _Reporting:
    is_verbose = os.environ.get("RESTRIDE_VERBOSE", "").strip() not in ("", "0")
    before = is_verbose and (time.perf_counter(), counts.copy())
    if (prepared := prepare(arguments_of(*metadata), *options)) is None:
        return _Unchanged()
    return _Reporting(prepared, *before) if before else prepared


class _Unchanged:
    """A call whose result is its input."""

    nbytes = ENTRY_BYTES

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        return buffers[0][OWNER]


class _Reporting:
    """A call under `RESTRIDE_VERBOSE`. Each run says where its plan came from, and how long it took."""

    def __init__(self, prepared: Prepared, started: float, before: Counter[str]) -> None:
        source = next((each for each in ("compiled", "store") if counts[each] > before[each]), "planned")
        self._origin = f"{source} in {(time.perf_counter() - started) * 1e3:.3f} ms"
        self._prepared = prepared
        self.nbytes = prepared.nbytes

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        origin, self._origin = self._origin, "memory"
        start = time.perf_counter()
        result = self._prepared.run(buffers, values)
        words = self._prepared.report(origin, time.perf_counter() - start, buffers[0][LIBRARY].device)
        sys.stderr.write(" | ".join(["restride", *words]) + "\n")
        return result
