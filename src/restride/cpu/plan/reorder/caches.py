"""What follows from a problem's size beside the caches': how large a patch is, and how it is walked and stored.

The numbers here were found by searching `Choices` over drawn problems of 0.3 to 200 MB, on server CPUs with AVX2 and
with AVX-512. They follow the cache sizes and the vector width.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from restride.arithmetic.transfer import Transfer
from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.kernels import Tile
from restride.cpu.plan.machine import LINE, WAYS, Machine
from restride.cpu.plan.reorder import stores
from restride.cpu.plan.reorder.nibbles import is_paired
from restride.cpu.plan.reorder.patches import Goals, Growth, Patch
from restride.cpu.plan.reorder.tilings import Tiling, Widths
from restride.cpu.plan.schedule import Segments
from restride.nests.loops import DST, SRC, Loop, volume

SHORTEST_STREAM = 8 * LINE  # of a run whose first and last lines are not streamed

# The share of the last cache, which other programs use too, from which a problem is prefetched and streamed. Below it
# a prefetch only asks a second time for a line that the CPU has seen coming, and costs up to a third of the speed.
_SPILLS = 0.5
_LINGERS = 0.4  # the same, for prefetching a transpose, whose many short runs the CPU does not see coming
_CRAWLS = 0.22  # and for one of single bytes in narrow vectors
_STAGES = 0.75  # the same, for a problem that must pass through a buffer to be streamed

# A staged patch that is one run of the destination is only a strip of this size. Reading and writing then take turns
# so quickly that memory does both at once.
_STRIP = 8 << 10


class Storing(NamedTuple):
    """See `TileKernel` for the flags."""

    patch: Patch
    cols_inner: bool
    staged: bool = False
    streams: bool = False
    realigns: bool = False
    prefetches: bool = False  # even though the problem does not spill


class CachePlanner(NamedTuple):
    machine: Machine
    choices: Choices
    traffic: int = 0  # bytes that the whole problem reads and writes
    aligned: bool = False  # whether the destination starts a cache line

    @property
    def spills(self) -> bool:
        return self.traffic > self.machine.last_cache_bytes * _SPILLS

    def lingers(self, tile: Tile, transfer: Transfer) -> bool:
        """Whether a transpose is so slow that the last cache will have lost its lines, though they would all fit."""
        is_slow = tile.depth * transfer.moving.itemsize == 1 and self.machine.vector_bytes < LINE
        return tile.cols > 1 and self.traffic > self.machine.last_cache_bytes * (_CRAWLS if is_slow else _LINGERS)

    def is_crowded(self, tile: Tile, side: Iterable[Loop], operand: int, transfer: Transfer, ways: int = WAYS) -> bool:
        """Whether a transpose's rows in this operand evict each other, as they do at strides of a large power of 2."""
        if tile.cols == 1 or self.traffic <= self.machine.l2_bytes // 4:
            return False
        if operand == DST:
            return stores.crowding(side, DST, transfer.dst.bits, 4 * WAYS) > ways
        # Streamed tiles go down many rows before they come back. That counts where a tile can take whole lines instead.
        tiles = 8 if self.spills and tile.depth * transfer.moving.itemsize >= 4 else 1
        return stores.crowding(side, SRC, transfer.type_of("src").bits, tiles * tile.rows) > WAYS

    def goals(self, src_lines: int = 8, dst_lines: int = 32, budget: int = 0) -> Goals:
        """A patch, the next one and a staging buffer fit in the second-level cache, and threads have many to share."""
        budget = budget or max(32 << 10, min(self.traffic // 64, self.machine.l2_bytes // 8, 128 << 10))
        choices = self.choices
        return Goals(choices.src_run or src_lines * LINE, choices.dst_run or dst_lines * LINE, choices.block or budget)

    def storing(self, transfer: Transfer, tiling: Tiling, widths: Widths, src_crowded: bool) -> Storing:
        """The first of these that can be had: streamed as it is, streamed realigned, staged, ordinary."""
        choices, tile, bits = self.choices, tiling.tile, transfer.dst.bits
        grown = functools.partial(Growth.of(tiling, widths).patch, tiling.box.loops)
        dst_crowded = self.is_crowded(tile, tiling.cols, DST, transfer)
        is_dense = tile.cols > 1 and tiling.dst.cols is not None  # whether a tile is one run of the destination
        is_tall = tile.rows >= LINE and tile.cols > WAYS and not is_dense  # so that its strips outgrow the first cache

        def needs_staging(patch: Patch) -> bool:
            may_pair = not (transfer.accumulates or choices.staged or widths.generic)
            return transfer.needs_staging and not (may_pair and is_paired(DST, tiling.dst, tiling, patch))

        def written(patch: Patch) -> Segments:
            return stores.written_by(stores.loops_in(patch, tiling.depth))

        def along_cols(default: bool) -> bool:
            return tile.cols > 1 and chosen(choices.cols_inner, default)

        streams = self.machine.streams and chosen(choices.streams, self.spills)
        if streams:
            evicts = src_crowded or dst_crowded
        else:  # a tile that is narrower than a line comes back to those of the destination
            places = WAYS // 2 if src_crowded else WAYS
            is_narrow = min(widths.vector, tile.rows * tile.depth * widths.dst) < LINE
            evicts = is_narrow and self.is_crowded(tile, tiling.cols, DST, transfer, places)
        staged = chosen(choices.staged, evicts and not tile.permutes)
        if streams and self.aligned and not staged:
            patch = grown(self.goals(8, 4))
            if stores.writes_whole_lines(tiling, patch, bits) and not needs_staging(patch):
                # Memory takes neighbouring lines best, so tiles go down the rows, unless the source's will not keep.
                keeps = stores.keeps_source(tiling, patch, widths)
                return Storing(patch, along_cols(is_dense or not keeps), streams=True)
        if streams and self.machine.shuffles and not choices.staged:
            strip = stores.strip_bytes(tiling, patch := grown(self.goals(4, 16)), bits)
            pays = strip >= SHORTEST_STREAM and not is_tall
            if strip and chosen(choices.realigns, pays) and not needs_staging(patch):
                return Storing(patch, is_dense, streams=True, realigns=True)
        streams = streams and chosen(choices.streams, staged or self.traffic > self.machine.last_cache_bytes * _STAGES)
        if (staged or streams) and not transfer.needs_staging:
            patch = grown(self.goals(4, 8, _STRIP))
            length, starts, _ = written(patch)
            if streams and not (is_tall or starts) and length * widths.dst >= SHORTEST_STREAM:
                return Storing(patch, along_cols(is_dense), staged=True, streams=True)
            patch = grown(self.goals(4, 16) if streams else self.goals(2, 8, 2 * _STRIP))
            if widths.staged or written(patch).length * widths.dst >= (SHORTEST_STREAM if streams else 4 * LINE):
                return Storing(patch, along_cols(True), staged=True, streams=streams)
        lingers = self.lingers(tile, transfer)
        patch = grown(self.goals(8, 4, 2 * _STRIP) if lingers else self.goals(8, 8) if self.spills else self.goals())
        if needs_staging(patch):
            patch = grown(self.goals(2, 8, 2 * _STRIP)) if bits < 8 else patch  # its buffer may be twice its size
            return Storing(patch, along_cols(True), staged=True, prefetches=lingers)
        # Tiles go down the rows if the next along the columns would evict lines, or leave them half written.
        down = dst_crowded or tile.depth.bit_count() > 1 or (tiling.src.rows is not None and not is_dense)
        down |= volume(tiling.cols) == tile.cols and not widths.generic
        return Storing(patch, along_cols(not down), prefetches=lingers)
