"""What a kernel is specialised on. Two steps with equal descriptions here run the same machine code.

For a reorder that is the transfer, one tile, how each operand's lanes lie in it, and how it is stored. A tile is
`rows` x `cols` places of `depth` neighbouring elements. Rows run along the destination's memory. Columns run along the
source's in a transpose, and there is just one otherwise. Take a tile of 4 x 2 in a plain transpose:

                  col 0      col 1            destination   Access(rows=(0, 1, 2, 3), cols=None)
        row 0   d0   s0    d1   s0+1          source        Access(rows=None, cols=(0, 1))
        row 1   d0+1 s1    d1+1 s1+1
        row 2   d0+2 s2    d1+2 s2+1
        row 3   d0+3 s3    d1+3 s3+1

The "+1, +2, +3" are the same in every transpose, so they are constants of the kernel, and become one wide store.
`d0`, `d1` and `s0` to `s3` depend on the matrix, so the kernel reads them from tables. That is why a long size is never
part of a kernel. A short one can be: 3 channels, a run of 4, or 5 rows of padding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from restride.blocks import ceil_div
from restride.cpu.plan.machine import LINE, Machine
from restride.dtypes import DType
from restride.ir.bodies import Body
from restride.ir.maps import Map
from restride.ir.stages import Stage, stages_of

# The offsets of an operand along one side of a tile, or None if each is looked up in a table at run time.
LaneOffsets = tuple[int, ...] | None


class Access(NamedTuple):
    """Where one operand's elements lie in a tile.

    `shared_entries` is for rows in a table that lie in small groups. If they come in pairs 2 apart, it is
    `((0, 0), (0, 2), (2, 0), (2, 2))`: rows 1 and 3 use their neighbours' entries, so that one load serves each pair.
    """

    rows: LaneOffsets
    cols: LaneOffsets = (0,)
    depth: int = 1  # the stride between the elements of one place
    shared_entries: tuple[
        tuple[int, int], ...
    ] = ()  # of rows in a table: whose entry each one uses, and its distance from that
    paired: bool = False  # of a 4-bit operand: whether every piece starts a byte, and so its tables count bytes

    def is_uniform(self, tile: Tile) -> bool:
        """Whether all of a tile's elements lie in one place, as those of a group do in its scale."""
        return (self.rows, self.cols) == ((0,) * tile.rows, (0,) * tile.cols) and not (tile.depth > 1 and self.depth)

    def run_length(self, tile: Tile) -> int:
        """Of the destination: how many elements of the tile are known to be neighbours."""
        return tile.depth * (tile.rows * (tile.cols if self.cols else 1) if self.rows else 1)


class Tile(NamedTuple):
    rows: int
    cols: int = 1
    depth: int = 1
    panel: tuple[int, int] | None = None  # the matrix that is transposed within one group of some registers
    permutes: bool = False  # whether it is instead loaded in the source's order, and permuted across whole registers
    packed: bool = False  # whether its 4-bit elements are transposed as bytes, which `panel` then counts
    unrolled: bool = False  # whether all of it is converted at once, rather than a register at a time

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}" + (f"x{self.depth}" if self.depth > 1 else "")


class TilePadding(NamedTuple):
    """What of a tile gets the fill, and reads nothing."""

    rows: tuple[int, ...]
    depth: int  # at the end of each place


Slices = Literal["all", "moved", "skipped"]


class TileKernel(NamedTuple):
    map: Map
    tile: Tile
    accesses: tuple[Access, ...]  # one for each of the transfer's operands
    padding: TilePadding
    cols_inner: bool  # whether successive tiles move along the columns, rather than the rows
    staged: bool  # whether tiles go to a small buffer, which is written out when the cache block is done
    non_temporal: bool  # whether the destination is written past the cache
    prefetches: tuple[int, ...]  # the operands whose next cache block is fetched while this one is moved
    bulk: bool = False  # whether long runs are copied whole, so that no tile is needed
    realigns: bool = False  # whether streamed vectors are shifted to fit the lines, wherever they start
    looks_up: bool = False  # whether the conversion is a table of every value of the source
    indexed: bool = False  # whether the offsets along one outer loop come with each run; see `cpu.index_rules`
    one_cache_block: bool = False  # whether that is its only outer loop, so that a cache block's number is its step
    slices: Slices = "all"  # the slices that an indexed kernel writes

    def __str__(self) -> str:
        flags = {
            "permuted": self.tile.permutes,
            "packed": self.tile.packed,
            "by table": self.looks_up,
            "with padding": any(self.padding),
            "prefetched": self.prefetches,
            "staged": self.staged,
            "realigned": self.realigns,
            "non-temporal": self.non_temporal,
            "indexed": self.indexed,
            f"for {self.slices} slices": self.slices != "all",
        }
        return ", ".join(
            [
                "in bulk" if self.bulk else f"tile {self.tile}",
                str(self.map),
                *[note for note, applies in flags.items() if applies],
            ]
        )

    def lines_per_tile(self, operand: int) -> int:
        """How many each tile prefetches: as many as it uses, and some over for runs that straddle lines."""
        lanes, (rows, cols, depth, *_) = self.accesses[operand].rows, self.tile
        if lanes is None and cols == depth == 1 and not self.tile.permutes:
            return rows
        dtype = self.map.type_of(self.map.operands[operand])
        lines = ceil_div(dtype.nbytes(max(rows * cols * depth, max(map(abs, lanes or [0])))), LINE)
        return lines + (lines + 2) // 4


class MapFamily(NamedTuple):
    """The kernels among which a map's call is chosen at run time. `plan.map.families` lists them."""

    map: Map
    machine: Machine
    indexed: bool = False  # These two are as in `TileKernel`.
    slices: Slices = "all"


# How many rows a vector has a part of: one, several, or as many as it has lanes. See `reduce.forms`.
Direction = Literal["along rows", "several rows", "across rows"]


@dataclass(frozen=True)
class RowKernel:
    body: Body
    direction: Direction
    row_by_row: bool  # whether the inner loop is over a row's positions, and not over a batch's columns
    lanes: int
    broadcasts: tuple[str, ...]  # the inputs of which one element serves every lane of a vector
    prefetches: bool
    reloads: bool  # See `stages_of`.
    has_blocks: bool  # whether any array's positions lie in blocks, which it takes a division to find
    compares: DType | None = None  # a 16-bit float, if the input's maxima are found on its own bits
    non_temporal: bool = False  # whether the output gets non-temporal stores

    @property
    def working(self) -> DType:
        return self.body.working_type

    @property
    def stages(self) -> list[Stage]:
        return stages_of(self.body, self.reloads)

    def __str__(self) -> str:
        reductions = " and ".join(node.op for node in self.body.reductions) or "no reduction"
        flags = {"row by row": self.row_by_row, "prefetched": self.prefetches, "non-temporal": self.non_temporal}
        return ", ".join([f"{reductions} in {self.compares or self.working}", *filter(flags.get, flags)])


@dataclass(frozen=True)
class PipelineKernel:
    """There is only one: all that it runs, it is told at run time."""
