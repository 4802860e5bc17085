"""The attributes of MLIR's `linalg.pack`: `outer_dims_perm = [1, 0] inner_dims_pos = [0, 1] inner_tiles = [8, 32]`.

A whole operation also has the types before and after, which must agree with the attributes:

    %0 = linalg.pack %a inner_dims_pos = [0, 1] inner_tiles = [8, 4] into %b : tensor<8x16xf16> -> tensor<1x4x8x4xf16>
"""

from __future__ import annotations

import re
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.dtypes import DType
from restride.errors import LayoutError
from restride.notation.diagnostics import TextError, suggestion
from restride.notation.log_lines import LogLine, sizes_of, type_named
from restride.notation.nesting import Nest, Request, digits_of

_ATTRIBUTES = ("outer_dims_perm", "inner_dims_pos", "inner_tiles")

_OPERATION = re.compile(r"\b(?:linalg|tensor)\.(un)?pack\s+%[\w.#$-]+\s*(?:padding_value\s*\([^)]*\))?")
_AFTER = re.compile(r"[\s,]*(?:into\s.*)?", re.DOTALL)
_TYPE = re.compile(r"\b(?:tensor|memref)<\s*((?:(?:[0-9]+|\?)x)*)(\w+)\s*(,?)")


def stated(text: str) -> LogLine | None:
    if not (operation := _OPERATION.search(text)):
        return None
    attributes, _, rest = text[operation.end() :].partition("into ")
    types = [*map(_shaped, _TYPE.finditer(rest)), None, None][:2]
    logical, packed = types[::-1] if operation[1] else types
    if logical and packed and logical.types != packed.types:
        raise LayoutError(f"The line packs {logical.types[0]} as {packed.types[0]}. Give it one type.")

    def meaning(request: Request) -> Nest:
        nest = parse(attributes.strip(), request)
        sizes = [size or ceil_div(request.shape[dim], place) for dim, place, size, _ in nest.digits]
        own = packed.sizes if packed else None
        if own is not None and not (len(own) == len(sizes) and all(map(range.__contains__, own, sizes))):
            raise LayoutError(
                f"The line's attributes pack {tuple(request.shape)} as {'x'.join(map(str, sizes))}, which is not its "
                "packed type. Check the shape, and that the line is whole."
            )
        return nest

    return LogLine(meaning, known.types if (known := logical or packed) else (), logical.sizes if logical else None)


class _Shaped(NamedTuple):
    types: list[DType]
    sizes: list[range]


def _shaped(match: re.Match[str]) -> _Shaped:
    """MLIR's integers such as i8 have no sign, and so agree with either."""
    dims, name, has_more = match.groups()
    if has_more:
        raise LayoutError(
            "A type in the line has an encoding or strides of its own, which are not read. Give its blocks."
        )
    names = [name, f"u{name[1:]}"] if re.fullmatch("i(4|8|16|32|64)", name) else [name]
    return _Shaped([*map(type_named, names)], sizes_of(dims.split("x")[:-1], "type"))


def parse(text: str, request: Request) -> Nest:
    given, rank, at = dict[str, list[int]](), len(request.shape), 0
    while not _AFTER.fullmatch(text, at):
        item = re.compile(r"[\s,]*(\w+)\s*=\s*\[([^\]]*)\]").match(text, at)
        if not item:
            raise TextError("Expected an attribute such as inner_tiles = [8, 32].", text, at)
        if item[1].lower() not in _ATTRIBUTES or item[1].lower() in given:
            message = f"{item[1]} is repeated, or no attribute of linalg.pack.{suggestion(item[1], _ATTRIBUTES)}"
            raise TextError(message, text, item.start(1))
        numbers = item[2].split(",") if item[2].strip() else []
        if not all(re.fullmatch(r"\s*[0-9]{1,19}\s*", number) for number in numbers):
            raise TextError("Expected whole numbers. Put in the value of a dynamic tile.", text, item.start(2))
        given[item[1].lower()], at = [int(number.strip()) for number in numbers], item.end()
    outer, dims, tiles = given.get("outer_dims_perm") or list(range(rank)), *map(given.get, _ATTRIBUTES[1:])
    if dims is None or tiles is None or len(dims) != len(tiles) or 0 in tiles:
        raise LayoutError("linalg.pack needs inner_dims_pos and inner_tiles, with a tile of 1 or more for each dim.")
    if sorted(outer) != list(range(rank)) or len(set(dims)) < len(dims) or not set(dims) <= set(outer):
        raise LayoutError(f"outer_dims_perm must order all {rank} dims, and inner_dims_pos name some of them once.")
    return Nest(digits_of([*[(dim, None) for dim in outer], *zip(dims, tiles, strict=True)]))
