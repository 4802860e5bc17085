"""One box that covers a whole tensor, and the limits that keep it within each operand.

The CPU cuts a tensor into several boxes at its ragged edges. On a GPU each would be a launch, and a mask costs little.
So the box overshoots, and the index along such a dim becomes one more **track**: something with a stride in each loop,
as an operand's offset is. Take 20 channels, going from blocks of 8 to blocks of 16, at one pixel:

    loop       8    2    2
    dst        1    8   16      stores where index < 32, which is always
    src        1    8   16      loads where index < 24
    index      1    8   16      is an element, and not padding, where index < 20

Where an operand's blocks do not nest in the others', as with 24 against 16, it works out its offset from the index.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim, capacity, ceil_div, offset_in
from restride.dtypes import DTYPES, DType
from restride.ir.passes import NO_MEMORY, Negative, Operand
from restride.nests.boxes import periods_of
from restride.nests.loops import Box, Loop, merged


class Limit(NamedTuple):
    track: int
    bound: int  # which the track must stay below


class Lookup(NamedTuple):
    """An offset that an index in memory gives. The operand is not touched for a skipped or a bad index."""

    indices: Access  # whose one limit is their count
    size: int
    blocks: Dim
    negative: Negative


class Access(NamedTuple):
    """How a kernel reaches one operand."""

    array: int
    dtype: DType
    track: int
    limits: tuple[Limit, ...] = ()
    rest: tuple[tuple[int, Dim], ...] = ()  # further offsets: each a track that is an index, and the blocks to apply
    lookup: Lookup | None = None

    def moves_along(self, loop: Loop) -> bool:
        tracks = [self.track, *[track for track, _ in self.rest]]
        tracks += [track for track, _ in self.lookup.indices.limits] if self.lookup else []
        return any(loop.strides[track] for track in tracks)


class Cover(NamedTuple):
    box: Box
    accesses: Mapping[str, Access]
    real: tuple[Limit, ...] = ()  # within which lie elements, and not padding
    in_row: int = 0  # how many of the first loops run within a row

    def with_track(self, strides: Sequence[int], origin: int = 0) -> tuple[Cover, int]:
        """Given its stride in each loop. Its number comes too."""
        loops = [Loop(o.size, (*o.strides, stride)) for o, stride in zip(self.box.loops, strides, strict=True)]
        return self._replace(box=Box((*self.box.origin, origin), tuple(loops))), len(self.box.origin)

    def with_accesses(self, accesses: Mapping[str, Access]) -> Cover:
        return self._replace(accesses={**self.accesses, **accesses})

    def within_elements(self, output: str) -> Cover:
        """Return the cover with an output kept out of its padding."""
        access = self.accesses[output]
        return self.with_accesses({output: access._replace(limits=(*access.limits, *self.real))})


def cover_of(
    operands: Mapping[str, Operand], shape: Sequence[int], extents: Sequence[int], groups: Sequence[int] = ()
) -> Cover:
    """Up to `extents`, which take in any padding that is to be written. Each of the `groups`, if any, is a row.

    Earlier operands have the first say in where dims are cut, and loops are in the order of the first one's strides.
    """
    tracks, origin = len(operands), [each.start for each in operands.values()]
    accesses = {name: Access(each.array, each.layout.dtype, k) for k, (name, each) in enumerate(operands.items())}
    real, loops = list[Limit](), list[tuple[bool, int, dict[int, int]]]()
    for axis, dims in enumerate(zip(*[each.dims for each in operands.values()], strict=True)):
        size, extent, group = shape[axis], extents[axis], groups[axis] if groups else 1
        group = extent if groups and group >= size else group
        cuts = _cuts([[group], *[periods_of([dim]) for dim in dims]], extent)
        counts = [ceil_div(above, below) for below, above in zip(cuts, [*cuts[1:], extent], strict=True)]
        strides, index, reach = [dict[int, int]() for _ in cuts], tracks, math.prod(counts)
        if reach > size:
            tracks += 1
            real.append(Limit(index, size))
            for each, cut in zip(strides, cuts, strict=True):
                each[index] = cut
        for (name, operand), dim in zip(operands.items(), dims, strict=True):
            access, others = accesses[name], [p for p in periods_of([dim]) if p < extent and p not in cuts]
            follows = max(cut for cut in cuts if math.gcd(*others) % cut == 0) if others else extent
            for each, cut in zip(strides, cuts, strict=True):
                each |= {access.track: offset_in(dim, cut)} if cut < follows else {tracks: cut}
            if others:
                access, tracks = access._replace(rest=(*access.rest, (tracks, dim))), tracks + 1
            if (bound := capacity(dim) if operand.group_shape[axis] == 1 else size) < reach:
                access = access._replace(limits=(*access.limits, Limit(index, bound)))
            accesses[name] = access
        loops += zip([cut < group for cut in cuts], counts, strides, strict=True)

    def nest(is_in_row: bool) -> tuple[Loop, ...]:
        own = [Loop(n, tuple([each.get(k, 0) for k in range(tracks)])) for flag, n, each in loops if flag is is_in_row]
        return merged(sorted(own, key=lambda loop: abs(loop.strides[0]) or math.inf))

    box = Box((*origin, *[0] * (tracks - len(origin))), (*nest(True), *nest(False)))
    return Cover(box, accesses, tuple(real), len(nest(True)))


def _cuts(wishes: Sequence[Sequence[int]], extent: int) -> list[int]:
    """Places of which each divides the next. Of one that does not fit among the earlier, a common factor may."""
    cuts = {1}
    for place in (place for places in wishes for place in places if place < extent):
        while odd := [cut for cut in cuts if cut % place and place % cut]:
            place = math.gcd(place, *odd)
        cuts.add(place)
    return sorted(cuts)


def in_parts(cover: Cover) -> Cover:
    """With complex numbers taken a part at a time. The operand "part" is 1 for the imaginary one."""
    doubled = {each.track for each in cover.accesses.values() if each.dtype.family == "complex"}

    def scaled(numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple([number * (1 + (track in doubled)) for track, number in enumerate(numbers)])

    def doubled_in(dim: Dim) -> Dim:
        return tuple([Block(size, 2 * stride) for size, stride in dim])

    def of_parts(access: Access) -> Access:
        rest = [(track, doubled_in(dim)) for track, dim in access.rest]
        lookup = access.lookup and access.lookup._replace(blocks=doubled_in(access.lookup.blocks))
        return access._replace(dtype=DTYPES[f"f{access.dtype.bits // 2}"], rest=tuple(rest), lookup=lookup)

    origin, loops = cover.box
    parts = Loop(2, tuple([int(track in doubled) for track in range(len(origin))]))
    box = Box(scaled(origin), (parts, *[Loop(loop.size, scaled(loop.strides)) for loop in loops]))
    cover, track = cover._replace(box=box).with_track([1] + [0] * len(loops))
    accesses = {name: of_parts(each) for name, each in cover.accesses.items() if each.track in doubled}
    return cover.with_accesses(accesses | {"part": Access(NO_MEMORY, DTYPES["s32"], track)})
