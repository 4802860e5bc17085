"""`restride formats`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, Any

import typer

from restride.cli.options import AsJson
from restride.cli.output import Exit, print_json
from restride.errors import LayoutError
from restride.inspect.vendor_names import other_names
from restride.layout import Layout
from restride.notation.catalogue import FORMATS, GRAMMARS, Format
from restride.notation.diagnostics import suggestion
from restride.notation.vendors import NAMES, VENDORS, describe_parameter


def listed(format: Format) -> dict[str, Any]:
    return {
        "name": format.name,
        "meaning": format.meaning,
        "dims": format.dims,
        "digits": format.recipe,
        "notation": f"digits:{format.digits(leading=format.dims.startswith('...'))}" if format.dims else "",
        "parameters": [
            ("[{}]" if parameter.default else "{}").format(describe_parameter(key, parameter))
            for key, parameter in format.parameters.items()
        ],
        "fill": format.fill,
        "unconfirmed": format.unconfirmed,
    }


def _same_as(format: str) -> list[Format]:
    """The rows that can say what a format says, tried on sizes that no block divides."""
    sizes, names = (131, 137, 139, 149, 151, 157), list[str]()
    for rank in range(1, len(sizes) + 1):
        for dtype in ("f16", "s8", "u4"):
            with contextlib.suppress(LayoutError):
                names += other_names(Layout(sizes[:rank], format, dtype=dtype))
    fixed, vendors = {name.partition(",")[0] for name in names}, {name.partition(":")[0] for name in names}
    grammars = [each for each in GRAMMARS if each.name.partition(":")[0] in vendors - VENDORS]
    return [*grammars, *[each for each in FORMATS if each.name in fixed]]


def formats(
    query: Annotated[str, typer.Argument(help="Words in the names and their meanings, or a format.")] = "",
    as_json: AsJson = False,
) -> None:
    """List the vendors' formats, with their parameters and the fill that each vendor expects.

    Example: restride formats tensorrt
    """
    words = query.lower().split()
    rows = [listed(f) for f in (*GRAMMARS, *FORMATS) if all(word in f"{f.name} {f.meaning}".lower() for word in words)]
    rows = rows or list(map(listed, _same_as(query)))
    if as_json:
        print_json(rows)
    for row in [] if as_json else rows:
        print(f"{row['name']:28} {row['meaning']}")
        details = [("same as", f"'{row['notation']}', of the dims {row['dims']}")] * bool(row["dims"])
        details += [("parameter", each) for each in row["parameters"]]
        for name, value in [*details, ("fill", row["fill"]), ("unconfirmed", row["unconfirmed"])]:
            if value:
                print(f"{name:>27}: {value}")
    if not rows:
        print(f"No format matches {query!r}.{suggestion(query, NAMES)}", file=sys.stderr)
        raise typer.Exit(Exit.FAILED)
