"""Plain copies of long runs, which need no tile.

In the cache each run goes to the C library's `memmove`, which aligns its stores wherever the run starts. Past the
cache its whole lines are streamed straight from the source.
"""

from __future__ import annotations

from restride.cpu.plan.choices import chosen
from restride.cpu.plan.kernels import Padding, Tile, TileKernel
from restride.cpu.plan.machine import WAY
from restride.cpu.plan.map import stores
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.patches import Growth
from restride.cpu.plan.map.storing import SHORTEST_STREAM
from restride.cpu.plan.schedule import Segments, Step
from restride.ir.maps import Map
from restride.nests.loops import SRC, Box

_SHORTEST_CALL = 2 * SHORTEST_STREAM  # bytes: of a run in the cache. A shorter one does not pay for its call.


def in_bulk(box: Box, mapping: Map, caches: CachePlanner) -> list[Step]:
    """No step, unless the box is such a copy."""
    if not box.loops or box.loops[0].strides != (1, 1) or mapping.value is not None or mapping.dst.bits < 8:
        return []
    if mapping.src is not mapping.dst or any(loop.pad or loop.table for loop in box.loops):
        return []
    choices, nbytes = caches.choices, box.loops[0].size * mapping.dst.itemsize
    streams = caches.machine.streams and chosen(choices.streams, caches.spills)
    is_long = nbytes >= (SHORTEST_STREAM if streams else _SHORTEST_CALL)
    if choices.strategy or choices.staged or not chosen(choices.bulk, is_long):
        return []
    by_dst = list(range(len(box.loops)))
    by_src = sorted(by_dst, key=lambda k: (k > 0, abs(box.loops[k].strides[SRC])))
    growth = Growth(Tile(min(box.loops[0].size, SHORTEST_STREAM)), [0], [], by_dst, by_src, (mapping.dst.bits,) * 2)
    patch = growth.patch(box.loops, caches.goals(src_lines=4, dst_lines=16))
    run, *others = stores.loops_in(patch, None)
    prefetches = (SRC,) * (streams and chosen(choices.prefetch, nbytes < WAY))  # the CPU follows longer runs
    kernel = TileKernel(mapping, Tile(1), (), Padding((), 0), False, False, streams, prefetches, bulk=True)
    return [Step("run copy", kernel, box.origin, *patch, Segments(run.size, tuple(others)), ())]
