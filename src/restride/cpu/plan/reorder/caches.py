"""What follows from a problem's size beside the caches': how large a patch is, and how it is walked and stored.

The numbers here were found by searching `Choices` over drawn problems of 0.3 to 200 MB, on server CPUs with AVX2 and
with AVX-512. They follow the cache sizes and the vector width.
"""

from __future__ import annotations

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
from restride.nests.loops import DST, SRC, Loop, volume

SHORTEST_STREAM = 8 * LINE  # of a run whose first and last lines are not streamed

# The share of the last cache, which other programs use too, from which a problem is prefetched and streamed. Below it
# a prefetch only asks a second time for a line that the CPU has seen coming, and costs up to a third of the speed.
_SPILLS = 0.5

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


class CachePlanner(NamedTuple):
    machine: Machine
    choices: Choices
    traffic: int = 0  # bytes that the whole problem reads and writes
    aligned: bool = False  # whether the destination starts a cache line

    @property
    def spills(self) -> bool:
        return self.traffic > self.machine.last_cache_bytes * _SPILLS

    def is_crowded(self, tile: Tile, side: Iterable[Loop], operand: int, transfer: Transfer) -> bool:
        """Whether a transpose's rows in this operand evict each other, as they do at strides of a large power of 2."""
        if tile.cols == 1 or self.traffic <= self.machine.l2_bytes // 4:
            return False
        if operand == DST:
            return stores.crowding(side, DST, transfer.dst.bits, 4 * WAYS) > WAYS
        # Streamed tiles go down many rows before they come back. That counts where a tile can take whole lines instead.
        tiles = 8 if self.spills and tile.depth * transfer.moving.itemsize >= 4 else 1
        return stores.crowding(side, SRC, transfer.type_of("src").bits, tiles * tile.rows) > WAYS

    def goals(self, src_lines: int = 16, dst_lines: int = 16) -> Goals:
        """A patch, the next one and a staging buffer fit in the second-level cache, and threads have many to share."""
        budget = max(32 << 10, min(self.traffic // 64, self.machine.l2_bytes // 8, 128 << 10))
        choices = self.choices
        return Goals(choices.src_run or src_lines * LINE, choices.dst_run or dst_lines * LINE, choices.block or budget)

    def storing(self, transfer: Transfer, tiling: Tiling, widths: Widths, src_crowded: bool) -> Storing:
        """The first of these that can be had: streamed as it is, streamed realigned, staged, ordinary."""
        choices, growth, (_, loops), bits = self.choices, Growth.of(tiling, widths), tiling.box, transfer.dst.bits
        dst_crowded = self.is_crowded(tiling.tile, tiling.cols, DST, transfer)

        def needs_staging(patch: Patch) -> bool:
            may_pair = not (transfer.accumulates or choices.staged or widths.generic)
            return transfer.needs_staging and not (may_pair and is_paired(DST, tiling.dst, tiling, patch))

        def cols_inner(default: bool) -> bool:
            return tiling.tile.cols > 1 and chosen(choices.cols_inner, default)

        streams = self.machine.streams and chosen(choices.streams, self.spills)
        staged = chosen(choices.staged, not tiling.tile.permutes and (src_crowded or (streams and dst_crowded)))
        is_dense = tiling.tile.cols > 1 and tiling.dst.cols is not None
        # A strip of single bytes has more rows than the first-level cache can keep, before it has written a few lines.
        is_tall = tiling.tile.rows >= LINE and tiling.tile.cols > WAYS and not is_dense
        if streams and self.aligned and not staged:
            patch = growth.patch(loops, self.goals(8, 4))
            if stores.writes_whole_lines(tiling, patch, bits) and not needs_staging(patch):
                # Memory takes neighbouring lines best, so tiles go down the rows, unless the source's will not keep.
                reads_lines = tiling.tile.cols == 1 or tiling.tile.cols * tiling.tile.depth * widths.src >= LINE
                keeps = reads_lines or stores.crowding(tiling.rows, SRC, widths.bits[SRC], volume(patch.rows.along)) <= WAYS
                return Storing(patch, cols_inner(is_dense or not keeps), streams=True)
        if streams and self.machine.shuffles and not choices.staged:
            patch = growth.patch(loops, self.goals(4, 16))
            strip = stores.strip_bytes(tiling, patch, bits)
            if strip and chosen(choices.realigns, strip >= SHORTEST_STREAM and not is_tall) and not needs_staging(patch):
                return Storing(patch, is_dense, streams=True, realigns=True)
        patch = growth.patch(loops, self.goals(8, 8) if self.spills else self.goals())
        streams = streams and chosen(choices.streams, self.traffic > self.machine.last_cache_bytes)
        if transfer.needs_staging:
            streams, staged = False, needs_staging(patch)
        elif staged or streams:
            run = stores.written_by(stores.loops_in(patch, tiling.depth)).length
            staged = widths.staged or run * widths.dst >= SHORTEST_STREAM
            strip = growth.patch(loops, self.goals(4, 8)._replace(patch=choices.block or _STRIP))
            if staged and streams and not is_tall and not stores.written_by(stores.loops_in(strip, tiling.depth)).starts:
                return Storing(strip, cols_inner(is_dense), staged, streams)
        # Tiles go down the rows if the next along the columns would evict lines, or leave them half written.
        down = dst_crowded or tiling.tile.depth.bit_count() > 1 or (tiling.src.rows is not None and not is_dense)
        down |= volume(tiling.cols) == tiling.tile.cols
        return Storing(patch, cols_inner(staged or not down), staged, streams and staged)
