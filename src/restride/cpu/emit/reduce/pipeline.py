"""The kernel that runs other kernels, one after another, on each patch."""

from __future__ import annotations

from restride.cpu.abi import MAX_OPERANDS, CallRecord, PipelineArguments
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.reorder.patches import locate
from restride.cpu.emit.values import I8, PTR, Value
from restride.cpu.plan.kernels import PipelineKernel
from restride.cpu.plan.schedule import NEXT, SCRATCH


def emit_pipeline(f: Function, kernel: PipelineKernel) -> None:
    words, first, stop, slots, constants, scratch = f.arguments
    tables = Pointer(words)
    arguments = tables.record(PipelineArguments)
    bases, passed = f.local(PTR, NEXT + SCRATCH), f.local(PTR, MAX_OPERANDS)
    bases[SCRATCH] = scratch

    def aim_next_at(patch: Value) -> None:
        for slot, offset in enumerate(locate(f, tables, arguments.outer, arguments.origins, patch, SCRATCH)):
            bases[NEXT + slot] = (Pointer(Pointer(slots, PTR)[slot], I8) + offset).address

    aim_next_at(first)
    with f.loop(first, stop) as patch:
        for slot in range(SCRATCH):
            bases[slot] = bases[NEXT + slot]
        aim_next_at((patch + 1).min(arguments.patches - 1))
        with f.loop(arguments.calls, arguments.end, len(CallRecord._fields)) as at:
            call = (tables + at).record(CallRecord)
            with f.loop(0, call.slot_count) as k:
                pair = tables + call.slots + k * 2
                passed[k] = (Pointer(bases[pair[0]], I8) + pair[1]).address
            own_scratch = Pointer(scratch, I8) + arguments.buffer_bytes
            f.call_at(
                tables + at + CallRecord._fields.index("kernel"),
                tables + call.arguments,
                0,
                call.items,
                passed,
                constants,
                own_scratch,
            )
    f.finish()
