"""The built-in function that checks the values of an array of floats. `cpu.range_check` explains it."""

from __future__ import annotations

from restride.cpu.abi import ValueRange
from restride.cpu.emit.bounds import is_out_of_bounds
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.runner import standard_arithmetic
from restride.cpu.emit.values import F32, F64, I64, Value, bits_of, integer

_LANES = 16
_ALL_WHOLE = 2.0**52  # Every f64 of at least this magnitude is whole, so adding this to a smaller one rounds it.


def emit_range_check(f: Builtin, first_invalid: str) -> None:
    """Emit `range_check(rule, buffer)`, which calls `first_invalid`."""
    buffer = f.argument(1)
    f.give(f.call(first_invalid, I64, f.argument(0).words(), buffer[0].integer(), *buffer.bounds()))


def emit_first_invalid(f: Function) -> None:
    """Emit `i64 first_invalid(ValueRange *rule, i64 address, i64 start, i64 stop)`, given the memory's bounds.

    It returns the position of the first invalid value, or else -1.
    """
    rule = Pointer(f.arguments[0]).record(ValueRange)
    _, address, *bounds = f.arguments
    position = f.variable(0)
    f.finish_if(is_out_of_bounds(address, address + rule.size * (rule.bits >> 3), *bounds), rule.size - 1)
    start = Pointer.at(address)
    with standard_arithmetic(f):
        for element in (F32, F64):
            # The scalar loop checks the remainder, or finds the lane at which the vector loop stopped.
            for lanes in (_LANES, 1):
                with f.when(rule.bits.equals(bits_of(element))), f.forever() as leave_if:
                    leave_if(position.value + lanes > rule.size)
                    values = (start.to(element) + position.value).load(lanes).cast("fpext", F64)
                    valid_lanes = _is_valid(values, rule).viewed(integer(lanes)).lane(0)
                    leave_if(valid_lanes.differs(-1))
                    position.value += lanes
    f.finish((position.value < rule.size).select(position.value, -1))


def _is_valid(values: Value, rule: ValueRange[Value]) -> Value:
    """Return which values obey the rule. NaN never does, because it fails every comparison."""
    magnitude = values.intrinsic("fabs")
    is_whole = (magnitude + _ALL_WHOLE - _ALL_WHOLE).equals(magnitude) | (magnitude >= _ALL_WHOLE)
    is_in_range = (values >= rule.least.viewed(F64)) & (values <= rule.greatest.viewed(F64))
    return is_in_range & (is_whole | rule.whole.equals(0)) & ((magnitude > 0) | rule.nonzero.equals(0))
