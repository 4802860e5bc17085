"""Reading `vendor:NAME[,key=value]` by the catalogue. Where neither the name nor the type fixes a choice, it asks."""

from __future__ import annotations

import re

from restride.dtypes import DType
from restride.errors import LayoutError, Option
from restride.notation import digits
from restride.notation.catalogue import FORMATS, NAME_PREFIXES, REFUSED, Format, Parameter
from restride.notation.diagnostics import TextError, suggestion
from restride.notation.nesting import Nest, Request

_BY_NAME = {format.name.lower(): format for format in FORMATS}
NAMES = [format.name for format in FORMATS]
VENDORS = {name.partition(":")[0] for name in NAMES}


def refuse_by_name(name: str) -> None:
    for refused, reason in REFUSED.items():
        if name.lower() in (refused.lower(), refused.lower().rpartition(":")[2]):
            raise LayoutError(f"No layout can express {refused}, because {reason}.")


def find_format(vendor: str, name: str) -> Format | None:
    spellings = [f"{vendor}:{name.strip().lower().removeprefix(prefix)}" for prefix in ("", *NAME_PREFIXES)]
    return next((_BY_NAME[spelling] for spelling in spellings if spelling in _BY_NAME), None)


def parse(vendor: str, text: str, request: Request) -> Nest:
    """`text` is what follows the vendor's colon."""
    name, *options = text.split(",")
    refuse_by_name(f"{vendor}:{name.strip()}")
    if (format := find_format(vendor, name)) is None:
        own = [each for each in NAMES if each.startswith(f"{vendor}:")]
        nearest = suggestion(name.strip(), own) or suggestion(name.strip(), NAMES) or f" It has {', '.join(own)}."
        raise TextError(f"{vendor} has no format {name.strip()!r}.{nearest}", text, 0)
    given, at = dict[str, str](), len(name) + 1
    for option in options:
        key, _, value = (word.strip().lower() for word in option.partition("="))
        if key not in format.parameters or key in given:
            takes = f"takes {', '.join(format.parameters) or 'no parameter'}{', once each' * bool(format.parameters)}"
            raise TextError(f"{format.name} {takes}, and not {key!r}.{suggestion(key, format.parameters)}", text, at)
        parameter = format.parameters[key]
        if value not in parameter.choices and not (parameter.open and re.fullmatch("[1-9][0-9]{0,18}", value)):
            raise TextError(f"{format.name} takes {describe_parameter(key, parameter)}.", text, at)
        given[key], at = parameter.choices.get(value, value), at + len(option) + 1
    return nest_of(format, given, request)


def describe_parameter(key: str, parameter: Parameter) -> str:
    return f"{key}={'|'.join([*parameter.choices, *['N'] * parameter.open])} ({parameter.meaning})"


def nest_of(format: Format, given: dict[str, str], request: Request) -> Nest:
    dims, names = _dims(format, request)
    _check_width(format, request.dtype.stored_as_bits)
    missing = [
        describe_parameter(key, each)
        for key, each in format.parameters.items()
        if key not in given and not each.default
    ]
    if missing:
        key = missing[0].partition("=")[0]
        example = f"{format.name},{key}={next(iter(format.parameters[key].choices))}"
        raise LayoutError(
            f"{format.name} can mean several things. Say which with {' and '.join(missing)}, as in {example!r}."
        )
    values = dict[str, str]()
    for key, each in format.parameters.items():
        values[key] = given.get(key) or str(each.default(request) if callable(each.default) else each.default)
    values |= {key: str(derive(request, values)) for key, derive in format.derived.items()}
    if format.objection and (reason := format.objection(request, values)):
        raise LayoutError(f"{format.name} {reason}.")
    nest = digits.nest_of(format.digits(leading=True).format_map(values).format_map(values), dims, request)
    slowest = len(request.shape) - len(dims)
    pitches = {nest.digits[slowest].dim: ld} if (ld := int(values.get("ld", 0))) else {}
    return nest._replace(names=names, pitches=pitches, fill=format.fill_bits)


def _check_width(format: Format, dtype: DType) -> None:
    if format.bits and dtype.bits not in format.bits:
        widths = " or ".join(f"{bits}-bit" for bits in format.bits)
        raise LayoutError(
            f"{format.name} is for {widths} types, and {dtype} has {dtype.bits} bits. A format only orders elements, "
            "and quantises nothing. Give such a type, with scales if the values need quantising."
        )


def _dims(format: Format, request: Request) -> tuple[dict[str, int], str]:
    """Which dim of the shape each of the format's letters is, and the letter of each dim."""
    letters, rank = format.dims.removeprefix("..."), len(request.shape)
    if rank < len(letters) or (rank > len(letters) and letters == format.dims):
        least = "at least " * (letters != format.dims)
        raise LayoutError(f"{format.name} is for {least}{len(letters)} dims ({format.dims}), but the shape has {rank}.")
    if request.axes is None or (letters == "rc" and not set(letters) <= set(request.axes)):
        dims = dict(zip(letters, range(rank - len(letters), rank), strict=True))
        return dims, request.axes or letters.rjust(rank, "_")
    if not set(letters) <= set(request.axes):
        raise LayoutError(
            f"{format.name} needs the dims {letters!r}, but ", Option("axes="), f" calls them {request.axes!r}."
        )
    return {letter: request.axes.index(letter) for letter in letters}, request.axes
