"""The fast check of bounds and overlap, which every back end's calls go through. `runtime.bounds` explains it."""

from __future__ import annotations

from collections.abc import Callable

from restride.cpu.abi import Footprint
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.values import Value


def emit_check(f: Builtin) -> None:
    """Emit `check(footprints, buffers, fresh)`, which gives 0 if the buffers pass."""
    buffers = f.argument(1)
    check_footprints(
        f,
        f.argument(0).words(),
        fresh=f.argument(2).integer(),
        address_of=lambda k: buffers[k][0].integer(),
        bounds_of=lambda k: buffers[k].bounds(),
        fail=lambda: f.give(1),
    )
    f.give(0)


def check_footprints(
    f: Function,
    footprints: Pointer,
    *,
    fresh: Value,
    address_of: Callable[[Value], Value],
    bounds_of: Callable[[Value], tuple[Value, Value]],
    fail: Callable[[], None],
) -> None:
    """Emit `fail` for where an array is outside its buffer's bounds, or its range of bytes meets an output's.

    The first `fresh` arrays have just been allocated, and need no check.
    """
    outputs, arrays, records = footprints[0], footprints[1], footprints + 2
    with f.loop(fresh, arrays) as k:
        footprint, address = (records + k * len(Footprint._fields)).record(Footprint), address_of(k)
        low, end = address + footprint.low, address + footprint.end
        with f.when(is_out_of_bounds(low, end, *bounds_of(k))):
            fail()
        with f.loop(fresh, k.min(outputs)) as output:
            other, other_address = (records + output * len(Footprint._fields)).record(Footprint), address_of(output)
            is_in_place = address.equals(other_address) & (footprint.in_place >> output & 1).equals(1)
            with f.when((low < other_address + other.end) & (other_address + other.low < end) & ~is_in_place):
                fail()


def is_out_of_bounds(low: Value, end: Value, start: Value, stop: Value) -> Value:
    """Return whether any address from `low` to `end` is outside the memory from `start` to `stop`."""
    return (low < end) & (start.equals(0) | (low < start) | (end > stop))
