"""The decisions that a tuner may take out of the planner's hands."""

from __future__ import annotations

from typing import Any, NamedTuple


class Choices(NamedTuple):
    """None leaves a decision to the planner. Any choice gives a right result: for a reorder the same bytes, and for a
    softmax one within the same bounds, since `across`, `block` and `longest_row` change the order of its sums.

    Tuning records store the fields' names and values, and the strategies' names, so none may be renamed or change its
    meaning. That is why `streams` stands for non-temporal stores, and `block` for the size of a cache block.
    """

    streams: bool | None = None  # granted only where the runs are long enough
    staged: bool | None = None  # False is overruled where the destination needs staging
    prefetch: bool | None = None
    dst_prefetch: bool | None = None  # granted only where the destination is not streamed
    bulk: bool | None = None  # granted only to plain copies of runs, with no strategy or staging chosen
    realigns: bool | None = None  # granted only where a tile streams whole vectors that may be misaligned
    permutes: bool | None = None  # see `tilings.TileParameters`
    across: bool | None = None  # see `reduce.rows`
    block: int | None = None  # the bytes of a cache block; see `cache_blocks.CacheBlockSizes`
    dst_run: int | None = None
    src_run: int | None = None
    cols_inner: bool | None = None
    dst_piece: int | None = None  # bytes; see `tilings.TileParameters`
    src_piece: int | None = None
    generic: bool | None = None  # whether maps are left to the run-time scheduler
    strategy: str | None = None  # tried first. The tuner leaves it alone, since no other order has won.
    longest_row: int | None = None  # bytes

    @property
    def made(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


NO_CHOICES = Choices()


def chosen(choice: bool | None, default: bool) -> bool:
    return default if choice is None else choice
