"""What a kernel is specialised on, with every constant that its arithmetic needs worked out beforehand."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from restride.dtypes import DTYPES, DType
from restride.floats import FORMATS, integer_range
from restride.problem.parameters import Rounding, working_type


@dataclass(frozen=True, repr=False)
class Type:
    """A real type. Its elements are loaded and stored as signed integers of their width."""

    name: str

    def __repr__(self) -> str:
        """Triton's cache goes by this, so it changes with the facts."""
        return f"{self.name}_{zlib.crc32(repr(vars(self)).encode()):x}"

    def __post_init__(self) -> None:
        dtype = DTYPES[self.name]
        bits, signed = dtype.bits, dtype.family == "signed"
        facts: dict[str, Any] = {
            "family": dtype.family,
            "bits": bits,
            "lane": getattr(tl, f"int{bits}"),
            "integer": getattr(tl, f"{'u' * (not signed)}int{bits}"),
            "float": tl.float64 if self.name == "f64" else tl.float32,
        }
        if dtype.family == "float":
            format = FORMATS[self.name]
            facts |= format._asdict() | {"bias": format.bias, "sign": format.sign, "tiniest": float(format.value(1))}
            if bits < 32:  # as the bits of an f32: the largest value, and the one that would come next
                facts["top"], facts["over"] = (FORMATS["f32"].nearest(format.value(format.largest + k)) for k in (0, 1))
            else:
                facts["lowest"] = -float(format.value(format.largest))
        else:
            facts["least"], facts["greatest"] = least, greatest = integer_range(dtype)
            facts["bottom"] = float(least)
            for name, precision in (("top32", 24), ("top64", 53)):  # the largest float that is in range
                spare = max(0, greatest.bit_length() - precision)
                facts[name] = float(greatest >> spare << spare)
        vars(self).update(facts)


def _part(dtype: DType) -> Type:
    return Type({"c64": "f32", "c128": "f64"}.get(dtype.name, dtype.name))


@dataclass(frozen=True)
class Recipe:
    dst: Type
    src: Type
    other: Type  # the second input of a backward pass
    mask: Type  # of a softmax
    working: Type
    converts: bool
    computes: bool  # whether there is any scale, zero point or beta
    widens: bool  # whether a real number becomes a complex one
    saturate: bool
    rounding: Rounding
    log: bool = False
    zero_if_masked: bool = False

    @staticmethod
    def of(dst: DType, *inputs: DType, **options: Any) -> Recipe:
        widens = dst.family == "complex" and inputs[0].family != "complex"
        defaults = {"converts": True, "computes": True, "widens": widens, "saturate": True, "rounding": "even"}
        flags: dict[str, Any] = defaults | options
        return Recipe(
            _part(dst),
            _part(inputs[0]),
            _part(inputs[:2][-1]),
            _part(inputs[-1]),
            _part(working_type(dst, *inputs)),
            **flags,
        )
