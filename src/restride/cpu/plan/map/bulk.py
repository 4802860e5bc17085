"""Plain copies of long runs, which need no tile.

In the cache each run goes to the C library's `memmove`, which aligns its stores wherever the run starts. Past the
cache its whole lines are streamed straight from the source.
"""

from __future__ import annotations

from restride.cpu.plan.choices import chosen
from restride.cpu.plan.kernels import Tile, TileKernel, TilePadding
from restride.cpu.plan.machine import WAY
from restride.cpu.plan.map import stores
from restride.cpu.plan.map.cache_blocks import CacheBlocker
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.store_modes import MIN_NON_TEMPORAL_RUN
from restride.cpu.plan.schedule import Segments, TileStep
from restride.ir.maps import Map
from restride.nests.loops import SRC, Box

_MIN_MEMMOVE_RUN = 2 * MIN_NON_TEMPORAL_RUN  # bytes: of a run in the cache. A shorter one does not pay for its call.


def in_bulk(box: Box, mapping: Map, caches: CachePlanner) -> list[TileStep]:
    """No step, unless the box is such a copy."""
    if not box.loops or box.loops[0].strides != (1, 1) or mapping.value is not None or mapping.dst.bits < 8:
        return []
    if mapping.src is not mapping.dst or any(loop.pad or loop.table for loop in box.loops):
        return []
    choices, nbytes = caches.choices, box.loops[0].size * mapping.dst.itemsize
    non_temporal = caches.machine.has_non_temporal and chosen(choices.streams, caches.exceeds_cache)
    is_long = nbytes >= (MIN_NON_TEMPORAL_RUN if non_temporal else _MIN_MEMMOVE_RUN)
    if choices.strategy or choices.staged or not chosen(choices.bulk, is_long):
        return []
    by_dst = list(range(len(box.loops)))
    by_src = sorted(by_dst, key=lambda k: (k > 0, abs(box.loops[k].strides[SRC])))
    blocker = CacheBlocker(
        Tile(min(box.loops[0].size, MIN_NON_TEMPORAL_RUN)), [0], [], by_dst, by_src, (mapping.dst.bits,) * 2
    )
    cache_block = blocker.cache_block(box.loops, caches.cache_block_sizes(src_lines=4, dst_lines=16))
    run, *others = stores.loops_in(cache_block, None)
    prefetches = (SRC,) * (non_temporal and chosen(choices.prefetch, nbytes < WAY))  # the CPU follows longer runs
    kernel = TileKernel(mapping, Tile(1), (), TilePadding((), 0), False, False, non_temporal, prefetches, bulk=True)
    return [TileStep("run copy", kernel, box.origin, *cache_block, Segments(run.size, tuple(others)), ())]
