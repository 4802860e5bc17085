"""From passes to the launches that run them, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from restride.blocks import Block
from restride.dtypes import DTYPES
from restride.gpu.plan.covers import Access, Cover, Limit, Lookup, cover_of, in_parts
from restride.gpu.plan.grids import fastest_first, for_moving
from restride.gpu.plan.launches import Launch
from restride.gpu.plan.rows import plan_groups
from restride.ir.expr import Scope, load, substitute
from restride.ir.maps import Map, map_of
from restride.ir.passes import NO_MEMORY, Index, Operand, Pass, Shape, Temporaries
from restride.layout import Layout
from restride.nests.boxes import padding_boxes
from restride.nests.loops import DST, SRC, Box, simplified


def plan_launches(passes: Sequence[Pass], resident: Mapping[str, int]) -> tuple[list[Launch], int]:
    """Return the launches, and the bytes of their temporaries.

    `resident` has the array of each scalar that is in the device's memory, and not among the call's constants.
    """
    temporaries = Temporaries(passes)
    launches: list[Launch] = []
    read_before: set[int] = set()
    for given in passes:
        each = _loading(given, resident)
        if each.indirect:
            launches += _indirect(each)
        elif each.group_shape is None:
            launches += _maps(each)
        else:
            launches += plan_groups(each, temporaries, backward=bool(each.reads & read_before)) if each.size else []
            launches += _paddings(each, written=[name for name, _ in each.body.element_stores[:1] if each.size])
        read_before |= given.reads
    return launches, temporaries.nbytes


def _loading(given: Pass, resident: Mapping[str, int]) -> Pass:
    """Return the pass with a load in place of each resident scalar."""
    scalars = [node for node in given.body.nodes if node.op == "scalar" and node.attribute in resident]
    if not scalars:
        return given
    names = {node: f"resident {node.attribute}" for node in scalars}
    operands = {names[node]: Operand.single(resident[node.attribute], node.dtype, given.shape) for node in scalars}
    loads = {node: load(name, node.dtype, Scope.CALL) for node, name in names.items()}
    return dataclasses.replace(
        given,
        operands={**given.operands, **operands},
        stores={name: substitute(value, loads) for name, value in given.stores.items()},
        masked_value=None if given.masked_value is None else substitute(given.masked_value, loads),
    )


def _maps(planned: Pass) -> list[Launch]:
    launches, padded = [], []
    for name in planned.stores if planned.size else ():
        mapping, operands = map_of(planned, name)
        fuses_padding = name in planned.fills and mapping.src is not None
        extents = operands[DST].layout.padded_shape if fuses_padding else planned.shape
        cover = cover_of(dict(zip(mapping.operands, operands, strict=True)), planned.shape, extents)
        launches.append(_moving(cover if fuses_padding else cover.within_elements("dst"), mapping))
        padded += [name] if fuses_padding else []
    return launches + _paddings(planned, written=padded)


def _indirect(planned: Pass) -> list[Launch]:
    """The indirect side stands still along the axis, apart from what is looked up."""
    (output,) = planned.stores
    mapping, (dst, src) = map_of(planned, output)
    role, side = ("dst", dst) if dst.indirect else ("src", src)
    index = side.indirect
    assert isinstance(index, Index)
    shape, axis = planned.shape, index.axis
    if not planned.size:
        return _paddings(planned, written=[])
    along_axis = [int(dim == axis) for dim in range(len(shape))]
    (step,) = index.indices.layout.strides or (0,)
    indices = Layout._strided(shape, index.indices.layout.dtype, [step * flag for flag in along_axis])
    operands = {"dst": dst, "src": src} | {
        role: side._replace(layout=_standing_still(side.layout, shape, axis)),
        "indices": Operand.of(index.indices.array, indices),
        "position": Operand.of(NO_MEMORY, Layout._strided(shape, DTYPES["s64"], along_axis)),
    }
    pads = output in planned.fills
    extents = (*dst.layout.padded_shape[:axis], shape[axis], *dst.layout.padded_shape[axis + 1 :]) if pads else shape
    cover = cover_of(operands, shape, extents)
    counted = cover.accesses["indices"]._replace(limits=(Limit(cover.accesses["position"].track, shape[axis]),))
    lookup = Lookup(counted, side.layout.shape[axis], side.layout.dim_blocks[axis], index.negative)
    accesses = {name: cover.accesses[name] for name in ("dst", "src")} | {"indices": counted}
    accesses[role] = accesses[role]._replace(lookup=lookup)
    cover = cover._replace(accesses=accesses)
    if not pads:
        return [_moving(cover.within_elements("dst"), mapping)]
    return [_moving(cover, mapping), *_filling(dst, padding_boxes(dst.layout, extents), mapping.fill)]


def _standing_still(layout: Layout, shape: Shape, axis: int) -> Layout:
    """Return a layout's first slice, repeated along the axis."""
    if not layout.size:  # No index is in range, so any strides will do, but an empty array may have none.
        return Layout._strided(shape, layout.dtype)
    dims = [*layout.written_blocks[:axis], (Block(shape[axis], 0),), *layout.written_blocks[axis + 1 :]]
    return Layout._assemble(shape, layout.dtype, dims, None)


def _paddings(planned: Pass, written: Sequence[str]) -> list[Launch]:
    """Return the launches that fill the outputs' padding, apart from that of the outputs which is `written` already."""
    launches = []
    for name, fill in planned.fills.items():
        operand = planned.operands[name]
        if name not in written:
            launches += _filling(operand, padding_boxes(operand.layout, operand.layout.shape), fill)
    return launches


def _filling(operand: Operand, boxes: Iterable[Box], fill: int | None) -> list[Launch]:
    dtype = operand.layout.dtype
    accesses = {"dst": Access(operand.array, dtype, DST)}
    moved = [Box((origin[DST] + operand.start,), loops) for origin, loops in boxes]
    return [_moving(Cover(simplified(box), accesses), Map.filling(dtype, fill)) for box in moved]


def _moving(cover: Cover, mapping: Map) -> Launch:
    if mapping.dst.family == "complex":
        cover = in_parts(cover)
    sides = [cover.accesses[role] for role in mapping.operands[: SRC + 1]]
    grid = for_moving(cover, sides)
    fastest = {k for side in sides for k in fastest_first(grid.inner, side.track)[:1]}
    strategy = "gather" if grid.is_exact else "transpose" if len(fastest) > 1 else "runs"
    return Launch(strategy if mapping.src else "fill", grid, mapping)
