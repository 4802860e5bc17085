"""The kernel that runs other kernels, one after another, on each patch."""

from __future__ import annotations

from restride.cpu.abi import MAX_OPERANDS, CallRecord, PipelineArguments
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.map.patches import locate
from restride.cpu.emit.values import I8, PTR
from restride.cpu.plan.kernels import PipelineKernel
from restride.cpu.plan.schedule import CONSTANTS, SCRATCH


def emit_pipeline(f: Function, kernel: PipelineKernel) -> None:
    words, first, stop, slots, constants, scratch = f.arguments
    tables = Pointer(words)
    arguments = tables.record(PipelineArguments)
    bases, passed = f.local(PTR, CONSTANTS + 1), f.local(PTR, MAX_OPERANDS)
    bases[SCRATCH], bases[CONSTANTS] = scratch, constants
    with f.loop(first // arguments.shares, (stop - 1) // arguments.shares + 1) as patch:
        begin, end = ((each - patch * arguments.shares).max(0).min(arguments.shares) for each in (first, stop))
        for slot, offset in enumerate(locate(f, tables, arguments.outer, arguments.origins, patch, SCRATCH)):
            array = tables[arguments.arrays + slot]
            start = (array < 0).select(0, Pointer(slots)[array.max(0)])
            bases[slot] = (start + offset).cast("inttoptr", PTR)
        with f.loop(arguments.calls, arguments.end, len(CallRecord._fields)) as at:
            call = (tables + at).record(CallRecord)
            with f.loop(0, call.slot_count) as k:
                pair = tables + call.slots + k * 2
                passed[k] = (Pointer(bases[pair[0]], I8) + pair[1]).address
            own_scratch = Pointer(scratch, I8) + arguments.buffer_bytes
            f.call_at(
                tables + at + CallRecord._fields.index("kernel"),
                tables + call.arguments,
                begin * call.items,
                end * call.items,
                passed,
                constants,
                own_scratch,
            )
    f.finish()
