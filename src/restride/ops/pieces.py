"""The options of `reorder`, for those who take a tensor a piece at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from restride.blocks import ceil_div
from restride.layout import Layout
from restride.layout.pieces import Piece
from restride.problem import ReorderProblem
from restride.problem.options import check_options_apply
from restride.problem.parameters import PARAMETERS
from restride.runtime.scalars import fill_bits, shape_of


def check_options(src: Layout, dst: Layout, options: Mapping[str, Any]) -> None:
    """Check that the options of `reorder` fit the whole tensor."""
    shapes: dict[str, Any] = {name: shape_of(value) if name in PARAMETERS else value for name, value in options.items()}
    fill_bits(shapes.pop("fill", None), dst.dtype)
    check_options_apply(ReorderProblem(src, dst, **shapes))


def options_for_piece(options: Mapping[str, Any], piece: Piece, shape: tuple[int, ...]) -> dict[str, Any]:
    """The options of `reorder` for a piece of the tensor that is cut at the edges of groups."""
    groups, result = options.get("group_shape") or (1,) * len(shape), dict(options)
    for name in PARAMETERS:
        if extents := shape_of(options.get(name)):
            steps = [1 if extent == size else group for extent, size, group in zip(extents, shape, groups, strict=True)]
            cuts = [slice(cut.start // n, ceil_div(cut.stop, n)) for cut, n in zip(piece, steps, strict=True)]
            result[name] = options[name][
                tuple(cut if n > 1 else slice(None) for cut, n in zip(cuts, extents, strict=True))
            ]
    return result
