"""The interface against which shared arithmetic is written. Each back end implements it by emitting code."""

from __future__ import annotations

from typing import Protocol, Self


class Vector(Protocol):
    """A vector of floats, integers or conditions whose values are known only at run time.

    A Python number becomes a constant of the other operand's type. Integers wrap, and compare as signed. A comparison
    with NaN is false. `>>` shifts in zeros. Every float operation is rounded, and none is fused or reordered.
    """

    @property
    def bits(self) -> int:
        """The width of one lane."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __and__(self, other: Self | float, /) -> Self: ...
    def __or__(self, other: Self | float, /) -> Self: ...
    def __xor__(self, other: Self | float, /) -> Self: ...
    def __lshift__(self, other: Self | float, /) -> Self: ...
    def __rshift__(self, other: Self | float, /) -> Self: ...
    def __lt__(self, other: Self | float, /) -> Self: ...
    def __gt__(self, other: Self | float, /) -> Self: ...
    def __ge__(self, other: Self | float, /) -> Self: ...
    def __invert__(self) -> Self: ...
    def equals(self, other: Self | float, /) -> Self: ...
    def differs(self, other: Self | float, /) -> Self: ...
    def is_nan(self) -> Self: ...
    def sqrt(self) -> Self: ...
    def with_sign_of(self, other: Self, /) -> Self: ...
    def unsigned_min(self, other: int, /) -> Self: ...

    def magnitude(self) -> Self:
        """Clear the top bit of each lane. This works on a float and on its bits alike."""

    def __neg__(self) -> Self:
        """Flip the top bit of each lane. This works on a float and on its bits alike."""

    def like(self, other: Self | float) -> Self:
        """Return `other` as a vector of this vector's type."""

    def select(self, then: Self | float, otherwise: Self | float) -> Self:
        """Return `then` in the lanes where this condition holds. At least one argument must be a vector."""

    def min(self, other: Self | float) -> Self:
        """Return the minimum in each lane, or `other` where this vector is NaN."""

    def max(self, other: Self | float) -> Self:
        """Return the maximum in each lane, or `other` where this vector is NaN."""

    def as_bits(self) -> Self:
        """Reinterpret the bits as integers."""

    def as_float(self) -> Self:
        """Reinterpret the bits as floats."""

    def resized(self, bits: int, *, signed: bool = False) -> Self:
        """Extend or truncate integers or conditions to this width."""

    def to_float(self, bits: int, *, signed: bool = True) -> Self:
        """Convert integers or floats to the nearest floats of this width."""

    def to_integer(self, bits: int, *, signed: bool = True) -> Self:
        """Convert floats to integers, rounding toward zero. The floats must be in range."""
