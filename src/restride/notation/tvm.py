"""TVM's layouts, such as `NCHW16c`: every dim is a capital, and a number with a small letter is a block of it."""

from __future__ import annotations

import re

from restride.errors import LayoutError
from restride.notation.diagnostics import TextError
from restride.notation.nesting import Nest, Request, digits_of
from restride.notation.tags import dim_names


def parse(text: str, request: Request) -> Nest:
    parts: list[tuple[str, int | None]] = []
    for token in re.finditer(r"([A-Z])|([1-9][0-9]{0,18})([a-z])|\S", text):
        if not (token[1] or token[3]):
            raise TextError("A TVM layout has a capital for each dim, and blocks such as 16c.", text, token.start())
        if token[1] and (token[1].lower(), None) in parts:
            raise TextError(f"The dim {token[1]} is named twice.", text, token.start())
        if token[3] and token[3].upper() not in text:
            raise TextError(f"This is a block of {token[3].upper()}, which is no dim.", text, token.start(3))
        parts.append((token[1].lower(), None) if token[1] else (token[3], int(token[2])))
    names = dim_names(text, "".join(letter for letter, size in parts if size is None), request.axes)
    if len(names) != len(request.shape):
        raise LayoutError(f"TVM's {text!r} has {len(names)} dims, but the shape has {len(request.shape)}.")
    return Nest(digits_of([(names.index(letter), size) for letter, size in parts]), names)
