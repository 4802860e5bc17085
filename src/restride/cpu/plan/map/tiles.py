"""From boxes to steps: each gets a strategy, a cache block and a way to store, or is left to run time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.kernels import MapFamily, TileKernel
from restride.cpu.plan.machine import LINE, SUBVECTOR, WAYS, Machine
from restride.cpu.plan.map import edges, nibbles, stores
from restride.cpu.plan.map.bulk import in_bulk
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.scales import access_of
from restride.cpu.plan.map.store_modes import StorePlanner
from restride.cpu.plan.map.strategies import first_tiling
from restride.cpu.plan.map.tilings import TileParameters, Tiling, tile_parameters
from restride.cpu.plan.schedule import NestStep, TileStep
from restride.ir.maps import Map
from restride.nests.loops import DST, SRC, Box, simplified, split
from restride.symbolic import is_tracing

# Below this many elements even a gather takes only microseconds, which is not worth a kernel made to measure.
_SMALL = 1 << 14
_UNROLL_REGISTERS = 16  # registers of the working type. Even where that is all there are, it beats 8.


def is_left_to_run_time(elements: int, choices: Choices) -> bool:
    """Return whether the maps of a pass of this size go to the run-time scheduler."""
    return is_tracing() or chosen(choices.generic, elements < _SMALL)


class TilePlanner(NamedTuple):
    map: Map
    machine: Machine
    choices: Choices
    caches: CachePlanner
    at_run_time: bool  # whether to leave to the run-time scheduler every box that it takes
    knows_parity: bool = True  # whether a box's origin says in which half of a byte it starts

    @property
    def fuses_padding(self) -> bool:
        """Whether its boxes may run on into the destination's padding."""
        return not self.at_run_time or self.map.accumulates

    def steps(self, boxes: Iterable[Box]) -> list[TileStep | NestStep]:
        steps: list[TileStep | NestStep] = []
        for box in boxes:
            planner = self
            if self.map.src and len(box.origin) <= SRC:
                planner = self._replace(map=Map.filling(self.map.dst, self.map.fill))
            elif self.map.copies_nibbles and self.knows_parity and (whole := nibbles.byte_copy(simplified(box))):
                planner, box = self._replace(map=nibbles.BYTES), whole
            steps += planner._steps(box)
        return steps

    def _steps(self, box: Box) -> Sequence[TileStep | NestStep]:
        is_regular = not any(loop.table or loop.pad for loop in box.loops)
        if self.at_run_time and is_regular and not self.map.accumulates:
            return [NestStep(MapFamily(self.map, self.machine), box)]
        assert self.knows_parity
        box = simplified(box)
        return in_bulk(box, self.map, self.caches) or self._planned(box)

    def _planned(self, box: Box, *, may_pack: bool = True) -> list[TileStep | NestStep]:
        if self.map.dst.bits < 8 and (parts := nibbles.split_odd_runs(box)):
            return self.steps(parts)
        packs = may_pack and self.map.copies_nibbles and nibbles.may_stay_packed(box)
        name, tiling = first_tiling(box, params := self._parameters()._replace(packs=packs), self.choices.strategy)
        if src_conflicts := self.caches.has_set_conflicts(tiling.tile, tiling.rows, SRC, self.map):
            params = self._conflict_parameters(tiling.tile.depth * params.transposed)._replace(packs=packs)
            name, tiling = first_tiling(box, params, self.choices.strategy)
        if parts := edges.split_padding(tiling):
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
        """Return `tile_parameters`, as the problem's size and the choices change them."""
        mapping, choices, exceeds_cache = self.map, self.choices, self.caches.exceeds_cache
        if exceeds_cache and not dst_piece:
            dst_piece = LINE
            if mapping.dst.itemsize > mapping.transposed_type.itemsize:
                dst_piece, src_piece = 2 * LINE, SUBVECTOR  # Widened, a longer piece would be too many runs to write.
        params = tile_parameters(mapping, self.machine, dst_piece, src_piece)
        return params._replace(
            dst_piece=choices.dst_piece or params.dst_piece,
            src_piece=choices.src_piece or params.src_piece,
            permutes=chosen(choices.permutes, params.permutes),
            staged=params.staged or bool(choices.staged),
            unroll_elements=self._unroll_elements,
        )

    @property
    def _unroll_elements(self) -> int:
        """Scaling and rounding are a long chain of steps, each of which waits for the last.

        Several chains side by side keep the CPU busy. That pays where scales are arrays, but for a 4-bit source,
        which does better with a table for each scale.
        """
        src, dst = self.map.type_of("src"), self.map.dst
        pays = self.map.has_arguments and src.bits >= 8
        return _UNROLL_REGISTERS * self.machine.vector_bytes // max(4, src.itemsize, dst.itemsize) if pays else 0

    def _step(self, name: str, tiling: Tiling, params: TileParameters, src_conflicts: bool) -> TileStep:
        mapping, choices, origin = self.map, self.choices, tiling.box.origin
        name = name if mapping.src else "fill"
        store_mode = StorePlanner(self.caches, mapping, tiling, params, src_conflicts).store_mode()
        cache_block, cols_inner, staged, non_temporal, realigns = store_mode
        ahead = self.caches.exceeds_cache or self.caches.prefetches_transpose(tiling.tile, mapping)
        inside = stores.loops_in(cache_block, tiling.depth)
        known = {"dst": tiling.dst, "old": tiling.dst, "src": tiling.src}
        if mapping.src and mapping.src.bits < 8:
            known["src"] = tiling.src._replace(paired=nibbles.is_paired(SRC, tiling.src, tiling, cache_block))
        flush = stores.written_by(inside) if staged else None
        if flush:
            cache_block = stores.staged(cache_block, flush, params.dst)
        if mapping.dst.bits < 8 and not mapping.accumulates:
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
        return pays and 1 << src.bits <= self.machine.table_entries
