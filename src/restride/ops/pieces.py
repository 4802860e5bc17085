"""Checking and slicing the options of `reorder`, for callers that process a tensor one piece at a time."""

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
    """Return the options of `reorder` for one piece of the tensor. The piece must be cut at the edges of groups."""
    groups = options.get("group_shape") or (1,) * len(shape)
    result = dict(options)
    for name in PARAMETERS:
        if extents := shape_of(options.get(name)):
            cuts = []
            for cut, extent, size, group in zip(piece, extents, shape, groups, strict=True):
                step = 1 if extent == size else group
                cuts.append(slice(cut.start // step, ceil_div(cut.stop, step)) if extent > 1 else slice(None))
            result[name] = options[name][tuple(cuts)]
    return result
