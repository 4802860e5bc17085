"""From boxes to steps: each gets a strategy, a patch and a way to store.

The numbers here were found by searching `Choices` over transposes, blockings and vendor formats of 0.1 to 200 MB, on
one AVX2 and one AVX-512 server CPU. They follow the cache sizes and the vector width.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from restride.arithmetic.transfer import Transfer
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.kernels import Padding, Tile, TileKernel
from restride.cpu.plan.machine import GROUP, LINE, WAY, WAYS, Machine
from restride.cpu.plan.reorder import edges, stores
from restride.cpu.plan.reorder.classes import ClassSchedule, Model, box_of, model_of
from restride.cpu.plan.reorder.nibbles import is_paired
from restride.cpu.plan.reorder.patches import Goals, Growth, Patch
from restride.cpu.plan.reorder.scales import access_of
from restride.cpu.plan.reorder.strategies import first_tiling
from restride.cpu.plan.reorder.tilings import Tiling, Widths
from restride.cpu.plan.schedule import Segments, Step
from restride.nests.loops import DST, SRC, Box, Loop, reversed_along, simplified, split

MOST_CLASSES = 1024
_SHORTEST_STREAM = 8 * LINE  # of a staged run, whose first and last lines are not streamed

# The shares of the last cache past which patches are prefetched, whole lines streamed, and others staged for streaming.
_PREFETCH, _STREAM, _STAGE = 0.5, 0.5, 1.0


class TilePlanner(NamedTuple):
    transfer: Transfer
    machine: Machine
    choices: Choices
    traffic: int  # bytes that the whole problem reads and writes
    aligned: bool  # whether the destination starts a cache line
    generic: bool  # see `tilings.Widths`

    def _fills(self, share: float) -> bool:
        """Whether the problem takes more than this share of the last cache, which other programs use too."""
        return self.traffic > self.machine.last_cache_bytes * share

    def steps(self, boxes: Iterable[Box]) -> list[Step]:
        steps = []
        for box in map(simplified, boxes):
            planner = self if len(box.origin) > SRC else self._replace(transfer=Transfer.copy(None, self.transfer.dst))
            steps += planner._by_class(box) or planner._planned(box)
        return steps

    def _by_class(self, box: Box) -> list[Step]:
        """No step, if the box's exact numbers matter: where it is prefetched or streamed, or its rows are crowded."""
        transfer, machine, choices, _, _, generic = self
        model = None if self._fills(_PREFETCH) else model_of(box, transfer)
        if not (known := model and schedule_of_class(transfer, machine, choices, generic, model)):
            return []
        strategy, kernel, growth, flipped = known
        for k in flipped:
            box = reversed_along(box, box.loops[k])
        down, across = map(box.loops.__getitem__, growth.down), map(box.loops.__getitem__, growth.across)
        if self._is_crowded(kernel.tile, down, SRC) or self._is_crowded(kernel.tile, across, DST):
            return []
        return [Step(strategy, kernel, box.origin, *growth.patch(box.loops), None, ())]

    def _planned(self, box: Box) -> list[Step]:
        name, tiling = first_tiling(box, widths := self._widths(LINE, 2 * GROUP), self.choices.strategy)
        if crowded := self._is_crowded(tiling.tile, tiling.rows, SRC):
            # A line will be gone before the tile comes back to it, so it is read whole. Only vectors as long as
            # a line can then write whole lines too. Narrower ones take few rows, and are staged.
            whole = self.machine.vector_bytes >= LINE
            widths = self._widths(LINE if whole else GROUP, LINE, permutes=whole)
            name, tiling = first_tiling(box, widths, self.choices.strategy)
        if parts := edges.recut(tiling, fuses=not self.generic):
            return self.steps(parts)
        step = self._step(name, tiling, widths, crowded)
        for loop, chunk in step.outer if self.transfer.accumulates else ():
            if loop.size % chunk:  # a last patch that moved back would add twice
                return self.steps(split(tiling.box, loop, loop.size - loop.size % chunk))
        return [step]

    def _widths(self, dst_piece: int, src_piece: int, *, permutes: bool = False) -> Widths:
        transfer, choices = self.transfer, self.choices
        sizes = transfer.type_of("src").itemsize, transfer.dst.itemsize, transfer.moving.itemsize
        pieces = choices.dst_piece or dst_piece, choices.src_piece or src_piece
        permutes, staged = _chosen(choices.permutes, permutes), transfer.needs_staging or bool(choices.staged)
        return Widths(*sizes, self.machine.vector_bytes, *pieces, self.generic, permutes, staged)

    def _is_crowded(self, tile: Tile, side: Iterable[Loop], operand: int) -> bool:
        """Whether a transpose's rows in this operand evict each other, as they do at strides of a large power of 2."""
        if tile.cols == 1 or self.traffic <= self.machine.l2_bytes:
            return False
        dtype, count = (self.transfer.type_of("src"), tile.rows) if operand == SRC else (self.transfer.dst, 4 * WAYS)
        return stores.crowding(side, operand, dtype.itemsize, count) > WAYS

    def _step(self, name: str, tiling: Tiling, widths: Widths, src_crowded: bool) -> Step:
        transfer, choices, dst_crowded = self.transfer, self.choices, self._is_crowded(tiling.tile, tiling.cols, DST)
        name, origin = name if transfer.src else "fill", tiling.box.origin
        patch, streams, staged, realigns = self._stores(tiling, widths, src_crowded, dst_crowded)
        known = {"dst": tiling.dst, "old": tiling.dst, "src": tiling.src}
        if transfer.dst.bits < 8 and not staged:
            known["dst"] = tiling.dst._replace(paired=True)
        if transfer.src and transfer.src.bits < 8 and not self.generic:
            known["src"] = tiling.src._replace(paired=is_paired(SRC, tiling.src, tiling, patch))
        inside = stores.loops_in(patch, tiling.depth)
        if staged and streams and (run := self._bulk_run(tiling, patch)):
            ahead = (SRC,) * _chosen(choices.prefetch, run.length * widths.src < WAY)  # the CPU follows longer runs
            kernel = TileKernel(transfer, Tile(1), (), Padding((), 0), False, False, streams, ahead, bulk=True)
            return Step(name, kernel, origin, *patch, run, ())
        flush = stores.written_by(inside) if staged else None
        if flush:
            patch = stores.staged(patch, flush, widths.dst)
        wanted = {
            SRC: transfer.src is not None and _chosen(choices.prefetch, self._fills(_PREFETCH)),
            DST: not streams and _chosen(choices.dst_prefetch, self._fills(_PREFETCH)),
        }
        prefetches = tuple(operand for operand, is_wanted in wanted.items() if is_wanted)
        # Tiles go down the rows if the next along the columns would evict lines, or leave them half written.
        down = dst_crowded or tiling.tile.depth.bit_count() > 1
        cols_inner = tiling.tile.cols > 1 and _chosen(choices.cols_inner, staged or not down)
        if realigns:
            cols_inner = tiling.tile.cols > 1 and tiling.dst.cols is not None
        accesses = tuple(known.get(name) or access_of(k, tiling, patch) for k, name in enumerate(transfer.operands))
        padding = edges.padding_of(tiling)
        kernel = TileKernel(
            transfer,
            tiling.tile,
            accesses,
            padding,
            cols_inner,
            staged,
            streams,
            prefetches,
            False,
            realigns,
            self._looks_up,
        )
        prefetch = tuple(stores.touched_by(inside, k, widths.dst if k == DST else widths.src) for k in prefetches)
        return Step(name, kernel, origin, *patch, flush, prefetch)

    @property
    def _looks_up(self) -> bool:
        """A table costs a few instructions for each byte of the result, which beats all but the simplest arithmetic."""
        src, dst, conversion = self.transfer
        if not (src and conversion) or conversion.varying or self.transfer.accumulates or dst.itemsize > 4:
            return False
        simple = not conversion.terms and src.family != "float" and (dst.family != "float" or dst.bits == 32)
        pays = not (self.generic or simple or (dst.itemsize > 2 and src.bits == 8))
        return 1 << src.bits <= self.machine.table_entries and _chosen(self.choices.looks_up, pays)

    def _bulk_run(self, tiling: Tiling, patch: Patch) -> Segments | None:
        """The patch as runs that need no buffer, being as long in the source as streaming wants them."""
        transfer, (run, *rest) = self.transfer, stores.loops_in(patch, tiling.depth) or [Loop(1, ())]
        plain = transfer.conversion is None and transfer.dst.bits >= 8 and transfer.src is transfer.dst
        if not plain or run.strides != (1, 1) or run.table or any(loop.pad for loop in (run, *rest)):
            return None
        long = run.size * transfer.dst.itemsize >= _SHORTEST_STREAM
        return Segments(run.size, tuple(rest)) if _chosen(self.choices.bulk, long) else None

    def _stores(
        self, tiling: Tiling, widths: Widths, src_crowded: bool, dst_crowded: bool
    ) -> tuple[Patch, bool, bool, bool]:
        """The patch, whether it is streamed, and whether it is staged."""
        transfer, choices = self.transfer, self.choices
        if transfer.needs_staging:
            patch = self._growth(tiling, widths).patch(tiling.box.loops)
            may_pair = not (transfer.accumulates or choices.staged or self.generic)
            return patch, False, not (may_pair and is_paired(DST, tiling.dst, tiling, patch)), False
        streams = self.machine.streams and _chosen(choices.streams, self._fills(_STREAM))
        staged = _chosen(choices.staged, not tiling.tile.permutes and (src_crowded or (streams and dst_crowded)))
        if streams and not staged and self.aligned:
            patch = self._growth(tiling, widths, long_runs=False).patch(tiling.box.loops)
            if stores.writes_whole_lines(tiling, patch, tiling.box.origin[DST], widths.dst):
                return patch, True, False, False
        if streams and self.machine.realigns and not choices.staged:
            patch = self._growth(tiling, widths, realigned=True).patch(tiling.box.loops)
            strip = stores.strip_bytes(tiling, patch, widths.dst)
            if strip and _chosen(choices.realigns, strip >= _SHORTEST_STREAM):
                return patch, True, False, True
        patch = self._growth(tiling, widths).patch(tiling.box.loops)
        streams = streams and _chosen(choices.streams, self._fills(_STAGE))
        if staged or streams:
            run = stores.written_by(stores.loops_in(patch, tiling.depth)).length
            staged = widths.staged or run * widths.dst >= _SHORTEST_STREAM
        return patch, streams and staged, staged, False

    def _growth(self, tiling: Tiling, widths: Widths, *, long_runs: bool = True, realigned: bool = False) -> Growth:
        """A patch, the next one and a staging buffer fit in the second-level cache with room to spare."""
        if realigned:
            goals = Goals(8 * LINE, 16 * LINE, 64 << 10)
        elif not self._fills(_PREFETCH):
            goals = Goals(16 * LINE, 8 * LINE, 32 << 10)
        elif long_runs and self._fills(_STAGE):
            goals = Goals(8 * LINE, 8 * LINE, min(self.machine.l2_bytes // 8, 64 << 10))
        else:
            goals = Goals(4 * LINE, 16 * LINE if long_runs else 4 * LINE, 64 << 10)
        chosen = self.choices.src_run, self.choices.dst_run, self.choices.block
        return Growth.of(tiling, widths, Goals(*[own or goal for own, goal in zip(chosen, goals, strict=True)]))


@functools.lru_cache(maxsize=MOST_CLASSES)
def schedule_of_class(
    transfer: Transfer, machine: Machine, choices: Choices, generic: bool, model: Model
) -> ClassSchedule | None:
    """None if the kernel would depend on the patch, as it does with staging, with 4-bit types and with scale arrays."""
    moves = choices.streams or choices.staged or choices.prefetch or choices.dst_prefetch
    if moves or transfer.needs_staging or transfer.varying or transfer.type_of("src").bits < 8:
        return None
    planner, box = TilePlanner(transfer, machine, choices, 0, False, generic), box_of(model)
    name, tiling = first_tiling(box, widths := planner._widths(LINE, 2 * GROUP), choices.strategy)
    step = planner._step(name, tiling, widths, False)
    flipped = [k for k, loop in enumerate(box.loops) if loop != tiling.box.loops[k]]
    return ClassSchedule(step.strategy, step.kernel, planner._growth(tiling, widths), flipped)


def _chosen(choice: bool | None, default: bool) -> bool:
    return default if choice is None else choice
