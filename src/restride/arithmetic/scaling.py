"""Finding a quantisation's scales, as formulas whose rows are its groups.

A formula gives each group its `scale` and any `zero_point`, to be stored, and a `factor`. The values are then just what
a reorder gives with that factor and zero point: see `conversion_of`.
"""

from __future__ import annotations

import functools
import math

from restride.arithmetic import terms
from restride.arithmetic.reductions import Formula
from restride.arithmetic.terms import Term, constant, element, peak, total, where
from restride.arithmetic.transfer import Conversion
from restride.floats import FORMATS, integer_range, largest
from restride.problem.compensation import TABLES
from restride.problem.schemes import LEAST_GLOBAL_SCALE, Scheme

_X = element("src")
_MAGNITUDE, _BELOW_ZERO = peak(abs(_X)), peak(-_X)
_MANTISSA = 1 << FORMATS["f32"].mantissa_bits


@functools.cache
def formula_of(scheme: Scheme) -> Formula:
    """A NaN reaches the scale, and so its whole group decodes as NaN.

    So does an infinity, and a scale that its type cannot hold, since a clamped scale would decode to wrong finite
    values. MX scales and GGUF's need no such step: with them those groups already decode to infinities or NaN.

    The NaN is replaced by a constant, and kept out of the factor, since CPUs disagree on a computed NaN's sign.
    """
    if scheme.rule:
        exponent, is_number = _exponent(scheme), _MAGNITUDE.equals(_MAGNITUDE)
        scale, factor = (terms.power_of_two(each) for each in (exponent, -exponent))
        outputs = {"scale": where(is_number, scale, math.nan), "factor": where(is_number, factor, 1)}
        return Formula(f"scales of {scheme.text}", outputs)
    measure = {"magnitude": _MAGNITUDE, "range": peak(_X) + _BELOW_ZERO, "extreme": _extreme(scheme)}[scheme.measure]
    unrounded = measure / scheme.reach
    overall = terms.single("global_scale") if scheme.has_global_scale else None
    scale = unrounded / overall if overall else unrounded
    if scheme.limits:
        scale = _clamped(scale, *scheme.limits)
    if scheme.applies != "reciprocal":
        scale = terms.nearest(scale, scheme.scale)
    if scheme.instead_of_zero:
        scale = where(scale.equals(0), scheme.instead_of_zero, scale)
    factor = {
        "stored": scale,
        "stored reciprocal": (constant(1) / overall if overall else constant(1)) / scale,
        "reciprocal": where(unrounded.equals(0), 0, constant(1) / unrounded),
    }[scheme.applies]
    is_usable = {
        "stored": _is_finite(scale),
        "stored reciprocal": _is_finite(measure) & _is_finite(factor),
        "reciprocal": scale.equals(scale),
    }[scheme.applies]
    outputs = {"scale": where(is_usable, scale, math.nan), "factor": where(is_usable, factor, 1)}
    if scheme.finds_zero_point:
        least, greatest = integer_range(scheme.values)
        zero_point = terms.whole(_clamped(_BELOW_ZERO / unrounded + least, least, greatest))
        outputs["zero_point"] = where(unrounded > 0, _unless_nan(zero_point, 0), 0)
    return Formula(f"scales of {scheme.text}", outputs)


@functools.cache
def global_formula_of(scheme: Scheme) -> Formula:
    """For one row that is the whole tensor. The largest of the groups' scales is then the largest of its type.

    Infinity and NaN are passed over, so that each spoils only its own group.
    """
    absmax = peak(terms.finite_or_zero(abs(_X)))
    overall = absmax / (scheme.reach * largest(scheme.scale))
    raised = where(overall > LEAST_GLOBAL_SCALE, overall, LEAST_GLOBAL_SCALE)
    outputs = {"global_scale": where(absmax.equals(0), 1, raised)}
    return Formula(f"global scale of {scheme.text}", outputs)


def conversion_of(scheme: Scheme) -> tuple[Conversion, dict[str, str]]:
    """What makes the values, and which of the formula's outputs each of its terms is."""
    given = {"dst_scale" if scheme.applies == "stored" else "src_scale": "factor"}
    given |= {"dst_zero_point": "zero_point"} if scheme.finds_zero_point else {}
    zero_point = 0 if scheme.addend else scheme.zero_point  # An addend already includes the zero point.
    return Conversion(tuple(given), tuple(given), True, scheme.rounding, scheme.addend, zero_point), given


@functools.cache
def dequantizing_formula_of(has_zero_point: bool, has_global_scale: bool) -> Formula:
    value = element("values") - element("zero_point") if has_zero_point else element("values")
    scale = element("scale") * terms.number("src_scale") if has_global_scale else element("scale")
    name = "dequantize" + " with zero points" * has_zero_point + " with a global scale" * has_global_scale
    return Formula(name, {"dst": value * scale})


@functools.cache
def compensation_formula_of(tables: tuple[str, ...]) -> Formula:
    outputs = {name: _wrapped_to_s32(total(_X) * TABLES[name]) for name in tables}
    return Formula(f"compensation for {' and '.join(tables)}", outputs)


def _wrapped_to_s32(integer: Term) -> Term:
    """Reduce a whole f64 modulo 2 ** 32. The kernel's own s32 sum wraps, so only a wrapped entry cancels it."""
    turns = terms.whole((integer + 0.5) * 2.0**-32)
    return integer - turns * 2.0**32


def _extreme(scheme: Scheme) -> Term:
    """Each element of the largest magnitude bids a whole number, more the earlier it is, and a quarter with its sign.

    In the group 3, -5, 5, 1 the bids are 0, 2.75, 2.25 and 0. The highest is under a whole number, so -5 came first.
    """
    bid = constant(scheme.group) - terms.place() + constant(0.25).with_sign_of(_X)
    highest = peak(where(abs(_X).equals(_MAGNITUDE), bid, 0))
    return _MAGNITUDE.with_sign_of(highest - terms.whole(highest))


def _exponent(scheme: Scheme) -> Term:
    """Of a scale. The largest magnitude gets the exponent of the values' largest, or one less if the rule carries."""
    half_significand, top = math.frexp(scheme.reach)
    carry = {
        "floor": 0,
        "ceil": _MANTISSA - 1,
        "even": _MANTISSA >> FORMATS[scheme.values.name].mantissa_bits + 1,
        "rceil": _MANTISSA - 1 - int((2 * half_significand - 1) * _MANTISSA),
    }[str(scheme.rule)]
    exponent = _clamped(terms.exponent(_MAGNITUDE, carry) - (top - 1), -127, 127)
    if scheme.rule == "rceil":  # which takes the least scale that is large enough, and for infinity none is
        exponent = where(_MAGNITUDE.equals(math.inf), 127, exponent)
    return exponent


def _clamped(value: Term, least: float, greatest: float) -> Term:
    """NaN stays NaN."""
    return where(value > greatest, greatest, where(constant(least) > value, least, value))


def _is_finite(positive: Term) -> Term:
    return constant(math.inf) > positive


def _unless_nan(value: Term, otherwise: float) -> Term:
    return where(value.equals(value), value, otherwise)
