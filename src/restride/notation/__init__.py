"""Text to blocks and back. Nothing past this package knows a format's name."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping

from restride.dtypes import DType
from restride.errors import LayoutError, Option
from restride.notation import cute, descriptors, digits, inductor, mlir, openvino, rknn, tensorrt, tvm, vendors, xla
from restride.notation.catalogue import VENDOR_ALIASES
from restride.notation.diagnostics import TextError, suggestion
from restride.notation.limits import check_inner_blocks
from restride.notation.log_lines import LogLine, type_named
from restride.notation.nesting import Digit, Nest, Placement, Request, place_nest
from restride.notation.tags import LETTERS, parse_tag
from restride.notation.text import LayoutText, cleaned, parse_layout, parse_shape, parse_spelt_out

__all__ = [
    "Pitch",
    "Request",
    "UnknownTypeError",
    "check_axes",
    "has_type_and_shape",
    "is_full_layout",
    "parse_full_layout",
    "parse_log_line",
    "place",
    "rename_tag_letters",
]

Pitch = Mapping[str, int] | Mapping[int, int]

_GRAMMARS: dict[str, Callable[[str, Request], Nest | Placement]] = {
    "onednn": lambda text, request: parse_tag(text, len(request.shape), request.axes).nest,
    "openvino": openvino.parse,
    "tvm": tvm.parse,
    "xla": xla.parse,
    "cute": cute.parse,
    "mlir": mlir.parse,
    "digits": digits.parse,
}
_LINES = (rknn.stated, inductor.stated, cute.stated, mlir.stated, xla.stated, tensorrt.stated)
_PREFIX = re.compile(r"([A-Za-z_0-9]+)\s*:[\s'\"]*")
_OUR_OWN = re.compile(r"\w+\s*\[[^\]]*\]\s*[:@]")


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
    return place_nest(request.shape, meaning)


def _meaning(format: str, request: Request) -> Nest | Placement:
    if (spelt_out := parse_spelt_out(format, request.shape)) is not None:
        return spelt_out
    if line := _line(format):
        return line.placed(request)
    if not (prefix := _PREFIX.match(format)):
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
            return tensorrt.parse(rest, request)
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


def _line(text: str) -> LogLine | None:
    """What the text says, if it is a line that another program printed."""
    is_possible = ("[" in text or "(" in text or "<" in text) and not _OUR_OWN.match(text)
    return next(filter(None, (read(text) for read in _LINES)), None) if is_possible else None


def has_type_and_shape(text: str) -> bool:
    """Whether it starts with a type and a shape of the user's."""
    return bool(_OUR_OWN.match(cleaned(text)))


def parse_log_line(text: str) -> LogLine | None:
    """The same for a line that may come after a type and a shape of the user's."""
    return _line(text[given.end() :] if (given := _OUR_OWN.match(text := cleaned(text))) else text)


def is_full_layout(text: str) -> bool:
    """Whether the text is meant for `parse_full_layout`, and is not just a format."""
    text = cleaned(text)
    if line := _line(text):
        return bool(line.types) and line.shape is not None
    return bool(re.match(r"\w+\s*\[", text) or descriptors.parse_onednn(re.split(r"[\s,]", text)[0]))


def parse_full_layout(text: str) -> tuple[LayoutText, DType]:
    """Our own text, a line of another program's, or a oneDNN descriptor and its dims."""
    text = cleaned(text)
    words = text.replace(",", " ").split()
    if line := _line(text):
        if line.shape is None or not line.types:
            sizes_text = "2,3,4,5" if line.shape is None else ",".join(map(str, line.shape))
            raise LayoutError(
                f"The line does not say the tensor's {'whole shape' if line.shape is None else 'type'}. "
                f"Put the type and the shape in front of it, as in 'f32[{sizes_text}]:LINE'."
            )
        parsed = LayoutText(line.types[0].name, line.shape, text, None)
    elif words and (descriptor := descriptors.parse_onednn(words[0])):
        if len(words) < 2:
            raise LayoutError(
                f"A oneDNN descriptor has no dims. Put those from the end of its line after it: '{words[0]} 2x17x5x5'."
            )
        sizes = parse_shape(text[len(words[0]) :].strip(", \t"))
        parsed = LayoutText(descriptor.dtype, sizes, descriptor.format(sizes), None)
    else:
        parsed = parse_layout(text)
    return parsed, type_named(parsed.dtype)


def rename_tag_letters(format: str, rank: int, axes: str) -> str:
    """The abc-style tag that `str(layout)` wrote, in the letters of `axes`. Any other format stays as it is."""
    check_axes(axes, rank)
    letters = sorted(re.match("[a-z]*", format.strip().lower())[0])  # type: ignore[index]
    return (
        parse_tag(format.strip(), rank).with_letters(axes)
        if letters == list(LETTERS[:rank]) != sorted(axes)
        else format
    )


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
