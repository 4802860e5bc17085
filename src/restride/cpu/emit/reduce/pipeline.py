"""The kernel that calls other kernels, one after another, at each step of some loops."""

from __future__ import annotations

from restride.cpu.abi import MAX_SLOTS, CallRecord, PipelineArguments
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.runner import emit_call
from restride.cpu.emit.values import I8, PTR
from restride.cpu.plan.kernels import PipelineKernel
from restride.cpu.plan.schedule import SCRATCH


def emit_pipeline(f: Function, kernel: PipelineKernel) -> None:
    words, first, stop, operands, constants, scratch, kernels = f.arguments
    arguments = Pointer(words).record(PipelineArguments)
    loops = Pointer(words) + len(PipelineArguments._fields)
    loop_words = arguments.operands + 1
    calls = loops + arguments.loops * loop_words
    bases, specials = f.local(PTR, MAX_SLOTS), f.local(PTR, 1 - SCRATCH)
    specials[-SCRATCH] = scratch
    callees_scratch = Pointer(scratch, I8) + arguments.buffer_bytes
    with f.loop(first // arguments.shares, (stop - 1) // arguments.shares + 1) as step:
        begin, end = ((bound - step * arguments.shares).max(0).min(arguments.shares) for bound in (first, stop))
        with f.loop(0, arguments.operands) as k:
            bases[k] = Pointer(operands, PTR)[k]
        rest = f.variable(step)
        with f.loop(0, arguments.loops) as level:
            loop = loops + level * loop_words
            index = rest.value % loop[0]
            rest.value //= loop[0]
            with f.loop(0, arguments.operands) as k:
                bases[k] = (Pointer(bases[k], I8) + index * loop[k + 1]).address
        with f.loop(0, arguments.call_count) as number:
            record = calls + number * len(CallRecord._fields)
            items = record.record(CallRecord).items
            emit_call(f, record, (begin * items, end * items), bases, specials, constants, callees_scratch, kernels)
    f.finish()
