"""How patches are sized, walked and stored. As with strategies, each way may decline, and the first to take it wins.

Each asks for runs of so many lines in the source and the destination. Streaming wants long ones in the destination,
whose two ends are slow unless they are whole lines. The numbers were found as those in `caches` were.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.cpu.plan.choices import chosen
from restride.cpu.plan.machine import LINE, WAYS
from restride.cpu.plan.map import stores
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.nibbles import is_paired
from restride.cpu.plan.map.patches import Growth, Patch
from restride.cpu.plan.map.tilings import Tiling, Widths
from restride.ir.maps import Map
from restride.nests.loops import DST, volume

SHORTEST_STREAM = 8 * LINE  # of a run whose first and last lines are not streamed
_STAGES = 0.75  # the share of the last cache from which streaming is worth a pass through a buffer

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


class StorePlanner(NamedTuple):
    caches: CachePlanner
    map: Map
    tiling: Tiling
    widths: Widths
    src_crowded: bool

    def storing(self) -> Storing:
        machine, choices, *_ = self.caches
        streams = machine.streams and chosen(choices.streams, self.caches.spills)
        staged = chosen(choices.staged, self._evicts(streams) and not self.tiling.tile.permutes)
        found = self._streamed() if streams and not staged else None
        found = found or (self._realigned() if streams else None)
        found = found or self._staged(wanted=staged, may_stream=streams) or self._ordinary()
        cols_inner = found.cols_inner if found.realigns else chosen(choices.cols_inner, found.cols_inner)
        return found._replace(cols_inner=cols_inner and self.tiling.tile.cols > 1)

    def _streamed(self) -> Storing | None:
        if not self.caches.aligned:
            return None
        tiling, patch = self.tiling, self._patch(src_lines=8, dst_lines=4)
        if not stores.writes_whole_lines(tiling, patch, self.map.dst.bits) or self._needs_staging(patch):
            return None
        # Memory takes neighbouring lines best, so tiles go down the rows, unless the source's will not keep.
        return Storing(patch, self._is_dense or not stores.keeps_source(tiling, patch, self.widths), streams=True)

    def _realigned(self) -> Storing | None:
        machine, choices, *_ = self.caches
        if not machine.permutes_bytes or choices.staged:
            return None
        strip = stores.strip_bytes(self.tiling, patch := self._patch(src_lines=4, dst_lines=16), self.map.dst.bits)
        pays = strip >= SHORTEST_STREAM and not self._is_tall
        if not (strip and chosen(choices.realigns, pays)) or self._needs_staging(patch):
            return None
        return Storing(patch, self._is_dense, streams=True, realigns=True)

    def _staged(self, *, wanted: bool, may_stream: bool) -> Storing | None:
        """For speed. A transfer that must be staged is left to `_ordinary`."""
        machine, choices, traffic, _ = self.caches
        streams = may_stream and chosen(choices.streams, wanted or traffic > machine.last_cache_bytes * _STAGES)
        if not (wanted or streams) or self.map.needs_staging:
            return None
        if streams and not self._is_tall:
            run, is_alone = self._written(patch := self._patch(src_lines=4, dst_lines=8, budget=_STRIP))
            if is_alone and run >= SHORTEST_STREAM:
                return Storing(patch, self._is_dense, staged=True, streams=True)
        run, _ = self._written(patch := self._patch(src_lines=4, dst_lines=16) if streams else self._small_patch())
        pays = self.widths.staged or run >= (SHORTEST_STREAM if streams else 4 * LINE)
        return Storing(patch, True, staged=True, streams=streams) if pays else None

    def _ordinary(self) -> Storing:
        caches, mapping, tiling, widths, _ = self
        if caches.lingers(tile := tiling.tile, mapping):
            patch = self._patch(src_lines=8, dst_lines=4, budget=2 * _STRIP)
        else:
            patch = self._patch(src_lines=8, dst_lines=8) if caches.spills else self._patch()
        if self._needs_staging(patch):  # a buffer for nibbles may be twice the size of its patch
            return Storing(self._small_patch() if mapping.dst.bits < 8 else patch, True, staged=True)
        # Tiles go down the rows if the next along the columns would evict lines, or leave them half written.
        down = self._dst_crowded() or tile.depth.bit_count() > 1 or (tiling.src.rows is not None and not self._is_dense)
        return Storing(patch, not (down or (volume(tiling.cols) == tile.cols and not widths.generic)))

    def _evicts(self, streams: bool) -> bool:
        """Whether lines would be lost before the tiles had done with them."""
        if streams:
            return self.src_crowded or self._dst_crowded()
        rows, _, depth, *_ = self.tiling.tile
        comes_back = min(self.widths.vector, rows * depth * self.widths.dst) < LINE  # to a line of the destination
        return comes_back and self._dst_crowded(WAYS // 2 if self.src_crowded else WAYS)

    def _dst_crowded(self, ways: int = WAYS) -> bool:
        return self.caches.is_crowded(self.tiling.tile, self.tiling.cols, DST, self.map, ways)

    @property
    def _is_dense(self) -> bool:
        """Whether a transposing tile is one run of the destination."""
        return self.tiling.tile.cols > 1 and self.tiling.dst.cols is not None

    @property
    def _is_tall(self) -> bool:
        """Whether a strip of these tiles would outgrow the first cache."""
        return self.tiling.tile.rows >= LINE and self.tiling.tile.cols > WAYS and not self._is_dense

    def _patch(self, **goals: int) -> Patch:
        return Growth.of(self.tiling, self.widths).patch(self.tiling.box.loops, self.caches.goals(**goals))

    def _small_patch(self) -> Patch:
        """One whose buffer stays in the first cache."""
        return self._patch(src_lines=2, dst_lines=8, budget=2 * _STRIP)

    def _written(self, patch: Patch) -> tuple[int, bool]:
        """The bytes of each run that a patch writes, and whether it has only one."""
        length, starts = stores.written_by(stores.loops_in(patch, self.tiling.depth))
        return length * self.widths.dst, not starts

    def _needs_staging(self, patch: Patch) -> bool:
        may_pair = not (self.map.accumulates or self.caches.choices.staged or self.widths.generic)
        return self.map.needs_staging and not (may_pair and is_paired(DST, self.tiling.dst, self.tiling, patch))
