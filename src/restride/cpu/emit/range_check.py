"""The built-in function that checks the values of an array of floats. `cpu.range_check` explains it."""

from __future__ import annotations

from restride.cpu.abi import ValueRange
from restride.cpu.emit.function import Pointer
from restride.cpu.emit.guards import is_out_of_bounds
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.runner import standard_arithmetic
from restride.cpu.emit.values import F32, F64, PTR, Value, bits_of, integer

_LANES = 16
_ALL_WHOLE = 2.0**52  # Every f64 of at least this magnitude is whole, so adding this to a smaller one rounds it.


def emit_range_check(f: Builtin) -> None:
    """Emit `range_check(rule, buffer)`, which returns the position of the first invalid value, or else -1."""
    rule = f.argument(0).words().record(ValueRange)
    position = f.variable(0)
    address = f.argument(1)[0].integer()
    with f.when(is_out_of_bounds(address, address + rule.size * (rule.bits >> 3), *f.argument(1).bounds())):
        f.give(rule.size - 1)
    start = Pointer(address.cast("inttoptr", PTR))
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
    f.give((position.value < rule.size).select(position.value, -1))


def _is_valid(values: Value, rule: ValueRange[Value]) -> Value:
    """Return which values obey the rule. NaN never does, because it fails every comparison."""
    magnitude = values.intrinsic("fabs")
    is_whole = (magnitude + _ALL_WHOLE - _ALL_WHOLE).equals(magnitude) | (magnitude >= _ALL_WHOLE)
    is_in_range = (values >= rule.least.viewed(F64)) & (values <= rule.greatest.viewed(F64))
    return is_in_range & (is_whole | rule.whole.equals(0)) & ((magnitude > 0) | rule.nonzero.equals(0))
