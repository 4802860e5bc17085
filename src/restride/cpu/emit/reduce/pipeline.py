"""The pipeline kernel, which calls a list of other kernels in order at each step of a loop nest.

Each step of the loops counts as `shares` work items, so that several threads can divide one step between them.
"""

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
    shares = arguments.shares
    loops = Pointer(words) + len(PipelineArguments._fields)
    words_per_loop = arguments.operands + 1  # a size, and a stride in bytes for each operand
    calls = loops + arguments.loops * words_per_loop
    bases = f.local(PTR, MAX_SLOTS)
    specials = f.local(PTR, 1 - SCRATCH)  # the addresses that the negative bases of slots stand for
    specials[-SCRATCH] = scratch
    callee_scratch = Pointer(scratch, I8) + arguments.buffer_bytes
    with f.loop(first // shares, (stop - 1) // shares + 1) as step:
        first_share = (first - step * shares).max(0).min(shares)
        stop_share = (stop - step * shares).max(0).min(shares)

        with f.loop(0, arguments.operands) as k:
            bases[k] = Pointer(operands, PTR)[k]
        quotient = f.variable(step)
        with f.loop(0, arguments.loops) as level:
            loop = loops + level * words_per_loop
            index = quotient.value % loop[0]
            quotient.value //= loop[0]
            with f.loop(0, arguments.operands) as k:
                bases[k] = (Pointer(bases[k], I8) + index * loop[k + 1]).address

        with f.loop(0, arguments.call_count) as call_number:
            record = calls + call_number * len(CallRecord._fields)
            items_per_share = record.record(CallRecord).items
            items = first_share * items_per_share, stop_share * items_per_share
            emit_call(f, record, items, bases, specials, constants, callee_scratch, kernels)
    f.finish()
