"""How cache blocks are sized, walked and stored. Each store mode may decline, and the first that applies wins.

Each asks for runs of so many lines in the source and the destination. Streaming wants long ones in the destination,
whose two ends are slow unless they are whole lines. The numbers were found as those in `caches` were.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.cpu.plan.choices import chosen
from restride.cpu.plan.machine import LINE, WAYS
from restride.cpu.plan.map import stores
from restride.cpu.plan.map.cache_blocks import CacheBlock, CacheBlocker
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.nibbles import is_paired
from restride.cpu.plan.map.tilings import TileParameters, Tiling
from restride.ir.maps import Map
from restride.nests.loops import DST, volume

MIN_NON_TEMPORAL_RUN = 8 * LINE  # of a run whose first and last lines are not streamed
_STAGING_SHARE = 0.75  # the share of the last cache from which streaming is worth a pass through a buffer

# A staged cache block that is one run of the destination is only a strip of this size. Reading and writing then
# take turns so quickly that memory does both at once.
_STRIP = 8 << 10


class StoreMode(NamedTuple):
    """See `TileKernel` for the flags."""

    cache_block: CacheBlock
    cols_inner: bool
    staged: bool = False
    non_temporal: bool = False
    realigns: bool = False


class StorePlanner(NamedTuple):
    caches: CachePlanner
    map: Map
    tiling: Tiling
    params: TileParameters
    src_conflicts: bool

    def store_mode(self) -> StoreMode:
        machine, choices, *_ = self.caches
        non_temporal = machine.has_non_temporal and chosen(choices.streams, self.caches.exceeds_cache)
        staged = chosen(choices.staged, self._evicts(non_temporal) and not self.tiling.tile.permutes)
        found = self._non_temporal() if non_temporal and not staged else None
        found = found or (self._realigned() if non_temporal else None)
        found = found or self._staged(wanted=staged, may_bypass_cache=non_temporal) or self._ordinary()
        cols_inner = found.cols_inner if found.realigns else chosen(choices.cols_inner, found.cols_inner)
        return found._replace(cols_inner=cols_inner and self.tiling.tile.cols > 1)

    def _non_temporal(self) -> StoreMode | None:
        if not self.caches.aligned:
            return None
        tiling, cache_block = self.tiling, self._cache_block(src_lines=8, dst_lines=4)
        if not stores.writes_whole_lines(tiling, cache_block, self.map.dst.bits) or self._needs_staging(cache_block):
            return None
        # Memory takes neighbouring lines best, so tiles go down the rows, unless the source's will not keep.
        return StoreMode(
            cache_block, self._is_dense or not stores.keeps_source(tiling, cache_block, self.params), non_temporal=True
        )

    def _realigned(self) -> StoreMode | None:
        machine, choices, *_ = self.caches
        if not machine.permutes_bytes or choices.staged:
            return None
        strip = stores.strip_bytes(
            self.tiling, cache_block := self._cache_block(src_lines=4, dst_lines=16), self.map.dst.bits
        )
        pays = strip >= MIN_NON_TEMPORAL_RUN and not self._is_tall
        if not (strip and chosen(choices.realigns, pays)) or self._needs_staging(cache_block):
            return None
        return StoreMode(cache_block, self._is_dense, non_temporal=True, realigns=True)

    def _staged(self, *, wanted: bool, may_bypass_cache: bool) -> StoreMode | None:
        """For speed. A transfer that must be staged is left to `_ordinary`."""
        machine, choices, traffic, _ = self.caches
        non_temporal = may_bypass_cache and chosen(
            choices.streams, wanted or traffic > machine.last_cache_bytes * _STAGING_SHARE
        )
        if not (wanted or non_temporal) or self.map.needs_staging:
            return None
        if non_temporal and not self._is_tall:
            run, is_alone = self._written(cache_block := self._cache_block(src_lines=4, dst_lines=8, budget=_STRIP))
            if is_alone and run >= MIN_NON_TEMPORAL_RUN:
                return StoreMode(cache_block, self._is_dense, staged=True, non_temporal=True)
        run, _ = self._written(
            cache_block := self._cache_block(src_lines=4, dst_lines=16) if non_temporal else self._small_cache_block()
        )
        pays = self.params.staged or run >= (MIN_NON_TEMPORAL_RUN if non_temporal else 4 * LINE)
        return StoreMode(cache_block, True, staged=True, non_temporal=non_temporal) if pays else None

    def _ordinary(self) -> StoreMode:
        caches, mapping, tiling, *_ = self
        if caches.prefetches_transpose(tile := tiling.tile, mapping):
            cache_block = self._cache_block(src_lines=8, dst_lines=4, budget=2 * _STRIP)
        else:
            cache_block = self._cache_block(src_lines=8, dst_lines=8) if caches.exceeds_cache else self._cache_block()
        if self._needs_staging(cache_block):  # a buffer for nibbles may be twice the size of its cache block
            return StoreMode(self._small_cache_block() if mapping.dst.bits < 8 else cache_block, True, staged=True)
        # Tiles go down the rows if the next along the columns would evict lines, or leave them half written.
        down = (
            self._dst_conflicts() or tile.depth.bit_count() > 1 or (tiling.src.rows is not None and not self._is_dense)
        )
        return StoreMode(cache_block, not (down or volume(tiling.cols) == tile.cols))

    def _evicts(self, non_temporal: bool) -> bool:
        """Whether lines would be lost before the tiles had done with them."""
        if non_temporal:
            return self.src_conflicts or self._dst_conflicts()
        rows, _, depth, *_ = self.tiling.tile
        comes_back = min(self.params.vector, rows * depth * self.params.dst) < LINE  # to a line of the destination
        return comes_back and self._dst_conflicts(WAYS // 2 if self.src_conflicts else WAYS)

    def _dst_conflicts(self, ways: int = WAYS) -> bool:
        return self.caches.has_set_conflicts(self.tiling.tile, self.tiling.cols, DST, self.map, ways)

    @property
    def _is_dense(self) -> bool:
        """Whether a transposing tile is one run of the destination."""
        return self.tiling.tile.cols > 1 and self.tiling.dst.cols is not None

    @property
    def _is_tall(self) -> bool:
        """Whether a strip of these tiles would outgrow the first cache."""
        return self.tiling.tile.rows >= LINE and self.tiling.tile.cols > WAYS and not self._is_dense

    def _cache_block(self, **sizes: int) -> CacheBlock:
        return CacheBlocker.of(self.tiling, self.params).cache_block(
            self.tiling.box.loops, self.caches.cache_block_sizes(**sizes)
        )

    def _small_cache_block(self) -> CacheBlock:
        """One whose buffer stays in the first cache."""
        return self._cache_block(src_lines=2, dst_lines=8, budget=2 * _STRIP)

    def _written(self, cache_block: CacheBlock) -> tuple[int, bool]:
        """The bytes of each run that a cache block writes, and whether it has only one."""
        length, starts = stores.written_by(stores.loops_in(cache_block, self.tiling.depth))
        return length * self.params.dst, not starts

    def _needs_staging(self, cache_block: CacheBlock) -> bool:
        may_pair = not (self.map.accumulates or self.caches.choices.staged)
        return self.map.needs_staging and not (may_pair and is_paired(DST, self.tiling.dst, self.tiling, cache_block))
