"""A tensor's attributes, as the programs of Rockchip's RKNN print them.

index=0, name=out, n_dims=5, dims=[1, 2, 3, 3, 16], w_stride=0, fmt=NC1HWC2, type=INT8, zp=-5, scale=0.25
"""

from __future__ import annotations

import math
import re

from restride.errors import LayoutError
from restride.notation.nesting import Digit, Nest
from restride.notation.stated import Stated, sizes_of, type_named

_FIELD = re.compile(r"(?:(?<![^\s,])|(?<=rknn:)|(?<=\]:))(\w+)\s*=\s*(\[[^\]]*\]|[^\s,]*)")
_RANKS = {"NCHW": 4, "NHWC": 4, "NC1HWC2": 5}


def stated(text: str) -> Stated | None:
    fields = {key.lower(): value for key, value in _FIELD.findall(text)}
    if not (fields.get("dims", "").startswith("[") and fields.keys() & {"fmt", "n_dims", "n_elems", "type"}):
        return None
    dims, format = _dims(fields), fields.get("fmt", "UNDEFINED").upper()
    if format not in (*_RANKS, "UNDEFINED"):
        raise LayoutError(f"RKNN's fmt={format[:40]!r} is none of {', '.join(_RANKS)} and UNDEFINED. Mend the line.")
    sizes, digits, remarks = [range(n, n + 1) for n in dims], [Digit(dim) for dim in range(len(dims))], []
    row, height = _number(fields, "w_stride"), _number(fields, "h_stride")
    if len(dims) != _RANKS.get(format) and (format == "NC1HWC2" or row or height):
        raise LayoutError(
            f"With fmt={format} and {len(dims)} dims, the line does not say which are the rows and the channels. "
            "NCHW and NHWC have 4 dims, and NC1HWC2 has 5: print them all, or leave w_stride out if rows have no gaps."
        )
    if format == "NC1HWC2":
        (_, blocks, _, _, block), _ = dims, sizes.pop()
        sizes[1] = range((blocks - 1) * block + 1, blocks * block + 1)
        digits = [Digit(0), Digit(1, block), Digit(2), Digit(3), Digit(1, 1, block)]
        remarks.append(
            f"The line has {blocks} blocks of {block} channels, and not how many are real, so all {blocks * block} are "
            "taken. For fewer, put the true type[N,C,H,W]:rknn: in front of it."
        )
    h, pitches = 1 if format == "NHWC" else 2, {}
    if row or height:
        if 0 < row < dims[h + 1] or 0 < height < dims[h]:
            raise LayoutError(f"The line's w_stride or h_stride is less than its width or height, in {dims}. Mend it.")
        pitch = (row or dims[h + 1]) * math.prod(dims[h + 2 :])
        pitches = {h: pitch, h - 1: pitch * (height or dims[h])}
    stored = dims[0] * math.prod(dims[1:h]) * pitches[h - 1] if pitches else math.prod(dims)
    types = [type_named(fields["type"])] if "type" in fields else []
    if types and _number(fields, "size_with_stride") not in (0, types[0].nbytes(stored)):
        remarks.append(
            f"The line's size_with_stride is not the {types[0].nbytes(stored)} bytes that its dims and w_stride "
            "give. A dump of that size has gaps or channels that the line does not show: print w_stride, or the native "
            "attributes."
        )
    return Stated(lambda _: Nest(digits, pitches=pitches), types, sizes, remarks, _flags(fields))


def _dims(fields: dict[str, str]) -> list[int]:
    """The array has room for more dims than the tensor has, and those are 0."""
    dims = [each[0] for each in sizes_of(re.findall(r"[^\s,]+", fields["dims"][1:-1]), "line")]
    while dims[-1:] == [0]:
        dims.pop()
    rank = _number(fields, "n_dims") or len(dims)
    if rank > len(dims) or 0 in dims or math.prod(dims[rank:]) > 1:
        raise LayoutError(f"The line says n_dims={rank}, but its dims are {dims}. Print them all.")
    return dims[:rank]


def _number(fields: dict[str, str], key: str) -> int:
    return sizes_of([fields.get(key, "0")], f"line's {key}")[0][0]


def _flags(fields: dict[str, str]) -> str:
    """Floats are printed with a scale and a zero point too, which mean nothing."""
    if "INT" not in fields.get("type", "INT").upper() or not fields.get("qnt_type", "AFFINE").upper().startswith("AFF"):
        return ""
    given = {"--scale": fields.get("scale", ""), "--zero-point": fields.get("zp", "")}
    return " ".join(f"{flag} {text}" for flag, text in given.items() if re.fullmatch(r"-?[0-9][-+.0-9e]*", text))
