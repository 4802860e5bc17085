"""A tensor's attributes, as the programs of Rockchip's RKNN print them.

index=0, name=out, n_dims=5, dims=[1, 2, 3, 3, 16], w_stride=0, fmt=NC1HWC2, type=INT8, zp=-5, scale=0.25
"""

from __future__ import annotations

import math
import re

from restride.errors import LayoutError
from restride.notation.log_lines import LogLine, Quantization, sizes_of, type_named
from restride.notation.nesting import Digit, Nest, Request

_FIELD = re.compile(r"(?:(?<![^\s,])|(?<=rknn:)|(?<=\]:))(\w+)\s*=\s*(\[[^\]]*\]|[^\s,]*)")
_SIZE_WITH_STRIDE = re.compile(r"(?i)\bsize_with_stride\s*=\s*[0-9]+")
_RANKS = {"NCHW": 4, "NHWC": 4, "NC1HWC2": 5}


def stated(text: str) -> LogLine | None:
    fields = _fields(text)
    if not (fields.get("dims", "").startswith("[") and fields.keys() & {"fmt", "n_dims", "n_elems", "type"}):
        return None
    dims, format = _dims(fields), fields.get("fmt", "UNDEFINED").upper()
    if format not in (*_RANKS, "UNDEFINED"):
        raise LayoutError(f"RKNN's fmt={format[:40]!r} is none of {', '.join(_RANKS)} and UNDEFINED. Mend the line.")
    sizes = [range(n, n + 1) for n in dims]
    digits = [Digit(dim) for dim in range(len(dims))]
    caveat = ""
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
        if block > 1:
            caveat = f"The line has {blocks} blocks of {block} channels, but omits how many channels are padding."
    h, pitches = 1 if format == "NHWC" else 2, {}
    if row or height:
        if 0 < row < dims[h + 1] or 0 < height < dims[h]:
            raise LayoutError(f"The line's w_stride or h_stride is less than its width or height, in {dims}. Mend it.")
        pitch = (row or dims[h + 1]) * math.prod(dims[h + 2 :])
        pitches = {h: pitch, h - 1: pitch * (height or dims[h])}
    stored = dims[0] * math.prod(dims[1:h]) * pitches[h - 1] if pitches else math.prod(dims)
    types = [type_named(fields["type"])] if "type" in fields else []
    allocated = _number(fields, "size_with_stride")

    def meaning(request: Request) -> Nest:
        nbytes = request.dtype.stored_as_bits.nbytes(stored)
        if allocated not in (0, nbytes):
            raise LayoutError(
                f"The line says size_with_stride={allocated}, but its dims and w_stride give {nbytes} bytes, so the "
                f"device's buffer has padding that the line does not show. For a buffer of {allocated} bytes, paste "
                f"the native attributes, or add the true w_stride and h_stride. For one of {nbytes} bytes, delete "
                "size_with_stride from the line."
            )
        return Nest(digits, pitches=pitches)

    return LogLine(meaning, types, sizes, shape_caveat=caveat, quantization=_quantization(fields))


def for_dump(text: str, nbytes: int) -> str:
    """Drop `size_with_stride` from a line if a dump of `nbytes` is the dense copy that the runtime hands out.

    The ordinary attributes of an output describe two buffers: that copy, of `size` bytes, and the device's own.
    """
    fields = _fields(text)
    is_dense_copy = fields.get("size") == str(nbytes) != fields.get("size_with_stride")
    return _SIZE_WITH_STRIDE.sub("", text) if is_dense_copy else text


def _fields(text: str) -> dict[str, str]:
    return {key.lower(): value for key, value in _FIELD.findall(text)}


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


def _quantization(fields: dict[str, str]) -> Quantization | None:
    """Floats are printed with a scale and a zero point too, which mean nothing."""
    method = fields.get("qnt_type", "AFFINE" if fields.keys() & {"scale", "zp"} else "NONE").upper()
    if method == "NONE" or "INT" not in fields.get("type", "INT").upper():
        return None
    if method == "DFP":  # fixed point, with fl fractional bits
        has_length = re.fullmatch("-?[0-9]{1,2}", fields.get("fl", ""))
        return Quantization(2.0 ** -int(fields["fl"]) if has_length else None)
    if not (method.startswith("AFFINE") and fields.keys() >= {"scale", "zp"}):
        return Quantization(None)
    try:
        return Quantization(float(fields["scale"]) or None, int(fields["zp"]))
    except ValueError:
        raise LayoutError("The line's scale must be a number, and its zp a whole number. Correct them.") from None
