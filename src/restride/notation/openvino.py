"""OpenVINO's GPU formats, such as `b_fs_yx_fsv16`: tokens between underscores, slowest first.

A run of letters names whole dimensions. `fs` is the outer part of dimension f, and `fsv16` or `fsa4` is a block of it.
"""

from __future__ import annotations

import re

from restride.errors import LayoutError, Option
from restride.notation.diagnostics import TextError
from restride.notation.placement import DigitFormat, TensorSpec, digits_from_blocks

_FAMILIES = ("bfvuwzyx", "goiwzyx")  # The letters of activations and of weights, in the order of the shape.
_TO_NCDHW = str.maketrans("bfzyx", "ncdhw")
_OUTSIDE_THE_GRAMMAR = re.compile(r"swizzled|__a|yxs|winograd|image_2d|nv12")
# OpenVINO's own table gives these formats other blocks than their names say.
_MISNAMED = ("bs_fs_fsv8_bsv8", "bs_fs_fsv8_bsv16", "os_is_yx_osv32_isv2")


def parse(text: str, spec: TensorSpec) -> DigitFormat:
    text = text.lower()
    unknown = _OUTSIDE_THE_GRAMMAR.search(text)
    if unknown:
        message = f"OpenVINO's {unknown[0]!r} formats are not described by their names. Give the blocks with blocks=."
        raise TextError(message, text, unknown.start())
    if text in _MISNAMED:
        raise LayoutError(
            f"OpenVINO's name {text} and its own table disagree on the blocks. Give the tag that you mean."
        )
    blocks = _parse_blocks(text)
    letters = [letter for letter, size in blocks if size is None]
    family = next((family for family in _FAMILIES if set(letters) <= set(family)), None)
    if family is None or len(letters) != len(spec.shape):
        raise LayoutError(f"OpenVINO's {text!r} is not {len(spec.shape)} dims out of {' or '.join(_FAMILIES)}.")
    names = "".join(letter for letter in family if letter in letters)
    if spec.axes is not None:
        names = _in_order_of_axes(names, spec.axes)
    digits = digits_from_blocks([(names.index(letter), size) for letter, size in blocks])
    return DigitFormat(digits, spec.axes or names)


def _parse_blocks(text: str) -> list[tuple[str, int | None]]:
    """Return `(letter, size)` pairs, slowest first. The size of a dimension's highest digit is None."""
    blocks: list[tuple[str, int | None]] = []
    marked_as_blocked = set()
    position = 0
    for token in text.split("_"):
        inner_block = re.fullmatch(r"([a-z])s[va]([1-9][0-9]{0,18})", token)
        if inner_block:
            blocks.append((inner_block[1], int(inner_block[2])))
        elif re.fullmatch(r"[bfgoivuwzyx]s", token):
            blocks.append((token[0], None))
            marked_as_blocked.add(token[0])
        elif re.fullmatch(r"[bfgoivuwzyx]+", token):
            blocks += [(letter, None) for letter in token]
        else:
            message = "Expected dims such as yx, an outer part such as fs, or a block such as fsv16."
            raise TextError(message, text, position)
        position += len(token) + 1
    letters = [letter for letter, size in blocks if size is None]
    if len(set(letters)) < len(letters) or marked_as_blocked != {letter for letter, size in blocks if size}:
        raise LayoutError(f"OpenVINO's {text!r} must name each dim once, with an s exactly if it has blocks.")
    return blocks


def _in_order_of_axes(names: str, axes: str) -> str:
    """Return OpenVINO's letter for each of `axes`, which may use either OpenVINO's letters or n, c, d, h and w."""
    if sorted(axes) == sorted(names):
        return axes
    common_names = names.translate(_TO_NCDHW)
    if sorted(axes) != sorted(common_names):
        raise LayoutError(
            Option("axes=", repr(axes)), f" must be the letters {names!r} or {common_names!r}, in any order."
        )
    return "".join(names[common_names.index(letter)] for letter in axes)
