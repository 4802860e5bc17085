"""Planning softmax and its kin, which work on rows: the elements that share all indices but those of the axes.

The arithmetic comes in two forms, and knows nothing of layouts:

    along     each row is contiguous, and vectors run along it
    across    each lane of a vector is in another row, so nothing is ever summed across lanes

Rows are taken a patch of some kilobytes at a time. An operand that does not lie as the form wants is staged: the
ordinary reorder kernels copy its patch into a buffer, or out of one, converting and padding as they go.

A row too long for that is cut into chunks, and done in two passes. The first leaves each chunk's maximum and sum, the
executable combines them, and the second writes the results. The chunks depend on the problem alone, never on the number
of threads, and so does the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from restride.arithmetic.transfer import Transfer
from restride.blocks import ceil_div
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.kernels import Phase
from restride.cpu.plan.machine import LINE, Machine
from restride.cpu.plan.reduce.pipelines import Part, PipelinePlanner, numbered
from restride.cpu.plan.schedule import Pipeline, Schedule
from restride.layout import Layout
from restride.nests.boxes import element_boxes, joined, padding_boxes, pieces, restricted
from restride.nests.loops import DST, SRC, Box, Loop, simplified, split, volume
from restride.problem import RowProblem

_PATCH_BYTES = 16 << 10  # of a patch's buffer, where rows are short enough
_MOST_BYTES = 1 << 20  # of a patch's buffer; longer rows are cut into chunks
_CHUNK_BYTES = 64 << 10
_FEW_BOXES = 32
_SHORT_ROW = 192  # bytes. Along a shorter row, the sums across lanes cost more than transposing it.
_LEAST_RUN = 4 * LINE  # bytes of neighbouring rows to take together, where they are neighbours in memory


def schedule_rows(problem: RowProblem, machine: Machine, choices: Choices) -> Schedule:
    operands = [*problem.signature.arrays.values()]
    dst, itemsize = operands[DST], problem.working.itemsize
    if not dst.size:
        return Schedule(())
    rows = [restricted(layout, problem.axis) for layout in operands]
    batch = [restricted(layout, [dim for dim in range(dst.ndim) if dim not in problem.axis]) for layout in operands]
    across, least = _form(problem, operands[SRC], machine, choices)
    planner, row_bytes = PipelinePlanner(problem, machine, across), rows[DST].size * itemsize
    chunked = row_bytes * least > (most := choices.longest_row or _MOST_BYTES)
    together = least if chunked else max(least, (choices.block or _PATCH_BYTES) // row_bytes)
    granule = 2 * planner.vector
    patches = _cut(batch, together, 1 if chunked else most // row_bytes, granule, nested=across)
    # A whole row is stored with its padding. All other padding is filled apart.
    written = [dst.padded_shape[dim] if dim in problem.axis and not chunked else n for dim, n in enumerate(dst.shape)]
    fills = planner.tiles(Transfer.copy(None, dst.dtype), padding_boxes(dst, written))
    if not chunked:
        return Schedule((*[planner.pipeline("whole", patch, rows) for patch in patches], *fills))
    positions = max(1, (choices.block or _CHUNK_BYTES) // (least * itemsize))
    chunks = _cut(rows, positions, most // (least * itemsize), planner.vector, nested=True)
    partial, final, statistics = _two_passes(planner, patches, chunks, operands)
    return Schedule((*final, *fills), Schedule(tuple(partial)), statistics)


def _form(problem: RowProblem, src: Layout, machine: Machine, choices: Choices) -> tuple[bool, int]:
    """Whether the arithmetic goes across rows, and the fewest rows that are worth taking together."""
    length, itemsize = math.prod(src.shape[dim] for dim in problem.axis), problem.working.itemsize
    runs_along, count = next((dim in problem.axis for dim, _, stride in src.blocks if stride), True), src.size // length
    across = count * itemsize >= 2 * machine.vector_bytes and (length * itemsize < _SHORT_ROW or not runs_along)
    across = across if choices.across is None else choices.across
    return across, min(count, _LEAST_RUN // itemsize) if across or not runs_along else 1


def _cut(layouts: Sequence[Layout], goal: int, most: int, granule: int, *, nested: bool) -> list[Part]:
    """Parts of about `goal` steps. If those would be crumbs, each keeps some dims whole, and has up to `most`.

    Blocks of 3 against blocks of 2 cut a dim of 47 into 8 pieces, and four such dims into 4,096 boxes. With three of
    them kept whole there are 8. Each operand is staged on its own, so in those dims the blocks need not agree.
    """
    shape, kept = layouts[DST].shape, list[int]()
    dims = list(zip(*[layout.dim_blocks for layout in layouts], strict=True))
    counts = {dim: len(pieces(blocks, 0, shape[dim])) for dim, blocks in enumerate(dims)}
    for dim in sorted(counts, key=lambda dim: min([abs(stride) for _, stride in dims[dim][SRC]], default=0)):
        if math.prod(counts.values()) > _FEW_BOXES and math.prod(shape[k] for k in (*kept, dim)) <= most:
            kept.append(dim)
            del counts[dim]
    whole = tuple([restricted(layout, kept[::-1]) for layout in layouts]) if kept else ()
    boxes = element_boxes([restricted(layout, list(counts)) for layout in layouts] if kept else layouts)
    goal = max(1, goal // math.prod(shape[dim] for dim in kept))
    return [part._replace(whole=whole) for box in boxes for part in _parts(box, goal, granule, nested=nested)]


def _two_passes(
    planner: PipelinePlanner, patches: Sequence[Part], chunks: Sequence[Part], operands: Sequence[Layout]
) -> tuple[list[Pipeline], list[Pipeline], tuple[int, ...]]:
    """The steps of each pass, and the shape of the statistics between them: two planes of chunks x rows."""
    widths = [ceil_div(volume(patch.inside), 2 * planner.vector) * 2 * planner.vector for patch in patches]
    row_starts = [0, *accumulate(width * volume(patch.outer) for width, patch in zip(widths, patches, strict=True))]
    chunk_starts = [0, *accumulate(volume(chunk.outer) for chunk in chunks)]
    plane = chunk_starts[-1] * row_starts[-1]

    def steps(phase: Phase, pitch: int) -> Iterator[Pipeline]:
        for chunk, first_chunk in zip(chunks, chunk_starts, strict=False):
            sizes, strides = [loop.size for loop in chunk.inside], [loop.strides for loop in chunk.inside]
            rows = [Layout._strided(sizes, o.dtype, [each[k] for each in strides]) for k, o in enumerate(operands)]
            rows = [*map(joined, rows, chunk.whole)] or rows
            for patch, width, first_row in zip(patches, widths, row_starts, strict=False):
                origin = (*map(sum, zip(patch.origin, chunk.origin, strict=True)), first_chunk * pitch + first_row)
                outer = (*numbered(patch.outer, width), *numbered(chunk.outer, pitch))
                yield planner.pipeline(phase, Part(origin, patch.inside, outer), rows, plane)

    return [*steps("partial", row_starts[-1])], [*steps("final", 0)], (2, chunk_starts[-1], row_starts[-1])


def _parts(box: Box, goal: int, granule: int, *, nested: bool) -> Iterator[Part]:
    """Patches of up to `goal` steps that are neighbours in the first input. What is left over becomes another part.

    Unlike a reorder's, these patches never overlap: the work may be in place. Unless `nested`, a patch is one loop.
    """
    box = simplified(box)
    loops = sorted(box.loops, key=lambda loop: abs(loop.strides[SRC]) or math.inf)
    whole = 0
    while whole < len(loops) and (nested or whole == 0) and volume(loops[: whole + 1]) <= goal:
        whole += 1
    inside, outer = loops[:whole], loops[whole:]
    chunk = goal // volume(inside) if outer and (nested or whole == 0) else 1
    if chunk > 1:
        loop, step = outer.pop(0), granule // math.gcd(granule, volume(inside))
        chunk -= chunk % step if chunk > step else 0
        inside.append(Loop(chunk, loop.strides))
        outer.insert(0, Loop(loop.size // chunk, tuple(stride * chunk for stride in loop.strides)))
        if loop.size % chunk:
            yield from _parts(split(box, loop, loop.size - loop.size % chunk)[1], goal, granule, nested=nested)
    yield Part(box.origin, tuple(inside), tuple(outer))
