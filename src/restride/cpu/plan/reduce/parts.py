"""Cutting a tensor's rows into patches, or one long row into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.layout import Layout
from restride.nests.boxes import element_boxes, pieces, restricted
from restride.nests.loops import DST, SRC, Box, Loop, simplified, split, volume

_FEW_BOXES = 32


class Part(NamedTuple):
    """A share of a box, cut into equal patches."""

    origin: tuple[int, ...]
    inside: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    whole: tuple[Layout, ...] = ()  # for each operand, the dims that lie whole within every step of `inside`

    @property
    def size(self) -> int:
        return volume(self.inside) * (self.whole[DST].size if self.whole else 1)

    def pitch(self, operand: int) -> int:
        return self.inside[0].strides[operand] if self.inside else 0


class Cut(NamedTuple):
    """The patches that are wanted, in steps."""

    goal: int
    most: int  # where dims are kept whole
    granule: int  # of which a patch is a multiple, if it can be
    short: int  # a loop of fewer steps shares its patch with the next, which means staging it
    linear: int | None = None  # an operand that must move by one fixed stride through each patch

    def parts(self, layouts: Sequence[Layout]) -> list[Part]:
        """If those of the boxes would be crumbs, each keeps some dims whole.

        Blocks of 3 against blocks of 2 cut a dim of 47 into 8 pieces, and four such dims into 4,096 boxes. With three
        of them kept whole there are 8. Each operand is staged on its own, so in those dims the blocks need not agree.
        """
        shape, kept = layouts[DST].shape, list[int]()
        dims = list(zip(*[layout.dim_blocks for layout in layouts], strict=True))
        counts = {dim: len(pieces(blocks, 0, shape[dim])) for dim, blocks in enumerate(dims)}
        for dim in sorted(counts, key=lambda dim: min([abs(stride) for _, stride in dims[dim][SRC]], default=0)):
            is_free = self.linear is None or not any(stride for _, stride in dims[dim][self.linear])
            fits = math.prod(shape[k] for k in (*kept, dim)) <= self.most
            if math.prod(counts.values()) > _FEW_BOXES and fits and is_free:
                kept.append(dim)
                del counts[dim]
        if not kept:
            return [part for box in element_boxes(layouts) for part in self._of(box)]
        whole = tuple([restricted(layout, kept[::-1]) for layout in layouts])
        boxes = element_boxes([restricted(layout, list(counts)) for layout in layouts])
        rest = self._replace(goal=max(1, self.goal // whole[DST].size) if self.linear is None else 1)
        return [part._replace(whole=whole) for box in boxes for part in rest._of(box)]

    def _of(self, box: Box) -> Iterator[Part]:
        """Patches of steps that are neighbours in the first input. What is left over becomes another part.

        Unlike a reorder's, these patches never overlap: the work may be in place.
        """
        box = simplified(box)
        loops = by_source(box)
        nests = self.linear is None and bool(loops) and loops[0].size < self.short
        whole = 0
        while whole < len(loops) and (nests or whole == 0) and volume(loops[: whole + 1]) <= self.goal:
            whole += 1
        inside, outer = loops[:whole], loops[whole:]
        chunk = self.goal // volume(inside) if outer and (nests or whole == 0) else 1
        if chunk > 1:
            loop, step = outer.pop(0), self.granule // math.gcd(self.granule, volume(inside))
            chunk -= chunk % step if chunk > step else 0
            inside.append(Loop(chunk, loop.strides))
            outer.insert(0, Loop(loop.size // chunk, tuple(stride * chunk for stride in loop.strides)))
            if loop.size % chunk:
                yield from self._of(split(box, loop, loop.size - loop.size % chunk)[1])
        yield Part(box.origin, tuple(inside), tuple(outer))


def by_source(box: Box) -> list[Loop]:
    """Fastest in the first input first, but one in which that stands still last."""
    return sorted(box.loops, key=lambda loop: abs(loop.strides[SRC]) or math.inf)


def numbered(loops: Sequence[Loop], stride: int) -> Iterator[Loop]:
    """The loops with one more operand, which moves on by `stride` at each step of the nest."""
    for loop in loops:
        yield Loop(loop.size, (*loop.strides, stride))
        stride *= loop.size
