"""A formula's terms as emitted vectors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping

from restride.arithmetic.terms import Term
from restride.cpu.emit.elementary import exp, log
from restride.cpu.emit.function import Function
from restride.cpu.emit.numbers import decoded, encoded, rounded
from restride.cpu.emit.values import F32, I32, Value
from restride.dtypes import DTYPES
from restride.floats import FORMATS

_F32 = FORMATS["f32"]


class Terms:
    """The values that are at hand at one point of the code. Others are computed from them when first asked for.

    `fetch` gives those that have no operands, and the reductions.
    """

    def __init__(self, f: Function, known: Mapping[Term, Value], fetch: Callable[[Term], Value]) -> None:
        self.known, self._fetch, self._target = dict(known), fetch, f.target
        self._operations: dict[str, Callable[..., Value]] = {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "and": operator.and_,
            "greater": operator.gt,
            "equal": Value.equals,
            "where": Value.select,
            "exp": functools.partial(exp, f, may_be_positive=True),
            "exp of nonpositive": functools.partial(exp, f),
            "log": log,
            "abs": lambda x: (x.as_bits() & (1 << x.bits - 1) - 1).viewed(x.element),
            "negative": lambda x: (x.as_bits() ^ 1 << x.bits - 1).viewed(x.element),
            "copy sign": lambda x, y: x.intrinsic("copysign", y),
            "whole": lambda x: rounded(f.target, x, "even"),
            "power of two": _power_of_two,
        }

    def __getitem__(self, term: Term) -> Value:
        if term not in self.known:
            is_given = term.reduces or not term.operands
            self.known[term] = self._fetch(term) if is_given else self._of(term, *map(self.__getitem__, term.operands))
        return self.known[term]

    def _of(self, term: Term, first: Value, *others: Value) -> Value:
        if term.operation == "nearest":
            return decoded(self._target, encoded(self._target, first, DTYPES[term.name]), DTYPES[term.name], F32)
        if term.operation == "exponent":
            return ((first.as_bits() + int(term.value) >> _F32.mantissa_bits) - _F32.bias).cast("sitofp", F32)
        return self._operations[term.operation](first, *others)


def _power_of_two(exponent: Value) -> Value:
    """The least is subnormal, and has only its mantissa's highest bit."""
    bits = exponent.cast("fptosi", I32) + _F32.bias << _F32.mantissa_bits
    return bits.max(1 << _F32.mantissa_bits - 1).viewed(F32)
