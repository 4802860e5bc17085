"""A row kernel's arguments: a `RowSizes`, and then an `Addressing` for each array. They are records as in `cpu.abi`."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

Word = TypeVar("Word")  # an int when written, an emitted value when read

_NEVER = 1 << 62  # the positions in a block of an array that has no blocks


class RowSizes(NamedTuple, Generic[Word]):
    """The size of the work, in the words of `reduce.forms`."""

    rows: Word  # of the whole cache block
    length: Word
    stored: Word  # the length, and any padding after it that is to be zero
    run: Word
    columns: Word
    prefetch_distance: (
        Word  # how many positions ahead memory is prefetched. Past a column's last, they count on in the next.
    )


class Addressing(NamedTuple, Generic[Word]):
    """Where a row kernel finds an array, in elements."""

    row: Word  # from one row to the next
    position: Word  # from one of a row's vectors to the next
    block: Word  # positions after which it moves to its next block instead
    block_stride: Word
    margin: Word  # a vector of which only a part is wanted may be moved whole, except in so many last rows of a batch


def unblocked(row: int, position: int = 0) -> Addressing[int]:
    return Addressing(row, position, _NEVER, 0, 0)


def is_blocked(addressing: Addressing[int]) -> bool:
    """Its `block_stride` does not tell, since blocks that repeat have one of 0."""
    return addressing.block != _NEVER
