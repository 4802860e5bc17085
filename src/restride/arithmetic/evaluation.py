"""Expressions as emitted vectors, for every back end.

f32, f64 and complex values are held as floats, bools as conditions, and values of other types as their bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic

from restride.arithmetic.conversions import Arithmetic, float_bits
from restride.arithmetic.floats import V
from restride.dtypes import DType
from restride.ir.expr import BOOL, F32, F64, Expr, real_type

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "greater": operator.gt,
    "equal": lambda x, y: x.equals(y),
    "select": lambda condition, x, y: condition.select(x, y),
    "abs": lambda x: x.magnitude(),
    "negate": operator.neg,
    "copysign": lambda x, y: x.with_sign_of(y),
    "sqrt": lambda x: x.sqrt(),
}


class Evaluator(Generic[V]):
    """The values that are at hand at one point of a kernel. Any other is emitted when it is first asked for.

    `fetch` gives the leaves and the reductions, and the bits of a load. It may take over any other node, and answers
    None for the rest.
    """

    def __init__(self, arithmetic: Arithmetic[V], known: Mapping[Expr, V], fetch: Callable[[Expr], V | None]) -> None:
        self._arithmetic = arithmetic
        self._fetch = fetch
        self._values = dict(known)
        self._bits: dict[Expr, V] = {}

    def __getitem__(self, node: Expr) -> V:
        if node not in self._values:
            self._values[node] = self._value(node)
        return self._values[node]

    def __setitem__(self, node: Expr, value: V) -> None:
        self._values[node] = value

    def bits(self, node: Expr) -> V:
        """Return a value as it is stored, with one element in each lane of at least 8 bits."""
        if node not in self._bits:
            is_raw = node.op == "load" or (node.op == "cast" and not _is_float(node.dtype))
            if is_raw and node not in self._values:
                fetched = self._fetch(node)
                self._bits[node] = self._narrowed(node) if fetched is None else fetched
            else:
                self._bits[node] = self[node].resized(8) if node.dtype is BOOL else self[node].as_bits()
        return self._bits[node]

    def _value(self, node: Expr) -> V:
        if node.op == "load" or (node.op == "cast" and not _is_float(node.dtype)):
            raw = self.bits(node)
            if _is_float(node.dtype):
                return self._arithmetic.decoded(raw, node.dtype, float_bits(node.dtype))
            return raw.differs(0) if node.dtype is BOOL else raw
        fetched = self._fetch(node)
        if fetched is not None:
            return fetched
        return self._widened(node) if node.op == "cast" else self._computed(node, *map(self.__getitem__, node.operands))

    def _computed(self, node: Expr, first: V, *others: V) -> V:
        arithmetic = self._arithmetic
        match node.op:
            case "bitcast":
                return first.as_float() if node.dtype is F32 else first.as_bits()
            case "shift_left":
                return first << int(node.attribute)
            case "shift_right":
                return first >> int(node.attribute)
            case "finite_or_zero":
                return arithmetic.finite_or_zero(first)
            case "round":
                return arithmetic.rounded(first, "even")
            case "exp" | "exp_nonpositive":
                return arithmetic.exp(first, may_be_positive=node.op == "exp")
            case "log":
                return arithmetic.log(first)
            case "approximate_divide":
                return arithmetic.approximately_divided(first, *others)
        if node.dtype.family == "complex" and node.operands[1].dtype is not node.dtype:
            others = (arithmetic.for_each_part(others[0], first),)
        result: V = _OPERATORS[node.op](first, *others)
        return result

    def _widened(self, node: Expr) -> V:
        """Emit a cast to a type that is held as floats."""
        (source,) = node.operands
        bits = float_bits(node.dtype)
        if source.op != "load" and _is_float(source.dtype):
            value = self[source].to_float(bits)
        else:
            value = self._arithmetic.decoded(self.bits(source), source.dtype, bits)
        becomes_complex = node.dtype.family == "complex" and source.dtype.family != "complex"
        return self._arithmetic.as_complex(value) if becomes_complex else value

    def _narrowed(self, node: Expr) -> V:
        """Emit a cast to a type that is held as bits. The back end may have a shorter way for a cast of a quotient."""
        source, *zero_point = node.operands
        if not _is_float(source.dtype):
            return self._arithmetic.cast(self.bits(source), source.dtype, node.dtype, node.attribute)
        if source.op == "divide" and source not in self._values:
            dividend, divisor = map(self.__getitem__, source.operands)
            value = self._arithmetic.divided(dividend, divisor, node.dtype)
        else:
            value = self[source]
        return self._arithmetic.encoded(value, node.dtype, node.attribute, *map(self.__getitem__, zero_point))


def _is_float(dtype: DType) -> bool:
    return real_type(dtype) in (F32, F64)
