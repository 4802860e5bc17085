"""OpenVINO's GPU formats, such as `b_fs_yx_fsv16`: tokens between underscores, slowest first.

A run of letters is whole dims, `fs` is the outer part of dim f, and `fsv16` or `fsa4` is a block of it.
"""

from __future__ import annotations

import re

from restride.errors import LayoutError, Option
from restride.notation.diagnostics import TextError
from restride.notation.nesting import Nest, Request, digits_of

_FAMILIES = ("bfvuwzyx", "goiwzyx")  # in the order of the shape
_COMMON_LETTERS = str.maketrans("bfzyx", "ncdhw")
_OUTSIDE_THE_GRAMMAR = re.compile(r"swizzled|__a|yxs|winograd|image_2d|nv12")
_MISNAMED = ("bs_fs_fsv8_bsv8", "bs_fs_fsv8_bsv16", "os_is_yx_osv32_isv2")  # OpenVINO's own table has other blocks


def parse(text: str, request: Request) -> Nest:
    text = text.lower()
    if unknown := _OUTSIDE_THE_GRAMMAR.search(text):
        message = f"OpenVINO's {unknown[0]!r} formats are not described by their names. Give the blocks with blocks=."
        raise TextError(message, text, unknown.start())
    if text in _MISNAMED:
        raise LayoutError(
            f"OpenVINO's name {text} and its own table disagree on the blocks. Give the tag that you mean."
        )
    parts: list[tuple[str, int | None]] = []
    split, start = set(), 0
    for token in text.split("_"):
        if block := re.fullmatch(r"([a-z])s[va]([1-9][0-9]{0,18})", token):
            parts.append((block[1], int(block[2])))
        elif re.fullmatch(r"[bfgoivuwzyx]s|[bfgoivuwzyx]+", token):
            parts += [(letter, None) for letter in token.removesuffix("s")]
            split |= {token[0]} if token.endswith("s") else set()
        else:
            raise TextError(
                "Expected dims such as yx, an outer part such as fs, or a block such as fsv16.", text, start
            )
        start += len(token) + 1
    letters = [letter for letter, size in parts if size is None]
    if len(set(letters)) < len(letters) or split != {letter for letter, size in parts if size}:
        raise LayoutError(f"OpenVINO's {text!r} must name each dim once, with an s exactly if it has blocks.")
    family = next((family for family in _FAMILIES if set(letters) <= set(family)), None)
    if family is None or len(letters) != len(request.shape):
        raise LayoutError(f"OpenVINO's {text!r} is not {len(request.shape)} dims out of {' or '.join(_FAMILIES)}.")
    names = "".join(letter for letter in family if letter in letters)
    if request.axes is not None:
        common = names.translate(_COMMON_LETTERS)
        if sorted(request.axes) not in (sorted(names), sorted(common)):
            raise LayoutError(
                Option("axes=", repr(request.axes)), f" must be the letters {names!r} or {common!r}, in any order."
            )
        own = sorted(request.axes) == sorted(names)
        names = request.axes if own else "".join(names[common.index(letter)] for letter in request.axes)
    return Nest(digits_of([(names.index(letter), size) for letter, size in parts]), request.axes or names)
