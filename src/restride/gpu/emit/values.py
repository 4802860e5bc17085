"""The lines of a kernel, and values whose operators add to them.

>>> source = Source()
>>> x = Value(source, "x", "int", 32, (8,))
>>> _ = (x & 15).to_float(32) * 0.5
>>> print(*source.lines, sep="\\n")
v0 = x & 15
v1 = v0.to(tl.float32)
v2 = v1 * 0.5
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

Shape = tuple[int, ...]
Kind = Literal["float", "int", "bool"]


class Source:
    """Unless it is `for_hardware`, it keeps clear of operations that Triton's interpreter gets wrong."""

    def __init__(self, *, for_hardware: bool = False) -> None:
        self.lines, self.for_hardware, self._names = list[str](), for_hardware, dict[str, str]()

    def named(self, text: str, prefix: str = "v") -> str:
        """The variable that holds an expression. One that is spelt alike is computed once."""
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = name = f"{prefix}{len(self._names)}"
            self.lines.append(f"{name} = {text}")
        return self._names[text]

    def require(self, condition: Value, message: str) -> None:
        """Assert on the device that every lane is true. The interpreter would ignore `device_assert`."""
        if self.for_hardware:
            self.lines.append(f"tl.device_assert({condition}, {message!r})")
        else:
            self.lines.append(f"assert tl.min({condition}.to(tl.int32)) == 1, {message!r}")


def _operator(symbol: str, *, compares: bool = False) -> Callable[[Value, Value | float], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        is_plain = not isinstance(other, Value) and self.bits == 32 and (not other or 1e-37 < abs(other) < 2**31)
        right = self._new(repr(self._number(other)), ()) if is_plain else self.like(other)  # type: ignore[arg-type]
        result = self.computed(f"{self} {symbol} {right}", right)
        return result._as("bool", 1) if compares else result

    return emit


class Value:
    """An `arithmetic.vectors.Vector` that is a Triton tensor. Integers are of the signed types."""

    def __init__(self, source: Source, text: str, kind: Kind, bits: int, shape: Shape = ()) -> None:
        self.source, self._text, self.kind, self.bits, self.shape = source, text, kind, bits, shape

    def __str__(self) -> str:
        return self._text

    def _new(self, text: str, shape: Shape) -> Value:
        return Value(self.source, text, self.kind, self.bits, shape)

    def _as(self, kind: Kind, bits: int) -> Value:
        return Value(self.source, self._text, kind, bits, self.shape)

    def computed(self, text: str, *others: Value, shape: Shape | None = None) -> Value:
        """Of this one's type. By default it has the shape that this and the others broadcast to."""
        shape = np.broadcast_shapes(self.shape, *[each.shape for each in others]) if shape is None else shape
        return self._new(self.source.named(text), shape)

    def _number(self, number: float) -> float:
        half = 1 << self.bits - 1
        return float(number) if self.kind == "float" else (int(number) + half) % (2 * half) - half

    def like(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return other
        number = repr(self._number(other)) if math.isfinite(other) else f'float("{other}")'
        return self._new(self.source.named(f"tl.full((), {number}, tl.{self.kind}{self.bits})", "c"), ())

    __add__ = _operator("+")
    __sub__ = _operator("-")
    __mul__ = _operator("*")
    __and__ = _operator("&")
    __or__ = _operator("|")
    __xor__ = _operator("^")
    __lshift__ = _operator("<<")
    __lt__ = _operator("<", compares=True)
    __gt__ = _operator(">", compares=True)
    __ge__ = _operator(">=", compares=True)
    equals = _operator("==", compares=True)
    _unequal = _operator("!=", compares=True)

    def differs(self, other: Value | float) -> Value:
        return (self < other) | (self > other) if self.kind == "float" else self._unequal(other)

    def is_nan(self) -> Value:
        return self._unequal(self)

    def __truediv__(self, other: Value | float) -> Value:
        """Triton's own division of f32 is approximate."""
        other = self.like(other)
        return self.computed(f"tl.div_rn({self}, {other})" if self.bits == 32 else f"{self} / {other}", other)

    def __rshift__(self, other: Value | float) -> Value:
        return self.computed(f"({self._unsigned} >> {other}).to(tl.int{self.bits})")

    @property
    def _unsigned(self) -> str:
        return f"{self}.to(tl.uint{self.bits})"

    def __invert__(self) -> Value:
        return self.computed(f"~{self}")

    def __neg__(self) -> Value:
        """Triton's own is `0 - x`, which loses the sign of zero."""
        return (self.as_bits() ^ 1 << self.bits - 1).as_float()

    def magnitude(self) -> Value:
        return self.computed(f"tl.abs({self})")

    def sqrt(self) -> Value:
        """Return the correctly rounded root. Triton's own root of an f32 is approximate."""
        return self.computed(f"tl.sqrt_rn({self})" if self.bits == 32 else f"tl.sqrt({self})")

    def with_sign_of(self, other: Value) -> Value:
        sign = 1 << self.bits - 1
        return (self.as_bits() & sign - 1 | other.as_bits() & sign).as_float()

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        then, otherwise = model.like(then), model.like(otherwise)
        return model.computed(f"tl.where({self}, {then}, {otherwise})", self, then, otherwise)

    def min(self, other: Value | float) -> Value:
        return self._extreme("minimum", self.like(other), self.__lt__)

    def max(self, other: Value | float) -> Value:
        return self._extreme("maximum", self.like(other), self.__gt__)

    def _extreme(self, function: str, other: Value, wins: Callable[[Value], Value]) -> Value:
        """The interpreter's would keep a NaN."""
        if self.kind == "float" and not self.source.for_hardware:
            return wins(other).select(self, other)
        return self.computed(f"tl.{function}({self}, {other})", other)

    def fused(self, factor: Value, addend: Value) -> Value:
        """A product and a sum of f32, rounded once.

        The interpreter's would round twice. There the sum is taken in f64, and rounded to odd by what that lost.
        """
        if self.source.for_hardware:
            return self.computed(f"tl.fma({self}, {factor}, {addend})", factor, addend)
        a, b = self.to_float(64) * factor.to_float(64), addend.to_float(64)
        lost = a - (a + b - (a + b - a)) + (b - (a + b - a))
        toward_zero = (a + b).as_bits() + (lost * (a + b) < 0).resized(64, signed=True)
        return (toward_zero | lost.differs(0).resized(64)).as_float().to_float(32)

    def unsigned_min(self, other: int) -> Value:
        return self.computed(f"tl.minimum({self._unsigned}, {self.like(other)._unsigned}).to(tl.int{self.bits})")

    def as_bits(self) -> Value:
        return (
            self.computed(f"{self}.to(tl.int{self.bits}, bitcast=True)")._as("int", self.bits)
            if self.kind == "float"
            else self
        )

    def as_float(self) -> Value:
        return (
            self
            if self.kind == "float"
            else self.computed(f"{self}.to(tl.float{self.bits}, bitcast=True)")._as("float", self.bits)
        )

    def resized(self, bits: int, *, signed: bool = False) -> Value:
        if bits == self.bits:
            return self
        if self.kind == "bool":
            return self.select(self._as("int", bits).like(-1 if signed else 1), 0)
        return self.cast("int", bits, self._text if signed or bits < self.bits else self._unsigned)

    def to_float(self, bits: int, *, signed: bool = True) -> Value:
        if (self.kind, self.bits) == ("float", bits):
            return self
        return self.cast("float", bits, self._text if signed else self._unsigned)

    def to_integer(self, bits: int, *, signed: bool = True) -> Value:
        return self.cast("int", bits, self._text if signed else f"{self}.to(tl.uint{bits})")

    def cast(self, kind: Kind, bits: int, text: str) -> Value:
        """Of an expression of this value."""
        return self.computed(f"{text}.to(tl.{kind}{bits})")._as(kind, bits)
