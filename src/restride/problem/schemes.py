"""Quantisation schemes, as rows of data. Nothing past this parser knows one by its name.

>>> scheme = parse_scheme("INT4, zero_point=1, scale=f32")
>>> scheme.text, scheme.values, scheme.measure, scheme.reach
('int4,zero_point=1', s4, 'range', 15.0)
"""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import DTypeError, LayoutError
from restride.floats import FORMATS, largest
from restride.problem.parameters import Rounding

_LONGEST = 200  # characters

# NVFP4 multiplies by 1 / (global scale * scale), and its least scale is 2 ** -6. This floor keeps that finite in f32.
LEAST_GLOBAL_SCALE = 2.0**-121


class Scheme(NamedTuple):
    """A group's scale is its `measure` over `reach`, held within any `limits` and rounded to the type `scale`.

    The measure is the group's largest magnitude; or the range of it and 0, which also gives a zero point; or its first
    element of that magnitude, sign included. An element is then divided by the stored scale, or multiplied by the
    reciprocal of the stored or the unrounded one. Those differ in the last place, which decides ties.
    """

    text: str  # in its usual spelling
    values: DType
    scale: DType
    group: int  # elements along the last dim, or 0 for the whole tensor
    reach: float
    measure: Literal["magnitude", "range", "extreme"] = "magnitude"
    rule: str | None = None  # by which the scale is made a power of two, in place of that division
    has_global_scale: bool = False  # one for the whole tensor, which brings the groups' scales within their limits
    limits: tuple[float, float] | None = None
    instead_of_zero: float = 0  # as a stored scale
    applies: Literal["stored", "stored reciprocal", "reciprocal"] = "stored"
    addend: float = 0  # before an element is rounded
    rounding: Rounding = "even"
    zero_point: int = 0  # that all groups have
    inline: tuple[tuple[int, int], ...] = ()  # where a group's values follow its scale in memory: their blocks

    @property
    def finds_zero_point(self) -> bool:
        return self.measure == "range"

    @property
    def block_bytes(self) -> int:
        """Of a scale and its group, where those lie `inline`."""
        return self.scale.itemsize + self.values.nbytes(self.group)


class _Family(NamedTuple):
    """Schemes that share a name. The first value of each option is its default."""

    row: Scheme
    options: dict[str, tuple[str, ...]]


_F8 = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")
_RULES = ("floor", "ceil", "rceil", "even")
_SCALES = ("f32", "bf16", "f16")


def _row(values: str, scale: str, group: int, reach: float = 0) -> Scheme:
    """With no `reach`, that follows from the type of the values."""
    return Scheme("", DTYPES[values], DTYPES[scale], group, reach)


def _microscaled(*types: str) -> _Family:
    return _Family(_row(types[0], "e8m0", 32)._replace(applies="stored reciprocal"), {"dtype": types, "rule": _RULES})


def _affine(*types: str) -> _Family:
    zero_point = {"zero_point": ("0", "1")} if DTYPES[types[0]].is_integer else {}
    return _Family(_row(types[0], "f32", 0), {"dtype": types, **zero_point, "scale": _SCALES})


_NVFP4 = _row("f4_e2m1", "f8_e4m3", 16)._replace(
    has_global_scale=True, limits=(2**-6, 448), applies="stored reciprocal"
)
_Q8_0 = _row("s8", "f16", 32, 127)._replace(applies="reciprocal", rounding="away", inline=((32, 1),))
_Q4_0 = _row("u4", "f16", 32, -8)._replace(
    measure="extreme", applies="reciprocal", addend=8.5, rounding="trunc", zero_point=8, inline=((16, 2), (2, 1))
)
FAMILIES = {
    "mxfp8": _microscaled(*_F8),
    "mxfp8_e5m2": _microscaled("f8_e5m2", "f8_e5m2fnuz"),
    "mxfp4": _microscaled("f4_e2m1"),
    "nvfp4": _Family(_NVFP4, {}),
    "fp8": _affine(*_F8),
    "int8": _affine("s8", "u8"),
    "int4": _affine("s4", "u4"),
    "gguf:Q8_0": _Family(_Q8_0, {}),
    "gguf:Q4_0": _Family(_Q4_0, {}),
}
_TWINS = {("mxfp8", dtype): "mxfp8_e5m2" for dtype in FAMILIES["mxfp8_e5m2"].options["dtype"]}  # a second spelling


def parse_scheme(text: object) -> Scheme:
    """A name, and then any options as `,option=value`. Letter case and spaces do not matter."""
    if not isinstance(text, str):
        raise DTypeError(f"A scheme is text such as 'nvfp4' or 'int4,zero_point=1', not a {type(text).__name__}.")
    if len(text) > _LONGEST:
        raise LayoutError(f"The scheme has {len(text)} characters, and one has at most {_LONGEST}.")
    return _parsed(text)


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Scheme:
    written, *words = "".join(text.lower().split()).split(",")
    name = next((name for name in FAMILIES if name.lower() == written), None)
    if name is None:
        raise LayoutError(f"There is no scheme {written!r}. Use one of: {', '.join(FAMILIES)}.")
    row, options = FAMILIES[name]
    chosen = {option: values[0] for option, values in options.items()} | _chosen(name, words, options)
    if twin := _TWINS.get((name, chosen.get("dtype", ""))):
        return _parsed(",".join([twin, *map("=".join, chosen.items())]))
    changed = [f"{option}={value}" for option, value in chosen.items() if value != options[option][0]]
    values = DTYPES[chosen.get("dtype", row.values.name)]
    row = row._replace(text=",".join([name, *changed]), values=values, rule=chosen.get("rule"))
    if "scale" in chosen:
        scale = DTYPES[chosen["scale"]]
        epsilon = math.ldexp(1, -FORMATS[scale.name].mantissa_bits)
        row = row._replace(scale=scale, instead_of_zero=epsilon)
    if chosen.get("zero_point") == "1":
        return row._replace(measure="range", reach=2.0**values.bits - 1)
    if values.family == "unsigned" and not row.zero_point:
        row = row._replace(zero_point=1 << values.bits - 1)
    return row._replace(reach=row.reach or ((2**values.bits - 1) / 2 if values.is_integer else largest(values)))


def _chosen(name: str, words: list[str], options: dict[str, tuple[str, ...]]) -> dict[str, str]:
    chosen = dict[str, str]()
    for option, _, value in (word.partition("=") for word in words):
        if option not in options:
            offer = f"It takes {', '.join(f'{each}=' for each in options)}" if options else "It takes none"
            raise LayoutError(f"{name} has no option {option!r}. {offer}, and its groups are given by group_shape=.")
        if option in chosen:
            raise LayoutError(f"The scheme gives {option}= twice. Give it once.")
        chosen[option] = as_dtype(value).name if option in ("dtype", "scale") else value
        if chosen[option] not in options[option]:
            raise LayoutError(f"The {option}= of {name} is one of {', '.join(options[option])}, and not {value!r}.")
    return chosen
