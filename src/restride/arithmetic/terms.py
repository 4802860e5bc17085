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

from restride.dtypes import DType
from restride.support.lazy import lazy


class Scope(enum.IntEnum):
    """What a term has one value for."""

    CALL = 0
    ROW = 1
    ELEMENT = 2


ARRAYS = {"single": Scope.CALL, "row": Scope.ROW, "element": Scope.ELEMENT}  # the leaves that read memory
_LEAVES = ARRAYS | {"constant": Scope.CALL, "number": Scope.CALL, "place": Scope.ELEMENT}


def _operator(operation: str) -> Callable[[Term, Term | float], Term]:
    def apply(self: Term, other: Term | float) -> Term:
        return Term(operation, (self, constant(other)))

    return apply


@dataclass(frozen=True)
class Term:
    operation: str
    operands: tuple[Term, ...] = ()
    name: str = ""  # of the array or the number that a leaf reads, or of the type that is rounded to
    value: float = 0  # of a constant
    shift: Term | None = None  # see `total`

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    roughly_over = _operator("roughly divide")  # to within a few units of the last place
    __and__ = _operator("and")
    __gt__ = _operator("greater")
    equals = _operator("equal")
    with_sign_of = _operator("copy sign")

    def __abs__(self) -> Term:
        return Term("abs", (self,))

    def __neg__(self) -> Term:
        return Term("negative", (self,))

    @property
    def reduces(self) -> bool:
        return self.operation in ("greatest", "peak", "total")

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


def single(name: str) -> Term:
    """From an array that has one value in all."""
    return Term("single", name=name)


def place() -> Term:
    """The number of each element within its row, from 0."""
    return Term("place")


def whole(value: Term) -> Term:
    """The nearest whole number, ties to even."""
    return Term("whole", (value,))


def finite_or_zero(magnitude: Term) -> Term:
    """Replace infinity and NaN by 0, in a value with no sign."""
    return Term("finite or zero", (magnitude,))


def nearest(value: Term, dtype: DType) -> Term:
    """The nearest value of a float type, ties to even."""
    return Term("nearest", (value,), dtype.name)


def exponent(positive: Term, carry: int) -> Term:
    """The exponent of an f32 after adding `carry` to its bits: -127 for 0 and subnormals, and 128 for infinity."""
    return Term("exponent", (positive,), value=carry)


def power_of_two(exponent: Term) -> Term:
    """Exactly, for a whole number from -127 to 127."""
    return Term("power of two", (exponent,))


def exp(power: Term, *, may_be_positive: bool = False) -> Term:
    return Term("exp" if may_be_positive else "exp of nonpositive", (power,))


def log(positive: Term) -> Term:
    return Term("log", (positive,))


def where(condition: Term, then: Term | float, otherwise: Term | float) -> Term:
    return Term("where", (condition, constant(then), constant(otherwise)))


def greatest(values: Term) -> Term:
    """Of a row. It passes over NaN, and is never less than the least finite number, so it can be taken from -inf."""
    return Term("greatest", (values,))


def peak(values: Term) -> Term:
    """The greatest of 0 and a row's values, going by their bits. So a NaN with no sign is greater than any number."""
    return Term("peak", (values,))


def total(values: Term, shift: Term | None = None) -> Term:
    """Of a row. `shift` says that the values were divided by `exp(shift)`, which matters where a row is cut up."""
    return Term("total", (values,), shift=shift)
