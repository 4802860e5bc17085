"""A formula's terms as emitted vectors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping

from restride.arithmetic.terms import Term
from restride.cpu.emit.elementary import exp, log
from restride.cpu.emit.function import Function
from restride.cpu.emit.values import Value


class Terms:
    """The values that are at hand at one point of the code. Others are computed from them when first asked for.

    `fetch` gives those that have no operands, and the reductions.
    """

    def __init__(self, f: Function, known: Mapping[Term, Value], fetch: Callable[[Term], Value]) -> None:
        self.known, self._fetch = dict(known), fetch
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
        }

    def __getitem__(self, term: Term) -> Value:
        if term not in self.known:
            operation = self._operations.get(term.operation)
            self.known[term] = operation(*map(self.__getitem__, term.operands)) if operation else self._fetch(term)
        return self.known[term]
