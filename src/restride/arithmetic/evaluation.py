"""A formula's terms as emitted vectors, for every back end."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic

from restride.arithmetic.conversions import Arithmetic
from restride.arithmetic.floats import V
from restride.arithmetic.terms import Term
from restride.dtypes import DTYPES
from restride.floats import FORMATS

_F32 = FORMATS["f32"]


def _power_of_two(exponent: V) -> V:
    """The least is subnormal, and has only its mantissa's highest bit."""
    bits = exponent.to_integer(32) + _F32.bias << _F32.mantissa_bits
    return bits.max(1 << _F32.mantissa_bits - 1).as_float()


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "and": operator.and_,
    "greater": operator.gt,
    "equal": lambda x, y: x.equals(y),
    "where": lambda condition, x, y: condition.select(x, y),
    "abs": lambda x: x.magnitude(),
    "negative": lambda x: -x,
    "copy sign": lambda x, y: x.with_sign_of(y),
    "power of two": _power_of_two,
}


class Terms(Generic[V]):
    """The values that are at hand at one point of the code. Others are computed from them when first asked for.

    `fetch` gives those that have no operands, and the reductions.
    """

    def __init__(self, numbers: Arithmetic[V], known: Mapping[Term, V], fetch: Callable[[Term], V]) -> None:
        self._numbers, self._known, self._fetch = numbers, dict(known), fetch

    def __getitem__(self, term: Term) -> V:
        if term not in self._known:
            is_given = term.reduces or not term.operands
            self._known[term] = self._fetch(term) if is_given else self._of(term, *map(self.__getitem__, term.operands))
        return self._known[term]

    def __setitem__(self, term: Term, value: V) -> None:
        self._known[term] = value

    def _of(self, term: Term, first: V, *others: V) -> V:
        numbers = self._numbers
        match term.operation:
            case "nearest":
                return numbers.decoded(numbers.encoded(first, DTYPES[term.name]), DTYPES[term.name], first.bits)
            case "exponent":
                return ((first.as_bits() + int(term.value) >> _F32.mantissa_bits) - _F32.bias).to_float(32)
            case "finite or zero":
                return numbers.finite_or_zero(first)
            case "whole":
                return numbers.rounded(first, "even")
            case "exp" | "exp of nonpositive":
                return numbers.exp(first, may_be_positive=term.operation == "exp")
            case "roughly divide":
                return numbers.roughly_divided(first, *others)
            case "log":
                return numbers.log(first)
        result: V = _OPERATIONS[term.operation](first, *others)
        return result
