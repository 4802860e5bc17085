"""oneDNN's format tags, by grammar.

A tag names each dim once, slowest first, then lists inner blocks, again slowest first. A capital marks a dim that has
blocks. Dims are `a`, `b`, `c`..., or the letters of a family such as `nchw`, or the caller's own `axes`.

>>> str(parse_tag("OIhw4i16o4i", 4)), str(parse_tag("aBx16b", 5)), str(parse_tag("chw", 3, axes="hwc"))
('ABcd4b16a4b', 'aBcde16b', 'cab')
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from restride.errors import LayoutError, Option
from restride.notation.diagnostics import TextError
from restride.notation.limits import check_inner_blocks
from restride.notation.nesting import Nest, digits_of

LETTERS = "abcdefghijklmnopqrstuvw"  # `x` stands for "the rest"

# The letters of each family in logical order, and those that a tag must use to belong to it.
_FAMILIES = (("ncdhw", "nc"), ("goidhw", "oi"), ("tnc", "tn"), ("ldnc", "ldnc"), ("ldigo", "ldo"))

# Names in oneDNN's headers that do not mean what their letters say.
_MISNAMED = {
    "OhwI24o": "Ohwi24o",
    "OhwI32o": "Ohwi32o",
    "gOhwI24o": "gOhwi24o",
    "gOhwI32o": "gOhwi32o",
    "gIOhw2i8o16i2o": "gOIhw2i8o16i2o",
    "gIOdhw2i8o16i2o": "gOIdhw2i8o16i2o",
}
_GRAMMAR = re.compile(r"([A-Za-z]*)((?:[0-9]{1,19}[a-z])*)")


class Tag(NamedTuple):
    outer: tuple[int, ...]  # dims, slowest first
    inner: tuple[tuple[int, int], ...]  # (dim, size), slowest first
    names: str = ""  # the letter that the text used for each dim

    @property
    def nest(self) -> Nest:
        return Nest(digits_of([*[(dim, None) for dim in self.outer], *self.inner]), self.names)

    def with_letters(self, letters: str) -> str:
        blocked = {dim for dim, _ in self.inner}
        outer = "".join(letters[dim].upper() if dim in blocked else letters[dim] for dim in self.outer)
        return outer + "".join(f"{size}{letters[dim]}" for dim, size in self.inner)

    def __str__(self) -> str:
        return self.with_letters(LETTERS)


@functools.lru_cache(maxsize=1024)
def parse_tag(text: str, rank: int, axes: str | None = None) -> Tag:
    """Read a tag for a tensor of `rank` dims, which `axes` may name."""
    outer, inner = _split(_MISNAMED.get(text, text))
    if "x" in outer and not (axes and "x" in axes):
        outer, inner = _expand_meta(text, outer, inner, rank)
    letters = outer.lower()
    check_inner_blocks([size for size, _ in inner])
    _check_blocks(text, outer, inner)
    names = dim_names(text, letters, axes)
    if len(names) != rank:
        raise LayoutError(
            f"The tag {text!r} has {len(names)} dims, but the shape has {rank}. Give a tag of that rank, "
            "or a meta tag such as 'abx', 'axb' or 'aBx16b', which fits any."
        )
    blocks = tuple((names.index(letter), size) for size, letter in inner if size > 1)
    return Tag(tuple(map(names.index, letters)), blocks, names)


def _split(text: str) -> tuple[str, list[tuple[int, str]]]:
    if text in ("any", "undef"):
        raise LayoutError(f"oneDNN's {text!r} names no layout. Give a definite tag, such as 'abx' for row-major.")
    match = _GRAMMAR.match(text)
    assert match is not None  # the grammar takes the empty text
    if match.end() < len(text):
        message = (
            f"The tag {text!r} is malformed at {text[match.end() :]!r}. A tag is one letter for each dim, then blocks "
            "written as a size and a small letter, as in 'nChw16c'."
        )
        raise TextError(message, text, match.end())
    return match[1], [(int(size), letter) for size, letter in re.findall(r"(\d+)(\D)", match[2])]


def _expand_meta(text: str, outer: str, inner: list[tuple[int, str]], rank: int) -> tuple[str, list[tuple[int, str]]]:
    """`x` becomes the dims that the tag does not name, and letters beyond the rank go."""
    if outer == "x" and rank == 1:
        return "a", inner
    if rank > len(LETTERS):
        raise LayoutError(f"Tags reach {len(LETTERS)} dims, and the shape has {rank}. Give strides= or blocks=.")
    named = sorted(outer.lower().replace("x", "", 1))
    if "".join(named) != LETTERS[: max(2, len(named))]:
        raise LayoutError(f"The meta tag {text!r} must name a and b, then further dims in order, as 'aBx16b' does.")
    kept = LETTERS[:rank]
    outer = "".join(letter for letter in outer.replace("x", kept[len(named) :]) if letter.lower() in kept)
    return outer, [(size, letter) for size, letter in inner if letter in kept or letter not in named]


def _check_blocks(text: str, outer: str, inner: list[tuple[int, str]]) -> None:
    blocked = {letter for _, letter in inner}
    if zero := re.search(r"(?<![0-9])0+[a-z]", text):
        raise TextError(
            f"The tag {text!r} has a block of size 0. A block holds at least 1 element.", text, zero.start()
        )
    for letter in sorted(blocked - set(outer.lower())):
        message = f"The tag {text!r} has a block of {letter!r}, which is none of its dims ({outer})."
        raise TextError(message, text, text.rindex(letter))
    for position, letter in enumerate(outer.lower()):
        if letter in outer.lower()[:position]:
            raise TextError(f"The tag {text!r} names dim {letter!r} twice. Name each dim once.", text, position)
    mended = "".join(letter.upper() if letter in blocked else letter for letter in outer.lower())
    if mended != outer:
        position = next(k for k, letter in enumerate(mended) if letter != outer[k])
        mended += "".join(f"{size}{letter}" for size, letter in inner)
        message = f"In the tag {text!r}, a dim must be a capital exactly when it has a block. Did you mean {mended!r}?"
        raise TextError(message, text, position)


def dim_names(text: str, letters: str, axes: str | None) -> str:
    """The tag's letters in the order of the shape."""
    used = set(letters)
    if axes is not None:
        if used != set(axes):
            raise LayoutError(
                f"The tag {text!r} orders the dims {letters!r}, but ",
                Option("axes="),
                f" calls them {axes!r}. Use the same letters in both.",
            )
        return axes
    if used == set(LETTERS[: len(used)]):
        return LETTERS[: len(used)]
    for family, required in _FAMILIES:
        if set(required) <= used <= set(family):
            return "".join(letter for letter in family if letter in used)
    message: list[object] = [
        f"{text!r} does not say which dim of the shape each letter is. Use a, b, c... for dims 0, 1, 2..., "
        "a oneDNN name such as 'nhwc' or 'oihw', or name the shape's dims, as in ",
        Option("axes=", "'hwc'"),
        ".",
    ]
    family = max([LETTERS[: len(used)], *dict(_FAMILIES)], key=lambda family: len(used & set(family)))
    raise TextError(message, text, next((k for k, letter in enumerate(text.lower()) if letter not in family), 0))
