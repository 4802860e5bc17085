"""Text to blocks and back. Nothing past this package knows a format's name."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping

from restride.dtypes import DType, as_dtype
from restride.errors import DTypeError, LayoutError, Option
from restride.notation import cute, descriptors, mlir, openvino, tvm, vendors, xla
from restride.notation.catalogue import VENDOR_ALIASES
from restride.notation.faults import TextError, suggestion
from restride.notation.limits import check_inner_blocks
from restride.notation.nesting import Digit, Nest, Placement, Request, laid_out
from restride.notation.tags import LETTERS, parse_tag
from restride.notation.text import LayoutText, cleaned, parse_layout, parse_shape, parse_spelt_out

__all__ = ["Pitch", "Request", "check_axes", "is_whole", "parse_whole", "place", "relettered"]

Pitch = Mapping[str, int] | Mapping[int, int]

_GRAMMARS: dict[str, Callable[[str, Request], Nest | Placement]] = {
    "onednn": lambda text, request: parse_tag(text, len(request.shape), request.axes).nest,
    "openvino": openvino.parse,
    "tvm": tvm.parse,
    "xla": xla.parse,
    "cute": cute.parse,
    "mlir": mlir.parse,
}


def place(format: str | None, request: Request, pitch: Pitch | None) -> Placement:
    """The blocks that `format` gives to a tensor. No format means row-major."""
    if format is None:
        rank = len(request.shape)
        meaning: Nest | Placement = Nest([Digit(dim) for dim in range(rank)], request.axes or LETTERS[:rank])
    else:
        meaning = _meaning(cleaned(format), request)
    if isinstance(meaning, Placement):
        check_inner_blocks([block.size for dim in meaning.dims for block in dim[:-1]])
        if pitch is not None:
            raise LayoutError(f"{format!r} already gives every stride. Leave ", Option("pitch="), " out.")
        return meaning
    check_inner_blocks([digit.size for digit in meaning.digits if digit.size])
    if pitch is not None:
        pitches = _pitches(pitch, request.axes or meaning.names, len(request.shape), request.dtype)
        if pitches.keys() & meaning.pitches.keys():
            raise LayoutError(
                f"The ld in {format!r} and ", Option("pitch="), " give the same stride. Leave one of them out."
            )
        meaning = meaning._replace(pitches={**meaning.pitches, **pitches})
    return laid_out(request.shape, meaning)


def _meaning(format: str, request: Request) -> Nest | Placement:
    if (spelt_out := parse_spelt_out(format, request.shape)) is not None:
        return spelt_out
    prefix = re.match(r"([A-Za-z_0-9]+)\s*:[\s'\"]*", format)
    if not prefix:
        try:
            return _GRAMMARS["onednn"](format, request)
        except TextError as error:
            vendors.refuse_by_name(format)
            raise TextError([error.message, _other_notation(format, request)], format, error.position) from None
    vendor, rest = VENDOR_ALIASES.get(prefix[1].lower(), prefix[1].lower()), format[prefix.end() :]
    if vendor not in (known := sorted([*_GRAMMARS, *vendors.VENDORS])):
        nearest = suggestion(vendor, known) or f" The vendors are {', '.join(known)}."
        raise TextError(f"There is no vendor {prefix[1]!r}.{nearest}", format, 0)
    try:
        if vendor == "tensorrt" and "(" in rest:
            return descriptors.parse_tensorrt(rest, request)
        return _GRAMMARS[vendor](rest, request) if vendor in _GRAMMARS else vendors.parse(vendor, rest, request)
    except TextError as error:
        raise error.within(format, prefix.end()) from None


def _other_notation(format: str, request: Request) -> str:
    """A hint for a name that is no tag, but may have lost its vendor."""
    for vendor, parse in _GRAMMARS.items():
        try:
            parse(format, request)
        except LayoutError:
            continue
        return f" If it is {vendor}'s, write '{vendor}:{format}'."
    return suggestion(format.partition(",")[0], vendors.NAMES)


def is_whole(text: str) -> bool:
    """Whether the text is meant for `parse_whole`, and is not just a format."""
    text = cleaned(text)
    return bool(re.match(r"\w+\s*\[", text) or descriptors.parse_onednn(re.split(r"[\s,]", text)[0]))


def parse_whole(text: str) -> tuple[LayoutText, DType]:
    """Our own text, a whole XLA shape, or a oneDNN descriptor and its dims."""
    text = cleaned(text)
    words = text.replace(",", " ").split()
    if shape := re.fullmatch(r"(\w+)\s*\[([^\]]*)\]\s*(\{.*)", text, re.DOTALL):
        dtype = xla.TYPES.get(shape[1].lower(), shape[1])
        parsed = LayoutText(dtype, parse_shape(shape[2]), f"xla:{shape[3]}", None)
        if dtype in ("s4", "u4", "f4_e2m1") and "E(4)" not in shape[3]:
            raise LayoutError(
                f"Without E(4), XLA may hold {dtype} a byte each. Add E(4) if it is packed; if not, use s8 or u8."
            )
    elif words and (descriptor := descriptors.parse_onednn(words[0])):
        if len(words) < 2:
            raise LayoutError(
                f"A oneDNN descriptor has no dims. Put those from the end of its line after it: '{words[0]} 2x17x5x5'."
            )
        sizes = parse_shape(text[len(words[0]) :].strip(", \t"))
        parsed = LayoutText(descriptor.dtype, sizes, descriptor.format(sizes), None)
    else:
        parsed = parse_layout(text)
    try:
        return parsed, as_dtype(parsed.dtype)
    except DTypeError as error:
        raise UnknownTypeError(*error.args) from None


def relettered(format: str, rank: int, axes: str) -> str:
    """The abc-style tag that `str(layout)` wrote, in the letters of `axes`. Any other format stays as it is."""
    check_axes(axes, rank)
    letters = sorted(re.match("[a-z]*", format.strip().lower())[0])  # type: ignore[index]
    return parse_tag(format.strip(), rank).spelt(axes) if letters == list(LETTERS[:rank]) != sorted(axes) else format


class UnknownTypeError(LayoutError, DTypeError):
    """In a layout's text, a bad type is a fault of the text too."""


def check_axes(axes: object, rank: int) -> None:
    if not (isinstance(axes, str) and len(set(axes)) == len(axes) == rank and all("a" <= c <= "z" for c in axes)):
        raise LayoutError(
            Option("axes=", repr(axes)),
            f" must give each of the shape's {rank} dims its own small letter, as in 'hwc'.",
        )


def _pitches(pitch: Pitch, names: str, rank: int, dtype: DType) -> dict[int, int]:
    """Pitches by dim and in elements, from pitches by name and in bytes."""
    if not isinstance(pitch, Mapping):
        raise LayoutError(f"pitch={pitch!r} does not say which dim it is for. Write it as pitch={{'h': 1536}}.")
    dims: dict[object, int] = {dim: dim for dim in range(rank)} | {name: dim for dim, name in enumerate(names)}
    pitches: dict[int, int] = {}
    for name, nbytes in pitch.items():
        if name not in dims:
            raise LayoutError(
                Option("pitch="),
                f" names the dim {name!r}, but the dims are {names!r}. Name them with ",
                Option("axes="),
                ".",
            )
        if not isinstance(nbytes, numbers.Integral) or int(nbytes) * 8 % dtype.bits:
            raise LayoutError(f"A pitch of {nbytes!r} bytes is not a whole number of {dtype} elements.")
        pitches[dims[name]] = int(nbytes) * 8 // dtype.bits
    return pitches
