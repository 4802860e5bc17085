"""The attributes of MLIR's `linalg.pack`: `outer_dims_perm = [1, 0] inner_dims_pos = [0, 1] inner_tiles = [8, 32]`."""

from __future__ import annotations

import re

from restride.errors import LayoutError
from restride.notation.faults import TextError, suggestion
from restride.notation.nesting import Nest, Request, digits_of

_ATTRIBUTES = ("outer_dims_perm", "inner_dims_pos", "inner_tiles")

# What surrounds the attributes when a whole operation is pasted.
_BEFORE = re.compile(r"(?:%\w+\s*=\s*)?(?:linalg|tensor)\.(?:un)?pack\s+%\w+\s*(?:padding_value\s*\([^)]*\))?|")
_AFTER = re.compile(r"[\s,]*(?:into\s.*)?", re.DOTALL)


def parse(text: str, request: Request) -> Nest:
    given, rank = dict[str, list[int]](), len(request.shape)
    at = before.end() if (before := _BEFORE.match(text)) else 0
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
