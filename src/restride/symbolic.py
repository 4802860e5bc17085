"""Symbolic integers, with which the planners run once for a whole family of shapes.

A `SymInt` stands for an extent or a stride, and knows its value in the call that is being traced. Arithmetic on it is
recorded. A comparison answers for that value, and leaves a guard that later calls must pass:

>>> with Trace() as trace:
...     rows, cols = trace.input(5), trace.input(40)
...     vectors = rows * (cols // 16) if cols >= 16 else rows
>>> vectors.value, (cols.low, cols.high == INFINITY)
(10, (16, True))

So whatever ordinary Python code computes from such integers holds for every call that passes the guards. An operation
that is not recorded, such as hashing, `range` or `math.gcd`, pins the integer to its value. That costs generality and
never correctness. Prefer `minimum` and `maximum` to the built-in functions, which leave a guard on the order.

A `SymInt` is not an `int`. Shifts, powers and bitwise operators raise TypeError, and code that tests an integer's type
must treat the two alike, since such a test leaves no guard.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self, cast

INFINITY = 1 << 63  # No input reaches this, and a template declines a call in which any result that it computes does.

_MAX_TERMS = 64  # A longer polynomial is treated as an unknown of its own.
_REFRESH_DEPTH = 4  # the levels of operands whose guards may narrow a result's range

# Equal polynomials are one node. A monomial is the sorted numbers of its unknowns.
Polynomial = frozenset[tuple[tuple[int, ...], int]]

_thread = threading.local()


class Trace:
    """The record of one run of some code on symbolic integers. Outside its `with` block they act as their values."""

    def __init__(self) -> None:
        self.inputs: list[SymInt] = []
        self.nodes: list[SymInt] = []  # each after its operands
        self._known: dict[object, SymInt] = {}

    def __enter__(self) -> Self:
        self._outer = getattr(_thread, "trace", None)
        _thread.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.trace = self._outer

    def input(self, value: int, low: int = -INFINITY) -> Any:
        """Return a new unknown with this value, which the caller knows never to be below `low`."""
        self.inputs.append(self._add(SymInt(self, "input", (), value)))
        self.inputs[-1].low = low
        return self.inputs[-1]

    def node(self, op: str, left: SymInt | int, right: SymInt | int, value: int) -> SymInt | int:
        """Return the result of an operation, which is a known node or a plain integer wherever algebra shows it."""
        polynomial = _simplified(op, _polynomial(left), _polynomial(right))
        if polynomial is not None and all(not monomial for monomial, _ in polynomial):
            return value
        key = (op, _polynomial(left), _polynomial(right)) if polynomial is None else polynomial
        if key not in self._known:
            self._known[key] = self._add(SymInt(self, op, (left, right), value), polynomial)
        return self._known[key]

    def _add(self, node: SymInt, polynomial: Polynomial | None = None) -> SymInt:
        if polynomial is None or len(polynomial) > _MAX_TERMS:
            polynomial = frozenset([((len(self.nodes),), 1)])
        node.polynomial = polynomial
        self.nodes.append(node)
        self._known[polynomial] = node
        return node


class SymInt:
    """`low` and `high` bound its value in every call that passes the guards."""

    __slots__ = ("excluded", "high", "is_guarded", "low", "op", "operands", "polynomial", "trace", "value")

    polynomial: Polynomial

    def __init__(self, trace: Trace, op: str, operands: tuple[SymInt | int, ...], value: int) -> None:
        self.trace = trace
        self.op = op
        self.operands = operands
        self.value = value
        # A result that no template computes may exceed a word, so its range comes from its operands alone.
        self.low, self.high = _range_of(op, *map(_bounds, operands)) if operands else (-INFINITY, INFINITY)
        self.is_guarded = False  # whether `low` and `high` must be checked
        self.excluded: set[int] = set()  # the values between them that it must not have

    def __add__(self, other: Any) -> Any:
        return _apply("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _apply("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return _apply("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return _apply("divide", self, other) if other > 0 else int(self) // _pinned(other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _apply("divide", other, self) if self > 0 else other // int(self)

    def __mod__(self, other: Any) -> Any:
        return _apply("modulo", self, other) if other > 0 else int(self) % _pinned(other)

    def __rmod__(self, other: Any) -> Any:
        return _apply("modulo", other, self) if self > 0 else other % int(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __lt__(self, other: Any) -> bool:
        return _is_at_most(self, _rounded(other, math.ceil) - 1)

    def __le__(self, other: Any) -> bool:
        return _is_at_most(self, _rounded(other, math.floor))

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return other.is_integer() and _equals(self, int(other))
        return _equals(self, other) if isinstance(other, int | SymInt) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _equals(self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        """Return the number of bits, leaving a guard that keeps it the same."""
        length = self.value.bit_length()
        return length if self > 0 and 1 << length - 1 <= self < 1 << length else int(self).bit_length()

    def refresh(self, depth: int = _REFRESH_DEPTH) -> None:
        """Narrow the range by what is now known of the operands."""
        if self.operands and depth:
            for operand in self.operands:
                if isinstance(operand, SymInt):
                    operand.refresh(depth - 1)
            low, high = _range_of(self.op, *map(_bounds, self.operands))
            self.low = max(self.low, low)
            self.high = min(self.high, high)


def minimum(left: int, right: int) -> int:
    return min(left, right) if type(left) is type(right) is int else cast(int, _apply("minimum", left, right))


def maximum(left: int, right: int) -> int:
    return max(left, right) if type(left) is type(right) is int else cast(int, _apply("maximum", left, right))


def as_integer(value: Any) -> int:
    """Act as `operator.index`, but leave a symbolic integer as it is."""
    return cast(int, value) if type(value) is SymInt else operator.index(value)


def example_of(number: int) -> int:
    """Return an integer's value in the call that is being traced, leaving no guard. It must decide nothing."""
    return _value(number)


def is_symbolic(numbers: Iterable[object]) -> bool:
    return SymInt in map(type, numbers)


def is_tracing() -> bool:
    """Return whether this thread is inside a `Trace`."""
    return getattr(_thread, "trace", None) is not None


def resolved(number: Any) -> Any:
    """Return a plain integer for a symbol that can have only one value, or that is not of the current trace."""
    if type(number) is not SymInt:
        return number
    is_free = number.trace is getattr(_thread, "trace", None) and number.low != number.high
    return number if is_free else number.value


_OPERATIONS: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "modulo": operator.mod,
    "minimum": min,
    "maximum": max,
}


def _apply(op: str, left: Any, right: Any) -> Any:
    left, right = resolved(left), resolved(right)
    if not isinstance(left, int | SymInt) or not isinstance(right, int | SymInt):
        return _OPERATIONS[op](_pinned(left), _pinned(right))
    symbol = left if isinstance(left, SymInt) else right
    if not isinstance(symbol, SymInt):
        return _OPERATIONS[op](left, right)
    if op in ("minimum", "maximum"):
        for smaller, larger in ((left, right), (right, left)):
            if _bounds(smaller, refreshed=True)[1] <= _bounds(larger, refreshed=True)[0] or left is right:
                return smaller if op == "minimum" else larger
    return symbol.trace.node(op, left, right, _OPERATIONS[op](_value(left), _value(right)))


def _pinned(number: Any) -> Any:
    return int(number) if isinstance(number, SymInt) else number


def _value(number: SymInt | int) -> int:
    return number.value if isinstance(number, SymInt) else int(number)


def _bounds(number: SymInt | int, *, refreshed: bool = False) -> tuple[int, int]:
    if not isinstance(number, SymInt):
        return number, number
    if refreshed:
        number.refresh()
    return number.low, number.high


def _rounded(number: Any, rounding: Any) -> Any:
    if isinstance(number, float):
        return rounding(max(-2.0 * INFINITY, min(number, 2.0 * INFINITY)))
    return number


def _compared(left: SymInt, right: SymInt | int) -> tuple[SymInt | int, int, bool]:
    """Restate a comparison as one of a node with a constant. Return those, and whether the sides were swapped."""
    first, second = resolved(left), resolved(right)
    if not isinstance(second, SymInt):
        return first, second, False
    if not isinstance(first, SymInt):
        return second, first, True
    difference = _simplified("subtract", first.polynomial, second.polynomial)
    assert difference is not None
    swaps = max(difference, default=((), 0))[1] < 0  # So that a - b and b - a share their guards.
    return resolved(second - first if swaps else first - second), 0, swaps


def _is_at_most(left: SymInt, right: SymInt | int) -> bool:
    node, limit, is_swapped = _compared(left, right)
    if is_swapped:
        limit -= 1
    holds = _value(node) <= limit
    if isinstance(node, SymInt):
        node.refresh()
        if node.low <= limit < node.high:
            node.is_guarded = True
            node.low, node.high = (node.low, limit) if holds else (limit + 1, node.high)
    return holds != is_swapped


def _equals(left: SymInt, right: SymInt | int) -> bool:
    node, number, _ = _compared(left, right)
    holds = _value(node) == number
    if isinstance(node, SymInt):
        node.refresh()
        if node.low <= number <= node.high and node.low != node.high:
            node.is_guarded = True
            if holds:
                node.low = node.high = number
            elif number in (node.low, node.high):
                node.low += number == node.low
                node.high -= number == node.high
            else:
                node.excluded.add(number)
    return holds


def _range_of(op: str, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    """Return bounds on a result, given bounds on its operands. A divisor is positive."""
    if op == "modulo":
        return 0, right[1] - 1
    if op == "divide":
        right = max(1, right[0]), right[1]
    corners = [_OPERATIONS[op](x, y) for x in left for y in right]
    return min(corners), max(corners)


def _polynomial(number: SymInt | int) -> Polynomial:
    if isinstance(number, SymInt):
        return number.polynomial
    return frozenset([((), int(number))] if number else [])


def _simplified(op: str, left: Polynomial, right: Polynomial) -> Polynomial | None:
    """Return the polynomial of a result, or None if it has none."""
    terms: Counter[tuple[int, ...]] = Counter()
    if op in ("add", "subtract"):
        terms.update(dict(left))
        (terms.update if op == "add" else terms.subtract)(dict(right))
    elif op == "multiply":
        for monomial, coefficient in left:
            for other, factor in right:
                terms[tuple(sorted(monomial + other))] += coefficient * factor
    elif op in ("divide", "modulo") and len(right) == 1:
        ((divisor, factor),) = right
        if any(coefficient % factor or Counter(divisor) - Counter(monomial) for monomial, coefficient in left):
            return None
        for monomial, coefficient in left if op == "divide" else ():
            terms[tuple(sorted((Counter(monomial) - Counter(divisor)).elements()))] = coefficient // factor
    else:
        return None
    return frozenset([(monomial, coefficient) for monomial, coefficient in terms.items() if coefficient])
