"""How much a layout's text may say, in any notation. Within these limits, reading it is quick and its numbers print."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from restride.errors import LayoutError

MAX_TEXT = 8192  # characters
MAX_DEPTH = 64  # brackets within brackets
MAX_BLOCKS = 512  # inner blocks, of all dims together. Only 63 that are not of size 1 fit in memory.
MAX_BLOCK_BITS = 1024  # of the product of their sizes, which an empty or a broadcast layout leaves unbounded


def check_text(text: str) -> None:
    if len(text) > MAX_TEXT:
        raise LayoutError(f"The text has {len(text)} characters, and a layout has at most {MAX_TEXT}.")
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "([{" else max(0, depth - 1)
        if depth > MAX_DEPTH:
            raise LayoutError(f"The text nests brackets over {MAX_DEPTH} deep, which is the most. Flatten them.")


def check_inner_blocks(sizes: Sequence[int]) -> None:
    """`sizes` are those of every block but each dim's highest."""
    if len(sizes) > MAX_BLOCKS:
        raise LayoutError(f"The format has over {MAX_BLOCKS} inner blocks, which is the most. Drop those of size 1.")
    if math.prod(filter(None, sizes)).bit_length() > MAX_BLOCK_BITS:
        raise LayoutError(
            f"The format's inner blocks multiply to 2**{MAX_BLOCK_BITS} or more, past any memory. Check their sizes."
        )
