"""The arguments of the pipeline kernel, and of the kernels that it calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from restride.cpu import tables
from restride.cpu.abi import SPARE_LINES, WORD_BYTES, CallRecord, OuterLoop, PipelineArguments, RowArguments, packed
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import SCRATCH, Pipeline, RowStep
from restride.nests.loops import DST


def scratch_bytes(pipeline: Pipeline) -> int:
    steps = [call.step for call in pipeline.calls if not isinstance(call.step, RowStep)]
    return pipeline.buffer_bytes + max(map(tables.scratch_bytes, steps), default=0)


def arguments_of(pipeline: Pipeline, address_of: Callable[[Hashable], int]) -> bytes:
    def in_bytes(offsets: Sequence[int]) -> list[int]:
        words = [offset * itemsize for offset, itemsize in zip(offsets, pipeline.itemsizes, strict=False)]
        return words + [0] * (SCRATCH - len(words))

    outer = [word for o in pipeline.outer for word in (*OuterLoop(o.size, 1, o.size - 1), *in_bytes(o.strides))]
    origins = len(PipelineArguments._fields) + len(outer)
    calls = origins + SCRATCH
    end = calls + len(pipeline.calls) * len(CallRecord._fields)
    head = [
        *PipelineArguments(origins - len(outer), origins, calls, end, pipeline.work.patches, pipeline.buffer_bytes),
        *outer,
        *in_bytes(pipeline.origin),
    ]
    body = b""
    for step, slots in pipeline.calls:
        at, items = end + len(body) // WORD_BYTES, 1 if isinstance(step, RowStep) else step.work.patches
        head += CallRecord(address_of(step.kernel), at + 2 * len(slots), items, at, len(slots))
        body += packed([word for slot in slots for word in slot])
        if isinstance(step, RowStep):
            lines = _row_lines(step, pipeline.itemsizes) if step.kernel.across else step.leads
            body += packed([*RowArguments(step.length, step.rows, step.plane, len(lines)), *step.strides, *lines])
        else:
            body += tables.arguments_of(step, items)
    return packed(head) + body


def _row_lines(step: RowStep, itemsizes: Sequence[int]) -> list[int]:
    count = step.length * step.rows * step.kernel.working.itemsize // LINE * 2
    columns = []
    for footprint, itemsize in zip(step.prefetch, itemsizes, strict=False):
        lines = tables.lines_of(footprint, DST, 8 * itemsize) if footprint else [0]
        columns.append(tables.spread(lines, count if any(step.prefetch) else 0) + [0] * SPARE_LINES)
    return tables.interleaved(columns)
