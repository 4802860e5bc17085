"""Values of the emitted code, with Python's operators, so that a generator reads like the code it emits.

They are `arithmetic.vectors.Vector`s in LLVM IR, and may be scalars too. They add shuffles and intrinsics to that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

Type = Any  # llvmlite has no annotations

VOID, PTR = ir.VoidType(), ir.PointerType()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


class _BrainFloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it. It is only ever the result of an intrinsic."""

    def __str__(self) -> str:
        return "bfloat"


BF16 = _BrainFloat()
_FLOAT_BITS = {ir.HalfType: 16, _BrainFloat: 16, ir.FloatType: 32, ir.DoubleType: 64}


def integer(bits: int) -> Type:
    return ir.IntType(bits)


def floating(bits: int) -> Type:
    return {16: F16, 32: F32, 64: F64}[bits]


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def bits_of(element: Type) -> int:
    return _FLOAT_BITS.get(type(element)) or int(element.width)


def mangled(of: Type) -> str:
    """A type as it appears in the name of an intrinsic."""
    if isinstance(of, ir.VectorType):
        return f"v{of.count}{mangled(of.element)}"
    return f"{'f' if type(of) in _FLOAT_BITS else 'i'}{bits_of(of)}"


def constant(of: Type, number: float) -> Any:
    if isinstance(of, ir.VectorType):
        return ir.Constant(of, [constant(of.element, number)] * of.count)
    return ir.Constant(of, float(number) if type(of) in _FLOAT_BITS else number)


def constants(builder: Any, numbers: Sequence[float], element: Type) -> Value:
    return Value(builder, ir.Constant(vector(element, len(numbers)), [constant(element, n) for n in numbers]))


def undefined(builder: Any, of: Type) -> Value:
    return Value(builder, ir.Constant(of, ir.Undefined))


def call(builder: Any, name: str, returns: Type, *arguments: Value) -> Value:
    """Call an intrinsic or an outside function, declaring it on first use."""
    callee = builder.module.globals.get(name)
    if callee is None:
        callee = ir.Function(builder.module, ir.FunctionType(returns, [each.type for each in arguments]), name)
    return Value(builder, builder.call(callee, [each.ir for each in arguments]))


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._new(instruction(self.ir, self.like(other).ir))

    return emit


def _comparison(relation: str) -> Callable[[Value, Value | float], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(compare(relation, self.ir, self.like(other).ir))

    return emit


class _Unread(int):
    """An undefined lane of a shuffle mask, in a form that passes llvmlite's check of the mask's range."""

    def __str__(self) -> str:
        return "undef"


@functools.lru_cache(maxsize=4096)
def _mask(indices: tuple[int | None, ...]) -> Any:
    return ir.Constant(vector(I32, len(indices)), [I32(_Unread() if i is None else i) for i in indices])


class Value:
    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value

    @property
    def type(self) -> Type:
        return self.ir.type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(getattr(self.type, "count", 0))

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    @property
    def bits(self) -> int:
        """Of one lane."""
        return bits_of(self.element)

    @property
    def is_float(self) -> bool:
        return type(self.element) in _FLOAT_BITS

    def _new(self, value: Any) -> Value:
        return Value(self.builder, value)

    def shaped(self, element: Type) -> Type:
        """The type with as many lanes as this value, each an `element`."""
        return vector(element, self.lanes) if self.lanes else element

    def like(self, other: Value | float) -> Value:
        """A number, or a scalar, as a value of this one's type."""
        if not isinstance(other, Value):
            return self._new(constant(self.type, other))
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __radd__ = __add__
    __rmul__ = __mul__
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def exceeds(self, other: Value | int) -> Value:
        """As unsigned integers."""
        return self._new(self.builder.icmp_unsigned(">", self.ir, self.like(other).ir))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("An emitted value is known only when the code runs. Branch with Function.when().")

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """This condition's choice, lane by lane. At least one side is a value."""
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        return self._new(self.builder.select(self.ir, model.like(then).ir, model.like(otherwise).ir))

    def min(self, other: Value | float) -> Value:
        """For floats, `other` where either is NaN: what x86 does in one instruction."""
        other = self.like(other)
        return (self < other).select(self, other) if self.is_float else self.intrinsic("smin", other)

    def max(self, other: Value | float) -> Value:
        other = self.like(other)
        return (self > other).select(self, other) if self.is_float else self.intrinsic("smax", other)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """One whose operands and result all have this value's type."""
        return call(self.builder, f"llvm.{name}.{mangled(self.type)}", self.type, self, *map(self.like, others))

    def cast(self, instruction: str, element: Type) -> Value:
        """Convert each lane with one of LLVM's casts, such as `zext` or `sitofp`."""
        if element == self.element:
            return self
        return self._new(getattr(self.builder, instruction)(self.ir, self.shaped(element)))

    def resized(self, bits: int, *, signed: bool = False) -> Value:
        """Each integer lane extended or truncated."""
        return self.cast("trunc" if bits < self.bits else "sext" if signed else "zext", integer(bits))

    def viewed(self, element: Type) -> Value:
        """The same bits, as lanes of another type, and so perhaps as another number of lanes."""
        of = vector(element, self.lanes * self.bits // bits_of(element)) if self.lanes else element
        return self._new(self.builder.bitcast(self.ir, of))

    def as_bits(self) -> Value:
        return self.viewed(integer(self.bits))

    def as_float(self) -> Value:
        return self.viewed(floating(self.bits))

    def to_float(self, bits: int, *, signed: bool = True) -> Value:
        of_floats, of_integers = "fpext" if bits > self.bits else "fptrunc", "sitofp" if signed else "uitofp"
        return self.cast(of_floats if self.is_float else of_integers, floating(bits))

    def to_integer(self, bits: int, *, signed: bool = True) -> Value:
        return self.cast("fptosi" if signed else "fptoui", integer(bits))

    def magnitude(self) -> Value:
        return (self.as_bits() & (1 << self.bits - 1) - 1).viewed(self.element)

    def __neg__(self) -> Value:
        return (self.as_bits() ^ 1 << self.bits - 1).viewed(self.element)

    def with_sign_of(self, other: Value) -> Value:
        return self.intrinsic("copysign", other)

    def sqrt(self) -> Value:
        return self.intrinsic("sqrt")

    def unsigned_min(self, other: int) -> Value:
        return self.intrinsic("umin", other)

    def is_nan(self) -> Value:
        return self._new(self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def lane(self, index: int) -> Value:
        return self._new(self.builder.extract_element(self.ir, I32(index)))

    def permuted(self, indices: Value) -> Value:
        """Lanes picked by indices that are known only at run time. AVX2 and AVX-512 do it in one instruction."""
        result = undefined(self.builder, self.type).ir
        for lane in range(self.lanes):
            found = self.builder.extract_element(self.ir, indices.lane(lane).ir)
            result = self.builder.insert_element(result, found, I32(lane))
        return self._new(result)

    def splat(self, lanes: int) -> Value:
        single = self.builder.insert_element(ir.Constant(vector(self.type, 1), ir.Undefined), self.ir, I32(0))
        return self._new(single).shuffled([0] * lanes)

    def shuffled(self, indices: Sequence[int | None], other: Value | None = None) -> Value:
        """Lanes picked from this vector followed by `other`, which has its type. None is a lane that nobody reads."""
        if len(indices) == self.lanes and all(index in (lane, None) for lane, index in enumerate(indices)):
            return self
        second = ir.Constant(self.type, ir.Undefined) if other is None else other.ir
        return self._new(self.builder.shuffle_vector(self.ir, second, _mask(tuple(indices))))
