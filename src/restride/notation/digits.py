"""A format as its digits, slowest first. The catalogue is written in these.

`c/16` is `c // 16`, `c%16` is what remains, and `r/32%4` is both. So channels in blocks of 16 are `n c/16 h w c%16`.
`~64` after a digit rounds its stride up to 64 bytes, and alone in front, the whole size. `...` in front stands for all
the dims that no digit names, row-major.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from restride.errors import LayoutError, Option
from restride.notation.catalogue import FORMATS
from restride.notation.diagnostics import TextError
from restride.notation.nesting import Digit, Nest, Request
from restride.notation.tags import LETTERS

_NUMBER = r"\s*(0*[1-9][0-9]{0,18})"
_HEAD = re.compile(rf"\s*(?:~{_NUMBER})?[\s,]*(\.\.\.)?[\s,]*")
_DIGIT = re.compile(rf"([a-z])((?:\s*//?{_NUMBER})*)(?:\s*%{_NUMBER})?(?:~{_NUMBER})?(?:[\s,]+|$)", re.I | re.ASCII)
_FAMILIES = {format.dims.removeprefix("...") for format in FORMATS} | {"nc", "ncw", "oi", "oiw", "goihw", "goidhw"}


def parse(text: str, request: Request) -> Nest:
    """With no `axes`, the dims are a, b, c and so on, or a usual set of letters in its usual order, as nchw is.

    The second kind are the last dims of the shape.
    """
    letters, rank, names = set(re.findall("[a-z]", text.lower())), len(request.shape), request.axes
    if "{" in text:
        raise TextError("A word in braces is a parameter. Put its value in.", text, text.index("{"))
    if names is None or (letters == {"r", "c"} and "..." in text and not letters <= set(names)):
        is_abc = letters <= set(LETTERS[:rank]) and letters != {"r", "c"}
        names = LETTERS[:rank] if is_abc else next((each for each in _FAMILIES if set(each) == letters), None)
        if names is None or len(names) > rank:
            raise LayoutError(
                f"The digits call the dims {', '.join(sorted(letters))}, which does not say which of the shape's "
                f"{rank} each is. Give the letters in the shape's order, with ",
                Option("axes="),
                ".",
            )
        names = names.rjust(rank, "_")
    if unknown := sorted(letters - set(names)):
        raise LayoutError(f"The digits name a dim {unknown[0]!r}, but ", Option("axes="), f" calls them {names!r}.")
    nest = nest_of(text, {letter: names.index(letter) for letter in letters}, request)
    digits = list(nest.digits)
    for dim, size in enumerate(request.shape):
        digits[:0] = _completed([digit for digit in digits if digit.dim == dim], dim, size, names[dim])
    return nest._replace(digits=digits, names=request.axes or names)


def nest_of(text: str, dims: Mapping[str, int], request: Request) -> Nest:
    """`dims` says which dim of the shape each letter is."""
    head = _HEAD.match(text)
    assert head
    digits, at = [Digit(dim) for dim in range(len(request.shape)) if head[2] and dim not in dims.values()], head.end()
    while at < len(text):
        if not (match := _DIGIT.match(text, at)):
            raise TextError("Expected a digit such as c, c/16, c%16 or c/4%4, with numbers of 1 or more.", text, at)
        letter, divisors, _, size, nbytes = match.groups()
        place = math.prod(map(int, re.findall("[0-9]+", divisors)))
        digits.append(Digit(dims[letter.lower()], place, int(size) if size else None, _in_elements(nbytes, request)))
        at = match.end()
    return Nest(digits, alignment=_in_elements(head[1], request))


def _in_elements(nbytes: str | None, request: Request) -> int:
    if nbytes in (None, "1"):
        return 1
    return math.lcm(8 * int(nbytes), request.dtype.bits) // request.dtype.bits


def _completed(digits: list[Digit], dim: int, size: int, letter: str) -> list[Digit]:
    """Check that one dim's digits count each index once. If they all have sizes, a highest that stays 0 is added."""
    if not digits:
        name = f"the dim {letter!r}" if letter != "_" else f"dim {dim}"
        raise LayoutError(f"The digits miss {name}. Add it, or start them with ... for all that they do not name.")
    reached: float = 1
    for _, place, count, _ in sorted(digits, key=lambda digit: (digit.place, digit.size or math.inf)):
        if place < reached:
            raise LayoutError(
                f"The digits of {letter!r} overlap at {letter}/{place}, so they repeat a part of its index. Each must "
                f"start where the one below ends, as in {letter}/32 {letter}/4%8 {letter}%4."
            )
        if place > reached:
            missing = f"{letter}{f'/{reached}' * (reached > 1)}%{place // reached}"
            mend = f"Add {missing}" if place % reached == 0 else f"{place} must be a multiple of {reached}"
            raise LayoutError(f"The digits of {letter!r} miss what lies between {reached} and {place}. {mend}.")
        reached = place * count if count else math.inf
    if reached < size:
        raise LayoutError(
            f"The digits of {letter!r} count to {reached}, and miss the rest of {size}. Add {letter}/{reached}."
        )
    return [] if reached == math.inf else [Digit(dim, int(reached))]
