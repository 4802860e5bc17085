"""From boxes to steps: each gets a strategy, a cache block and a way to store."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.kernels import TileKernel
from restride.cpu.plan.machine import LINE, SUBVECTOR, WAYS, Machine
from restride.cpu.plan.map import edges, nibbles, stores
from restride.cpu.plan.map.bulk import in_bulk
from restride.cpu.plan.map.cache_blocks import CacheBlocker
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.classes import ClassSchedule, Model, box_of, model_of
from restride.cpu.plan.map.scales import access_of
from restride.cpu.plan.map.store_modes import StorePlanner
from restride.cpu.plan.map.strategies import first_tiling
from restride.cpu.plan.map.tilings import TileParameters, Tiling
from restride.cpu.plan.schedule import TileStep
from restride.ir.maps import Map
from restride.nests.loops import DST, SRC, Box, reversed_along, simplified, split

MAX_CLASSES = 1024
# Below this many elements even a gather takes only microseconds, which is not worth a kernel made to measure.
GENERIC_BELOW = 1 << 14
_UNROLL_REGISTERS = 16  # registers of the working type. Even where that is all there are, it beats 8.


class TilePlanner(NamedTuple):
    map: Map
    machine: Machine
    choices: Choices
    caches: CachePlanner
    generic: bool  # see `tilings.TileParameters`
    knows_parity: bool = True  # whether a box's origin says in which half of a byte it starts. If not, it is generic.

    def steps(self, boxes: Iterable[Box]) -> list[TileStep]:
        steps = []
        for box in map(simplified, boxes):
            planner = self
            if self.map.src and len(box.origin) <= SRC:
                planner = self._replace(map=Map.filling(self.map.dst, self.map.fill))
            elif self.map.copies_nibbles and self.knows_parity and (whole := nibbles.byte_copy(box)):
                planner, box = self._replace(map=nibbles.BYTES), whole
            steps += planner._steps(box)
        return steps

    def _steps(self, box: Box) -> list[TileStep]:
        bulk = [] if self.generic else in_bulk(box, self.map, self.caches)
        return bulk or self._by_class(box) or self._planned(box)

    def _by_class(self, box: Box) -> list[TileStep]:
        """No step, if the box's exact numbers matter: where it is prefetched or streamed, or its rows are crowded."""
        mapping, machine, choices, caches, generic, _ = self
        model = None if caches.exceeds_cache else model_of(box, mapping)
        known = model and schedule_of_class(mapping, machine, choices, generic, model)
        if not known or caches.prefetches_transpose(known.kernel.tile, mapping):
            return []
        strategy, kernel, blocker, flipped = known
        for k in flipped:
            box = reversed_along(box, box.loops[k])
        down, across = map(box.loops.__getitem__, blocker.down), map(box.loops.__getitem__, blocker.across)
        if caches.has_set_conflicts(kernel.tile, down, SRC, mapping) or caches.has_set_conflicts(
            kernel.tile, across, DST, mapping
        ):
            return []
        return [
            TileStep(
                strategy, kernel, box.origin, *blocker.cache_block(box.loops, caches.cache_block_sizes()), None, ()
            )
        ]

    def _planned(self, box: Box, *, may_pack: bool = True) -> list[TileStep]:
        if self.map.dst.bits < 8 and not self.generic and (parts := nibbles.split_odd_runs(box)):
            return self.steps(parts)
        packs = may_pack and self.map.copies_nibbles and not self.generic and nibbles.may_stay_packed(box)
        name, tiling = first_tiling(box, params := self._parameters()._replace(packs=packs), self.choices.strategy)
        if src_conflicts := self.caches.has_set_conflicts(tiling.tile, tiling.rows, SRC, self.map):
            params = self._conflict_parameters(tiling.tile.depth * params.transposed)._replace(packs=packs)
            name, tiling = first_tiling(box, params, self.choices.strategy)
        if parts := edges.split_padding(tiling, fuses=not self.generic):
            return self.steps(parts)
        step = self._step(name, tiling, params, src_conflicts)
        if tiling.tile.packed and not nibbles.stays_packed(step.kernel):
            return self._planned(box, may_pack=False)
        for loop, chunk in step.outer if self.map.accumulates else ():
            if loop.size % chunk:  # a last cache block that moved back would add twice
                return self.steps(split(tiling.box, loop, loop.size - loop.size % chunk))
        return [step]

    def _conflict_parameters(self, cell_bytes: int) -> TileParameters:
        """A line will be gone before a tile comes back to it, so it is read whole."""
        if self.machine.vector_bytes < LINE:  # which takes several loads, so all of a tile's lines must fit one set
            return self._parameters(max(SUBVECTOR, min(WAYS * cell_bytes, LINE)), LINE)
        return self._parameters(LINE // 2 if cell_bytes < 4 and not self.caches.exceeds_cache else LINE, LINE)

    def _parameters(self, dst_piece: int = 0, src_piece: int = 2 * SUBVECTOR) -> TileParameters:
        """By default a tile writes whole lines. Of bytes that takes 64 rows, so in the cache a vector will do."""
        mapping, machine, choices, caches, generic, _ = self
        by_vector = mapping.transposed_type.itemsize == mapping.dst.itemsize == 1 and not caches.exceeds_cache
        if caches.exceeds_cache and not dst_piece and mapping.dst.itemsize > mapping.transposed_type.itemsize:
            dst_piece, src_piece = (
                2 * LINE,
                SUBVECTOR,
            )  # widened, a longer piece would be too many runs to write at once
        dst_piece = dst_piece or (max(machine.vector_bytes, 2 * SUBVECTOR) if by_vector else LINE)
        return TileParameters(
            src=mapping.type_of("src").itemsize,
            dst=mapping.dst.itemsize,
            transposed=mapping.transposed_type.itemsize,
            bits=(mapping.dst.bits, mapping.type_of("src").bits),
            vector=machine.vector_bytes,
            dst_piece=choices.dst_piece or dst_piece,
            src_piece=choices.src_piece or src_piece,
            generic=generic,
            permutes=chosen(choices.permutes, machine.permutes_bytes or min(machine.vector_bytes, src_piece) >= LINE),
            staged=mapping.needs_staging or bool(choices.staged),
            permutes_bytes=machine.permutes_bytes,
            unroll_elements=self._unroll_elements,
        )

    @property
    def _unroll_elements(self) -> int:
        """Scaling and rounding are a long chain of steps, each of which waits for the last.

        Several chains side by side keep the CPU busy. That pays where scales are arrays, but for a 4-bit source,
        which does better with a table for each scale.
        """
        src, dst = self.map.type_of("src"), self.map.dst
        pays = self.map.has_arguments and src.bits >= 8 and not self.generic
        return _UNROLL_REGISTERS * self.machine.vector_bytes // max(4, src.itemsize, dst.itemsize) if pays else 0

    def _step(self, name: str, tiling: Tiling, params: TileParameters, src_conflicts: bool) -> TileStep:
        mapping, choices, origin = self.map, self.choices, tiling.box.origin
        name = name if mapping.src else "fill"
        store_mode = StorePlanner(self.caches, mapping, tiling, params, src_conflicts).store_mode()
        cache_block, cols_inner, staged, non_temporal, realigns = store_mode
        ahead = self.caches.exceeds_cache or self.caches.prefetches_transpose(tiling.tile, mapping)
        inside = stores.loops_in(cache_block, tiling.depth)
        known = {"dst": tiling.dst, "old": tiling.dst, "src": tiling.src}
        if mapping.src and mapping.src.bits < 8 and not self.generic:
            known["src"] = tiling.src._replace(paired=nibbles.is_paired(SRC, tiling.src, tiling, cache_block))
        flush = stores.written_by(inside) if staged else None
        if flush:
            cache_block = stores.staged(cache_block, flush, params.dst)
        if mapping.dst.bits < 8 and not (mapping.accumulates or self.generic):
            paired = not staged or nibbles.is_paired(DST, tiling.dst, tiling, cache_block, staged=True)
            known["dst"] = tiling.dst._replace(paired=paired)
        wanted = {
            SRC: mapping.src is not None and chosen(choices.prefetch, ahead),
            DST: not non_temporal and chosen(choices.dst_prefetch, ahead),
        }
        prefetches = tuple(operand for operand, is_wanted in wanted.items() if is_wanted)
        accesses = tuple(
            known.get(name) or access_of(k, tiling, cache_block) for k, name in enumerate(mapping.operands)
        )
        kernel = TileKernel(
            mapping, tiling.tile, accesses, edges.padding_of(tiling), cols_inner, staged, non_temporal, prefetches,
            realigns=realigns,
        )  # fmt: skip
        kernel = kernel._replace(looks_up=self._looks_up(kernel))
        prefetch = tuple(stores.touched_by(inside, k, params.dst if k == DST else params.src) for k in prefetches)
        return TileStep(name, kernel, origin, *cache_block, flush, prefetch)

    def _looks_up(self, kernel: TileKernel) -> bool:
        """A table costs a few instructions for each byte of the result, which beats all but the simplest arithmetic."""
        src, dst = self.map.type_of("src"), self.map.dst
        if not self.map.converts or self.map.accumulates or dst.itemsize > 4:
            return False
        if self.map.has_arguments:
            # Each tile then fills its own table, which has to serve at least twice as many elements as it has entries.
            rows, cols, depth, *_ = kernel.tile
            is_even = all(access.is_uniform(kernel.tile) for access in kernel.accesses[SRC + 1 :])
            pays = is_even and src.bits < 8 and dst.itemsize <= 2 and rows * cols * depth >= 2 << src.bits
        elif src.bits == 8 and not self.machine.permutes_bytes:
            # That takes 16 look-ups for each byte, which only small floats are worth.
            pays = dst.family == "float" and dst.bits <= 8
        else:
            is_cast = self.map.is_plain_cast and src.family != "float" and (dst.family != "float" or dst.bits == 32)
            pays = not is_cast and (dst.itemsize <= 2 or src.bits < 8)
        return pays and not self.generic and 1 << src.bits <= self.machine.table_entries


@functools.lru_cache(maxsize=MAX_CLASSES)
def schedule_of_class(
    mapping: Map, machine: Machine, choices: Choices, generic: bool, model: Model
) -> ClassSchedule | None:
    """None if the kernel depends on the cache block, as with staging, 4-bit types, scale arrays or chosen stores."""
    moves = choices.streams or choices.staged or choices.prefetch or choices.dst_prefetch
    if moves or mapping.needs_staging or mapping.has_arguments or mapping.type_of("src").bits < 8:
        return None
    planner, box = TilePlanner(mapping, machine, choices, CachePlanner(machine, choices), generic), box_of(model)
    name, tiling = first_tiling(box, params := planner._parameters(), choices.strategy)
    step = planner._step(name, tiling, params, False)
    flipped = [k for k, loop in enumerate(box.loops) if loop != tiling.box.loops[k]]
    return ClassSchedule(step.strategy, step.kernel, CacheBlocker.of(tiling, params), flipped)
