"""Moving lanes between vectors: concatenating, slicing, transposing and permuting.

A transpose is a sequence of *zips*, or perfect shuffles. Write out a matrix of N elements row by row, and interleave
the first half of that list with the second half. The element at position p moves to 2p mod (N - 1). A transpose must
move it to p * rows mod (N - 1), so log2(rows) zips transpose a matrix with any number of columns. Here is 2 x 3:

    a b c      a b c | d e f   ->   a d b e c f      a d
    d e f                                            b e
                                                     c f

Unzips are the inverse, and are used when it is the number of columns that is a power of two. So one mechanism covers
square tiles and RGB pixels, at every element width. Both work within 128-bit subvectors, where every CPU has a cheap
zip instruction. A wider register holds several independent matrices side by side.

A permutation that is not a transpose, such as a vendor's swizzle, uses a butterfly network of two-vector shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from restride.cpu.emit.values import Value, integer
from restride.cpu.plan.machine import SUBVECTOR

Label = TypeVar("Label")
Source = tuple[Value, int] | None  # a vector and one of its lanes, or None for an unused lane


def joined(vectors: Sequence[Value]) -> Value:
    """Concatenate vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = (len(vectors) + 1) // 2
    parts = joined(vectors[:half]), joined(vectors[half:])
    return picked([(part, lane) for part in parts for lane in range(part.lanes)])


def sliced(vector: Value, lanes: int) -> list[Value]:
    """Split a vector into pieces of so many lanes. The last piece may be shorter."""
    return [vector.shuffled(range(start, min(start + lanes, vector.lanes))) for start in range(0, vector.lanes, lanes)]


def extended(vector: Value, lanes: int) -> Value:
    """Append unused lanes to a vector, up to this number of lanes."""
    return vector.shuffled([*range(vector.lanes), *[None] * (lanes - vector.lanes)])


def halves(vector: Value) -> tuple[Value, Value]:
    """Return the lower half and the upper half of each integer lane."""
    parts = vector.viewed(integer(vector.bits // 2))
    return parts.shuffled(range(0, parts.lanes, 2)), parts.shuffled(range(1, parts.lanes, 2))


def truncated(vector: Value, bits: int) -> Value:
    """Keep the low bits of each lane. This uses shuffles, which read two registers at once where a cast reads one."""
    return vector if vector.bits == bits else truncated(halves(vector)[0], bits)


def picked(sources: Sequence[Source]) -> Value:
    """Build a vector from lanes of any number of other vectors. At least one lane must be used."""
    vectors = _vectors_in(sources)
    if len(vectors) > 2:
        return _picked_from_many(sources, vectors)
    width = max(vector.lanes for vector in vectors)
    first, *second = [extended(vector, width) for vector in vectors]
    starts = {vector: k * width for k, vector in enumerate(vectors)}
    return first.shuffled([None if source is None else starts[source[0]] + source[1] for source in sources], *second)


def _picked_from_many(sources: Sequence[Source], vectors: Sequence[Value]) -> Value:
    """Build a vector by a tree of two-vector shuffles.

    If the two halves of the result draw on mostly different vectors, each half is built separately. Otherwise the
    lanes from each half of the vectors are gathered separately, and then blended.
    """
    half = len(sources) // 2
    parts = sources[:half], sources[half:]
    shared_vectors = set(_vectors_in(parts[0])) & set(_vectors_in(parts[1]))
    if len(shared_vectors) <= 1:
        return joined([picked(part) if any(part) else vectors[0].shuffled([None] * len(part)) for part in parts])
    middle = len(vectors) // 2
    gathered: dict[Value, Value] = {}  # For each vector, this is the intermediate result that has its lanes.
    for subset in (vectors[middle:], vectors[:middle]):
        intermediate = picked([source if source and source[0] in subset else None for source in sources])
        gathered |= dict.fromkeys(subset, intermediate)
    return picked([None if source is None else (gathered[source[0]], lane) for lane, source in enumerate(sources)])


def _vectors_in(sources: Sequence[Source]) -> list[Value]:
    """List the distinct vectors, in order of first use."""
    return list(dict.fromkeys(source[0] for source in sources if source))


def zips(first: Value, second: Value) -> list[Value]:
    """Within each subvector, interleave the lower halves of two vectors, and then their upper halves."""
    subvector_lanes = min(first.lanes, 8 * SUBVECTOR // first.bits)
    lower = []
    for lane in range(first.lanes):
        within = lane % subvector_lanes
        lower.append(lane - within + within // 2 + (first.lanes if lane % 2 else 0))
    upper = [index + subvector_lanes // 2 for index in lower]
    return [first.shuffled(lower, second), first.shuffled(upper, second)]


def transposed(registers: Sequence[Value], rows: int, cols: int, element_bits: int) -> list[Value]:
    """Transpose `rows` x `cols` matrices, each of which lies in row-major order in one subvector of every register.

    The number of registers must be even, and either `rows` or `cols` must be a power of two.
    """
    subvector_lanes = rows * cols // len(registers)
    if subvector_lanes == 1:  # Each element fills a subvector, so the registers only have to be renumbered.
        return [registers[row * cols + col] for col in range(cols) for row in range(rows)]
    vectors = [register.viewed(integer(element_bits)) for register in registers]
    half = len(vectors) // 2
    if rows.bit_count() == 1:
        for _ in range(rows.bit_length() - 1):
            vectors = [zipped for k in range(half) for zipped in zips(vectors[k], vectors[half + k])]
    else:
        masks = [_unzip_mask(vectors[0].lanes, subvector_lanes, parity) for parity in (0, 1)]
        for _ in range(cols.bit_length() - 1):
            vectors = [vectors[2 * k].shuffled(mask, vectors[2 * k + 1]) for mask in masks for k in range(half)]
    return [vector.viewed(registers[0].element) for vector in vectors]


def _unzip_mask(lanes: int, subvector_lanes: int, parity: int) -> list[int]:
    """Return the shuffle that takes the even (0) or odd (1) lanes of two vectors, within each subvector."""
    mask = []
    for start in range(0, lanes, subvector_lanes):
        for position in range(parity, 2 * subvector_lanes, 2):
            operand, within = divmod(position, subvector_lanes)
            mask.append(operand * lanes + start + within)
    return mask


def permuted(
    registers: Sequence[tuple[Sequence[Label], Value]], wanted: Sequence[Sequence[Label]]
) -> Iterator[tuple[Sequence[Label], Value]]:
    """Rearrange registers whose lanes are labelled. For each list of labels in `wanted`, yield a register with them.

    The wanted vectors are split into two halves. Each half collects its lanes from the registers, two registers at a
    time, which leaves it half as many registers to split again. If the permutation only exchanges bits of the lanes'
    positions, N registers take at most N log N shuffles.
    """
    for half in _two_halves(wanted):
        rank = {label: k for k, label in enumerate(label for labels in half for label in labels)}
        # For each register, list the lanes that this half needs, by their rank in its output.
        needed_lanes = [
            {rank[label]: (label, (register, lane)) for lane, label in enumerate(labels) if label in rank}
            for labels, register in registers
        ]
        inputs = sorted([lanes for lanes in needed_lanes if lanes], key=min)
        inputs_per_output = max(1, len(inputs) // len(half))
        outputs = []
        for start in range(0, len(inputs), inputs_per_output):
            ranked = [item for lanes in inputs[start : start + inputs_per_output] for item in lanes.items()]
            if inputs_per_output > 1:
                ranked.sort()
            labels, sources = zip(*[lane for _, lane in ranked], strict=True)
            outputs.append((labels, picked(padded(sources))))
        yield from permuted(outputs, half) if len(half) > 1 else outputs


def padded(lanes: Sequence[Label]) -> list[Label | None]:
    """Append unused lanes up to a power of two, because LLVM generates poor code for vectors of other lengths."""
    return [*lanes, *[None] * (ceil_pow2(len(lanes)) - len(lanes))]


def ceil_pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _two_halves(items: Sequence[Label]) -> list[Sequence[Label]]:
    """Split a list so that the length of its first part is a power of two, which gives the most regular shuffles."""
    middle = ceil_pow2(len(items)) // 2
    return [half for half in (items[:middle], items[middle:]) if half]
