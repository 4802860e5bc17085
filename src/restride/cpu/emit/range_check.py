"""The built-in function `range_check(rule, buffer)`. `cpu.range_check` explains it."""

from __future__ import annotations

from restride.cpu.abi import ValueRange
from restride.cpu.emit.function import Pointer
from restride.cpu.emit.guards import is_out_of_bounds
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.runner import standard_arithmetic
from restride.cpu.emit.values import F32, F64, PTR, Value, bits_of, integer

_LANES = 16
_ALL_WHOLE = 2.0**52  # from here on every f64 is whole, so adding this to a smaller one rounds it


def emit_range_check(f: Builtin) -> None:
    rule, at = f.argument(0).words().record(ValueRange), f.variable(0)
    address = f.argument(1)[0].integer()
    with f.when(is_out_of_bounds(address, address + rule.size * (rule.bits >> 3), *f.argument(1).bounds())):
        f.give(rule.size - 1)
    start = Pointer(address.cast("inttoptr", PTR))
    with standard_arithmetic(f):
        for element in (F32, F64):
            for lanes in (_LANES, 1):  # the second loop takes the tail, or finds the lane at which the first stopped
                with f.when(rule.bits.equals(bits_of(element))), f.forever() as leave_if:
                    leave_if(at.value + lanes > rule.size)
                    allowed = _is_allowed((start.to(element) + at.value).load(lanes).cast("fpext", F64), rule)
                    leave_if(allowed.viewed(integer(lanes)).lane(0).differs(-1))
                    at.value += lanes
    f.give((at.value < rule.size).select(at.value, -1))


def _is_allowed(values: Value, rule: ValueRange[Value]) -> Value:
    """NaN fails every comparison."""
    size = values.intrinsic("fabs")
    is_whole = (size + _ALL_WHOLE - _ALL_WHOLE).equals(size) | (size >= _ALL_WHOLE)
    in_range = (values >= rule.least.viewed(F64)) & (values <= rule.greatest.viewed(F64))
    return in_range & (is_whole | rule.whole.equals(0)) & ((size > 0) | rule.nonzero.equals(0))
