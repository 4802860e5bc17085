"""A row kernel's arguments: a `RowSizes`, and then an `Addressing` for each array. They are records as in `cpu.abi`."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

Word = TypeVar("Word")  # an int when written, an emitted value when read

_NEVER = 1 << 62  # the positions in a block of an array that has no blocks


class RowSizes(NamedTuple, Generic[Word]):
    """The size of a row kernel's work. `reduce.forms` defines run, column, position and batch."""

    rows: Word  # of the whole call
    length: Word
    stored: Word  # the length, plus any padding after the row that is to be zeroed
    run: Word
    columns: Word  # of a batch
    prefetch_distance: Word  # in positions. Past a column's last position, the count continues in the next column.


class Addressing(NamedTuple, Generic[Word]):
    """The strides, in elements, with which a row kernel addresses an array."""

    row: Word  # from one row to the next
    position: Word  # from one of a row's vectors to the next
    block: Word  # the positions in a block, after which the address moves by `block_stride` instead
    block_stride: Word
    margin: Word  # the last rows of a batch in which a partial vector needs a mask; earlier rows move it whole


def unblocked(row: int, position: int = 0) -> Addressing[int]:
    return Addressing(row, position, _NEVER, 0, 0)


def is_blocked(addressing: Addressing[int]) -> bool:
    """Return whether an array's positions lie in blocks. `block_stride` cannot tell, since it is 0 for a broadcast."""
    return addressing.block != _NEVER
