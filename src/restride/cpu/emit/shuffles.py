"""Moving lanes between vectors.

A transpose is a ladder of zips. Write a matrix of N elements out row by row, and zip the first half of that list with
the second, like a riffled deck of cards. The element at position p moves to 2p mod (N - 1). A transpose must move it
to p * rows mod (N - 1), so log2(rows) zips transpose a matrix with any number of columns. Here is 2 x 3:

    a b c      a b c | d e f   ->   a d b e c f      a d
    d e f                                            b e
                                                     c f

Unzips run the ladder backwards, and serve where the columns number a power of two instead. So one mechanism covers
square tiles and RGB pixels, at every element width. Both work within 16-byte groups, where every CPU has one cheap
instruction for a zip; a wider register just holds several independent matrices side by side.

What is no matrix, such as a vendor's swizzle, goes through a butterfly of arbitrary two-vector shuffles instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from restride.cpu.emit.values import Value, integer
from restride.cpu.plan.machine import SUBVECTOR

Label = TypeVar("Label")
Source = tuple[Value, int] | None  # a lane of a vector, or a lane that nobody reads


def joined(vectors: Sequence[Value]) -> Value:
    """The vectors end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = (len(vectors) + 1) // 2
    first, second = joined(vectors[:half]), joined(vectors[half:])
    return picked([(vector, lane) for vector in (first, second) for lane in range(vector.lanes)])


def sliced(vector: Value, lanes: int) -> list[Value]:
    """The reverse of `joined`: pieces of so many lanes, of which the last may be short."""
    return [vector.shuffled(range(vector.lanes)[start : start + lanes]) for start in range(0, vector.lanes, lanes)]


def halves(vector: Value) -> tuple[Value, Value]:
    """The lower and the upper half of each integer lane."""
    parts = vector.viewed(integer(vector.bits // 2))
    return parts.shuffled(range(0, parts.lanes, 2)), parts.shuffled(range(1, parts.lanes, 2))


def truncated(vector: Value, bits: int) -> Value:
    """The low bits of each lane. A shuffle takes them from two registers at once, and a cast from only one."""
    return vector if vector.bits == bits else truncated(halves(vector)[0], bits)


def picked(sources: Sequence[Source]) -> Value:
    """One vector made of lanes from any number of others, of which there is at least one."""
    vectors = list({id(source[0]): source[0] for source in sources if source}.values())
    if len(vectors) > 2:
        half = len(sources) // 2
        parts = [sources[:half], sources[half:]]
        if len({id(source[0]) for source in parts[0] if source} & {id(source[0]) for source in parts[1] if source}) > 1:
            early = set(map(id, vectors[: len(vectors) // 2]))
            sides = [source and id(source[0]) in early for source in sources]
            marked = [*zip(sources, sides, strict=True)]
            both = [picked([each if side is which else None for each, side in marked]) for which in (False, True)]
            return picked([None if side is None else (both[side], lane) for lane, side in enumerate(sides)])
        made = [picked(part) if any(part) else vectors[0].shuffled([None] * len(part)) for part in parts]
        return joined(made)
    width = max(vector.lanes for vector in vectors)
    first, *second = (vector.shuffled([*range(vector.lanes), *[None] * (width - vector.lanes)]) for vector in vectors)
    indices = [source and source[1] + width * (source[0] is not vectors[0]) for source in sources]
    return first.shuffled(indices, *second)


def zips(first: Value, second: Value) -> list[Value]:
    """Within each group, the lower halves of two vectors with their lanes taking turns, and then the upper halves."""
    group, lanes = min(first.lanes, 8 * SUBVECTOR // first.bits), range(first.lanes)
    lower = [lane - lane % group + lane % group // 2 + lane % 2 * first.lanes for lane in lanes]
    return [first.shuffled([index + half for index in lower], second) for half in (0, group // 2)]


def transposed(registers: Sequence[Value], rows: int, cols: int, element_bits: int) -> list[Value]:
    """Transpose `rows` x `cols` matrices, each spread in row-major order over one group of every register.

    There is an even number of registers, and either `rows` or `cols` is a power of two.
    """
    lane_type, group = registers[0].element, rows * cols // len(registers)
    if group == 1:  # each element is a whole group, so nothing moves but the registers' names
        return [registers[row * cols + col] for col in range(cols) for row in range(rows)]
    vectors = [register.viewed(integer(element_bits)) for register in registers]
    lanes, half = vectors[0].lanes, len(vectors) // 2

    def pairing(positions: Sequence[int]) -> list[int]:
        """A mask from positions in the first vector's group followed by the second's."""
        return [start + p % group + lanes * (p // group) for start in range(0, lanes, group) for p in positions]

    if rows & (rows - 1) == 0:
        for _ in range(rows.bit_length() - 1):
            vectors = [each for k in range(half) for each in zips(vectors[k], vectors[half + k])]
    else:
        masks = pairing(range(0, 2 * group, 2)), pairing(range(1, 2 * group, 2))
        for _ in range(cols.bit_length() - 1):
            vectors = [vectors[2 * k].shuffled(mask, vectors[2 * k + 1]) for mask in masks for k in range(half)]
    return [vector.viewed(lane_type) for vector in vectors]


def permuted(
    registers: Sequence[tuple[Sequence[Label], Value]], wanted: Sequence[Sequence[Label]]
) -> Iterator[tuple[Sequence[Label], Value]]:
    """Each wanted vector, from registers whose lanes are labelled.

    Each half of what is wanted takes its lanes from the registers two at a time, and so has half as many to halve
    again. Where the permutation only exchanges binary digits of the position, that is N log N shuffles at most.
    """
    for half in _two_halves(wanted):
        rank = {label: at for at, label in enumerate(label for labels in half for label in labels)}
        shares = [
            {rank[label]: (label, (value, lane)) for lane, label in enumerate(labels) if label in rank}
            for labels, value in registers
        ]
        feeding = sorted(filter(None, shares), key=min)
        together = max(1, len(feeding) // len(half))
        kept = []
        for start in range(0, len(feeding), together):
            lanes = [item for share in feeding[start : start + together] for item in share.items()]
            labels, sources = zip(*[lane for _, lane in (sorted(lanes) if together > 1 else lanes)], strict=True)
            kept.append((labels, picked(padded(sources))))
        yield from permuted(kept, half) if len(half) > 1 else kept


def padded(lanes: Sequence[Label]) -> list[Label | None]:
    """With unread lanes up to a power of two. LLVM makes poor code for vectors of other lengths."""
    return [*lanes, *[None] * ((1 << (len(lanes) - 1).bit_length()) - len(lanes))]


def _two_halves(items: Sequence[Label]) -> list[Sequence[Label]]:
    """The first is a power of two, whose shuffles are the most regular."""
    cut = len(padded(items)) // 2
    return [half for half in (items[:cut], items[cut:]) if half]
