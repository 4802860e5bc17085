"""Arithmetic as data: a small vocabulary of operations on the rows of a tensor, which a back end turns into code.

Python's operators build a term, and compute nothing. Each term knows how much it varies, and how many passes over a row
must be finished before it can be had:

>>> x = element("src")
>>> for term in (x * number("scale"), greatest(x), total(exp(x - greatest(x)))):
...     print(term.scope.name, term.stage)
ELEMENT 0
ROW 1
ROW 2

Terms that are spelt alike are equal, and are computed once. No operation is fused with another, or reordered.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from restride.lazy import lazy


class Scope(enum.IntEnum):
    """What a term has one value for."""

    CALL = 0
    ROW = 1
    ELEMENT = 2


_LEAVES = {"constant": Scope.CALL, "number": Scope.CALL, "row": Scope.ROW, "element": Scope.ELEMENT}


def _operator(operation: str) -> Callable[[Term, Term | float], Term]:
    def apply(self: Term, other: Term | float) -> Term:
        return Term(operation, (self, constant(other)))

    return apply


@dataclass(frozen=True)
class Term:
    operation: str
    operands: tuple[Term, ...] = ()
    name: str = ""  # of the array or the number that a leaf reads
    value: float = 0  # of a constant
    shift: Term | None = None  # see `total`

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __and__ = _operator("and")
    __gt__ = _operator("greater")
    equals = _operator("equal")

    @property
    def reduces(self) -> bool:
        return self.operation in ("greatest", "total")

    @lazy
    def scope(self) -> Scope:
        if not self.operands:
            return _LEAVES[self.operation]
        return Scope.ROW if self.reduces else max(each.scope for each in self.operands)

    @lazy
    def stage(self) -> int:
        """The number of reductions that come before it, one after another."""
        return max([each.stage for each in self.operands], default=0) + self.reduces

    def parts(self) -> Iterator[Term]:
        """All that it is made of, with each term after its operands, and itself last."""
        for each in self.operands:
            yield from each.parts()
        yield self

    def replacing(self, others: Mapping[Term, Term]) -> Term:
        if self in others:
            return others[self]
        return dataclasses.replace(self, operands=tuple([each.replacing(others) for each in self.operands]))


def constant(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term("constant", value=value)


def number(name: str) -> Term:
    """One of the call's `constants.SCALARS`."""
    return Term("number", name=name)


def element(name: str) -> Term:
    """Each element of an array. One of bools is a condition."""
    return Term("element", name=name)


def row(name: str) -> Term:
    """From an array that has one value for each row."""
    return Term("row", name=name)


def exp(power: Term, *, may_be_positive: bool = False) -> Term:
    return Term("exp" if may_be_positive else "exp of nonpositive", (power,))


def log(positive: Term) -> Term:
    return Term("log", (positive,))


def where(condition: Term, then: Term | float, otherwise: Term | float) -> Term:
    return Term("where", (condition, constant(then), constant(otherwise)))


def greatest(values: Term) -> Term:
    """Of a row. It passes over NaN, and is never less than the least finite number, so it can be taken from -inf."""
    return Term("greatest", (values,))


def total(values: Term, shift: Term | None = None) -> Term:
    """Of a row. `shift` says that the values were divided by `exp(shift)`, which matters where a row is cut up."""
    return Term("total", (values,), shift=shift)
