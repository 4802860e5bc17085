"""Programs: a schedule as the words that the runner reads. `cpu.abi` has the format."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.cpu import compiler, index_rules, tables
from restride.cpu.abi import MAX_SLOTS, WORD_BYTES, CallRecord, Header, Phase, PipelineArguments, packed
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.reduce.scratch import scratch_of
from restride.cpu.plan.schedule import Call, Pipeline, RowStep, Schedule, TileStep
from restride.cpu.target import Target


class Program(NamedTuple):
    """Self-contained data, with no address in it. Its words end where the table of its kernels' addresses starts."""

    words: bytes
    kernels: list[Hashable]

    def linked(self, target: Target) -> bytes:
        """Return the program as this process runs it, compiling any kernel that is new."""
        return self.words + packed([compiler.address_of(kernel, target) for kernel in self.kernels])


def assemble(schedule: Schedule) -> Program:
    assembler = _Assembler()
    position = len(Header._fields) + len(schedule.phases) * len(Phase._fields)
    phases, bodies = [], []
    for calls in schedule.phases:
        works = [step.work for step, _ in calls]
        items = sum(work.items for work in works)
        starts_slowly = not any(isinstance(step, TileStep) for step, _ in calls)
        phases.append(Phase(position, len(calls), items, sum(map(math.prod, works)), starts_slowly))
        bodies.append(assembler.calls(calls, shares=1))
        position += len(bodies[-1]) // WORD_BYTES
    index_rule = index_rules.rule_of(schedule.indirect) if schedule.indirect else b""
    header = Header(
        phases=len(phases),
        cost=sum(phase.cost for phase in phases),
        scratch_bytes=ceil_div(max(map(scratch_bytes, schedule.steps), default=0), LINE) * LINE,
        temporary_bytes=schedule.temporary_bytes,
        misalignment=LINE - 1 if schedule.needs_alignment else 0,
        index_rule=position if index_rule else 0,
        table_bytes=index_rules.table_bytes(schedule.indirect) if schedule.indirect else 0,
        kernels=position + len(index_rule) // WORD_BYTES,
    )
    head = packed([*header, *[word for phase in phases for word in phase]])
    return Program(b"".join([head, *bodies, index_rule]), list(assembler.kernels))


class _Assembler:
    def __init__(self) -> None:
        self.kernels: dict[Hashable, int] = {}

    def calls(self, calls: Sequence[Call], shares: int) -> bytes:
        """Return a list of calls, each of whose items is divided into so many shares by the caller."""
        records: list[int] = []
        bodies = []
        position = len(calls) * len(CallRecord._fields)
        for step, slots in calls:
            if len(slots) > MAX_SLOTS:
                raise ValueError(f"A pass has at most {MAX_SLOTS} operands on the CPU, and this has {len(slots)}.")
            kernel = self.kernels.setdefault(step.kernel, len(self.kernels))
            records += CallRecord(kernel, position - len(records), len(slots), step.work.items // shares)
            bodies.append(packed([word for slot in slots for word in slot]) + self._arguments(step, len(slots)))
            position += len(bodies[-1]) // WORD_BYTES
        return b"".join([packed(records), *bodies])

    def _arguments(self, step: TileStep | RowStep | Pipeline, operands: int) -> bytes:
        if isinstance(step, TileStep):
            return tables.arguments_of(step)
        if isinstance(step, RowStep):
            return packed([*step.sizes, *[word for addressing in step.addressings for word in addressing]])
        head = PipelineArguments(operands, len(step.outer), len(step.calls), step.shares, step.buffer_bytes)
        loops = [word for loop in step.outer for word in (loop.size, *loop.strides)]
        return packed([*head, *loops]) + self.calls(step.calls, step.shares)


def scratch_bytes(step: TileStep | RowStep | Pipeline) -> int:
    if isinstance(step, Pipeline):
        return step.buffer_bytes + max(scratch_bytes(call.step) for call in step.calls)
    return scratch_of(step) if isinstance(step, RowStep) else tables.scratch_bytes(step)
