"""LLVM IR values with Python's operators, so that an emitter reads like the code that it emits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

Type = Any  # llvmlite has no type annotations.

VOID = ir.VoidType()
PTR = ir.PointerType()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()


class _BrainFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite lacks. It is used only as the result of an intrinsic."""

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
    return _FLOAT_BITS[type(element)] if type(element) in _FLOAT_BITS else int(element.width)


def mangled(of: Type) -> str:
    """Return a type as it is spelt in the name of an intrinsic."""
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
    """Call an intrinsic or an external function, declaring it on first use."""
    callee = builder.module.globals.get(name)
    if callee is None:
        callee = ir.Function(builder.module, ir.FunctionType(returns, [value.type for value in arguments]), name)
    return Value(builder, builder.call(callee, [value.ir for value in arguments]))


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


class _UndefinedIndex(int):
    """An undefined lane of a shuffle mask, in a form that passes llvmlite's check of the mask's range."""

    def __str__(self) -> str:
        return "undef"


@functools.lru_cache(maxsize=4096)
def _mask(indices: tuple[int | None, ...]) -> Any:
    return ir.Constant(vector(I32, len(indices)), [I32(_UndefinedIndex() if k is None else k) for k in indices])


class Value:
    """A scalar or a vector in the emitted code. It implements `arithmetic.vectors.Vector`, which documents the rules.

    Note that `//` and `%` are unsigned. Values are hashed and compared by identity; `equals` emits a comparison.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.ir = value

    @property
    def type(self) -> Type:
        return self.ir.type

    @property
    def lanes(self) -> int:
        """The number of lanes, or 0 for a scalar."""
        return int(getattr(self.type, "count", 0))

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return bits_of(self.element)

    @property
    def is_float(self) -> bool:
        return type(self.element) in _FLOAT_BITS

    def _new(self, value: Any) -> Value:
        return Value(self.builder, value)

    def shaped(self, element: Type) -> Type:
        """Return the type that has as many lanes as this value, with this element type."""
        return vector(element, self.lanes) if self.lanes else element

    def like(self, other: Value | float) -> Value:
        """Convert a Python number, or broadcast a scalar, to this value's type."""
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

    def unsigned_greater(self, other: Value | int) -> Value:
        return self._new(self.builder.icmp_unsigned(">", self.ir, self.like(other).ir))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("An emitted value is known only when the code runs. Branch with Function.when().")

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """Return `then` in the lanes where this condition holds. At least one argument must be a `Value`."""
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        return self._new(self.builder.select(self.ir, model.like(then).ir, model.like(otherwise).ir))

    def min(self, other: Value | float) -> Value:
        """Return the minimum. If either float is NaN the result is `other`, which x86 does in one instruction."""
        other = self.like(other)
        return (self < other).select(self, other) if self.is_float else self.intrinsic("smin", other)

    def max(self, other: Value | float) -> Value:
        other = self.like(other)
        return (self > other).select(self, other) if self.is_float else self.intrinsic("smax", other)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call an LLVM intrinsic whose operands and result all have this value's type."""
        return call(self.builder, f"llvm.{name}.{mangled(self.type)}", self.type, self, *map(self.like, others))

    def cast(self, instruction: str, element: Type) -> Value:
        """Convert each lane with one of LLVM's casts, such as `zext` or `sitofp`."""
        if element == self.element:
            return self
        return self._new(getattr(self.builder, instruction)(self.ir, self.shaped(element)))

    def resized(self, bits: int, *, signed: bool = False) -> Value:
        """Extend or truncate each integer lane."""
        extension = "sext" if signed else "zext"
        return self.cast("trunc" if bits < self.bits else extension, integer(bits))

    def viewed(self, element: Type) -> Value:
        """Reinterpret the bits as lanes of another type. The number of lanes changes with their width."""
        of = vector(element, self.lanes * self.bits // bits_of(element)) if self.lanes else element
        return self._new(self.builder.bitcast(self.ir, of))

    def as_bits(self) -> Value:
        return self.viewed(integer(self.bits))

    def as_float(self) -> Value:
        return self.viewed(floating(self.bits))

    def to_float(self, bits: int, *, signed: bool = True) -> Value:
        if self.is_float:
            return self.cast("fpext" if bits > self.bits else "fptrunc", floating(bits))
        return self.cast("sitofp" if signed else "uitofp", floating(bits))

    def to_integer(self, bits: int, *, signed: bool = True) -> Value:
        return self.cast("fptosi" if signed else "fptoui", integer(bits))

    def magnitude(self) -> Value:
        return (self.as_bits() & (self._sign_bit - 1)).viewed(self.element)

    def __neg__(self) -> Value:
        return (self.as_bits() ^ self._sign_bit).viewed(self.element)

    @property
    def _sign_bit(self) -> int:
        return 1 << (self.bits - 1)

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
        """Pick lanes by indices that are known only at run time. AVX2 and AVX-512 do this in one instruction."""
        result = undefined(self.builder, self.type).ir
        for lane in range(self.lanes):
            element = self.builder.extract_element(self.ir, indices.lane(lane).ir)
            result = self.builder.insert_element(result, element, I32(lane))
        return self._new(result)

    def splat(self, lanes: int) -> Value:
        """Broadcast a scalar to a vector."""
        single = self.builder.insert_element(ir.Constant(vector(self.type, 1), ir.Undefined), self.ir, I32(0))
        return self._new(single).shuffled([0] * lanes)

    def shuffled(self, indices: Sequence[int | None], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`, which has the same type. None is an unused lane."""
        if len(indices) == self.lanes and all(index in (lane, None) for lane, index in enumerate(indices)):
            return self
        second = ir.Constant(self.type, ir.Undefined) if other is None else other.ir
        return self._new(self.builder.shuffle_vector(self.ir, second, _mask(tuple(indices))))
