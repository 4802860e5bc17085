"""The arguments of the pipeline kernel, and of the kernels that it calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from restride.cpu import tables
from restride.cpu.abi import WORD_BYTES, CallRecord, OuterLoop, PipelineArguments, packed
from restride.cpu.plan.reduce.scratch import scratch_of
from restride.cpu.plan.schedule import SCRATCH, Pipeline, RowStep


def scratch_bytes(pipeline: Pipeline) -> int:
    steps = [step for step, _ in pipeline.calls]
    needs = [scratch_of(step) if isinstance(step, RowStep) else tables.scratch_bytes(step) for step in steps]
    return pipeline.buffer_bytes + max(needs)


def arguments_of(pipeline: Pipeline, address_of: Callable[[Hashable], int]) -> bytes:
    def in_bytes(offsets: Sequence[int]) -> list[int]:
        return padded([offset * each.bits // 8 for offset, each in zip(offsets, pipeline.operands, strict=False)])

    def padded(words: list[int]) -> list[int]:
        return words + [0] * (SCRATCH - len(words))

    outer = [word for o in pipeline.outer for word in (*OuterLoop(o.size, 1, o.size - 1), *in_bytes(o.strides))]
    origins = len(PipelineArguments._fields) + len(outer)
    arrays, calls = origins + SCRATCH, origins + 2 * SCRATCH
    end = calls + len(pipeline.calls) * len(CallRecord._fields)
    head = [
        *PipelineArguments(origins - len(outer), origins, arrays, calls, end, pipeline.shares, pipeline.buffer_bytes),
        *outer,
        *in_bytes(pipeline.origin),
        *padded([each.array for each in pipeline.operands]),
    ]
    body = b""
    for step, slots in pipeline.calls:
        at, items = end + len(body) // WORD_BYTES, step.work.patches // pipeline.shares
        head += CallRecord(address_of(step.kernel), at + 2 * len(slots), items, at, len(slots))
        body += packed([word for slot in slots for word in slot])
        if isinstance(step, RowStep):
            body += packed([*step.band, *[word for place in step.places for word in place]])
        else:
            body += tables.arguments_of(step)
    return packed(head) + body
