"""The launches of a pass with groups. There is one if a tile can hold whole groups, and otherwise the pass is split."""

from __future__ import annotations

import math

from restride.blocks import Block, ceil_div, dense_strides
from restride.errors import LayoutError
from restride.gpu.plan.covers import cover_of
from restride.gpu.plan.grids import fastest_first, for_rows, grid_of
from restride.gpu.plan.launches import Computation, Launch
from restride.ir import splitting
from restride.ir.expr import Scope
from restride.ir.passes import NO_MEMORY, Operand, Pass, Shape, Temporaries
from restride.layout import Layout
from restride.nests.subtensors import chunk_of

POSITION = "position"  # an operand with no memory: each element's index within its group
_LARGEST_GROUP = 1 << 17  # elements that one tile is made to hold, if their group cannot be split


def plan_groups(planned: Pass, temporaries: Temporaries, *, backward: bool, may_split: bool = True) -> list[Launch]:
    """Plan a pass that has elements. The launch also fills the padding of its first element output, if it is to.

    With `backward`, programs start from the end, where the cache still has what an earlier launch read.
    """
    body = planned.body
    assert planned.group_shape is not None
    groups = planned.group_shape if body.reductions or body.group_stores else ()
    written = [name for name, _ in body.element_stores]
    leading = list(dict.fromkeys([body.leader, *written]))
    operands = {name: planned.operands[name] for name in [*leading, *body.scopes]}
    if body.uses_position:
        operands[POSITION] = _positions(planned.shape, planned.group_shape)
    padded = [name for name in written[:1] if name in planned.fills]
    cover = cover_of(
        operands, planned.shape, operands[padded[0]].layout.padded_shape if padded else planned.shape, groups
    )
    for name in written:
        cover = cover if name in padded else cover.within_elements(name)
    sides = [cover.accesses[name] for name in leading]
    may_split = may_split and splitting.can_split(body) and bool(body.reductions)
    extents = for_rows(cover, sides, body.working_type.bits, may_cut=may_split)
    in_group = list(zip(cover.box.loops[: cover.in_row], extents, strict=False))
    if any(extent < loop.size for loop, extent in in_group):
        return _split(planned, temporaries, math.prod(extent for _, extent in in_group), backward=backward)
    if math.prod(groups) > _LARGEST_GROUP:
        raise LayoutError(
            f"On a GPU, groups of {planned.group_shape} are too large for one tile, and have no small factor to be "
            "split by. Use a group size with small factors, or whole dimensions."
        )
    fastest = next(iter(fastest_first(cover.box.loops, sides[0].track)), 0)
    strategy = "along rows" if fastest < cover.in_row else "across rows" if body.reductions else "elements"
    work = Computation(body, planned.fills[padded[0]] if padded else 0, planned.may_alias)
    return [Launch(strategy, grid_of(cover, extents, sides[0]), work, backward)]


def _split(planned: Pass, temporaries: Temporaries, max_elements: int, *, backward: bool) -> list[Launch]:
    if planned.body.element_stores:
        reducing, mapping = splitting.fission(planned, temporaries)
        launches = _split(reducing, temporaries, max_elements, backward=backward)
        return launches + plan_groups(mapping, temporaries, backward=True)
    planned = splitting.coalesced(planned)
    assert planned.group_shape is not None
    leader = planned.operands[planned.body.leader]
    layout = leader.layout if leader.scope is Scope.ELEMENT else Layout._strided(planned.shape, leader.layout.dtype)
    chunk_shape = chunk_of(layout, planned.group_shape, min(max_elements, math.prod(planned.group_shape) - 1))
    if chunk_shape == planned.group_shape:
        return plan_groups(planned, temporaries, backward=backward, may_split=False)
    passes = splitting.split(planned, chunk_shape, temporaries)
    launches = []
    for partial, merge in zip(passes[::2], passes[1::2], strict=True):
        launches += plan_groups(partial, temporaries, backward=backward)
        launches += plan_groups(merge, temporaries, backward=False)
    return launches


def _positions(shape: Shape, groups: Shape) -> Operand:
    each = zip(shape, groups, dense_strides(groups, range(len(groups))[::-1]), strict=True)
    blocks = [[Block(group, stride), Block(ceil_div(size, group), 0)] for size, group, stride in each]
    return Operand.of(NO_MEMORY, Layout(shape, blocks=blocks))
