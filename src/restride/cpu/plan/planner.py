"""From passes to a schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence

from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.indirect import plan_indirect
from restride.cpu.plan.map.planner import plan_map
from restride.cpu.plan.reduce.planner import Planned, plan_groups
from restride.cpu.plan.schedule import Schedule
from restride.ir import splitting
from restride.ir.passes import NO_MEMORY, Pass, Temporaries
from restride.symbolic import is_tracing, minimum


def schedule(passes: Sequence[Pass], machine: Machine, choices: Choices, *, aligned: bool = True) -> Schedule:
    """`aligned` says whether the address of the first output starts a cache line."""
    temporaries = Temporaries(passes)
    if is_tracing():  # The run-time scheduler's tiles overlap, so they cannot update their output.
        passes = [part for each in passes for part in splitting.out_of_place(each, temporaries)]
    planned: list[Planned] = []
    for together in _independent_runs(passes):
        caches = CachePlanner(machine, choices, sum(_traffic(passes[k]) for k in together), aligned)
        for each in (passes[k] for k in together):
            if each.indirect:
                planned.append((each, plan_indirect(each, machine, choices, aligned=aligned)))
            elif each.group_shape is None:
                planned.append((each, plan_map(each, caches)))
            else:
                planned += plan_groups(each, caches, temporaries)
    runs = _independent_runs([each for each, _ in planned])
    phases = [tuple([call for k in together for call in planned[k][1]]) for together in runs]
    indirect = [each for each in passes if each.indirect]
    assert len(indirect) <= 1, "A program has one table of offsets."
    return Schedule(tuple(filter(None, phases)), temporaries.nbytes, indirect[0] if indirect else None)


def _independent_runs(passes: Sequence[Pass]) -> list[list[int]]:
    """Group neighbouring passes of which none reads an array that another writes."""
    runs: list[list[int]] = []
    reads: set[int] = set()
    writes: set[int] = set()
    for k, each in enumerate(passes):
        if not runs or each.reads & writes or each.writes & reads:
            runs.append([])
            reads, writes = set(), set()
        runs[-1].append(k)
        reads |= each.reads
        writes |= each.writes
    return runs


def _traffic(planned: Pass) -> int:
    """Return the bytes that a pass reads and writes."""
    nbytes = 0
    for operand in {id(operand): operand for operand in planned.operands.values()}.values():
        layout = operand.layout
        if operand.array != NO_MEMORY:
            slots = minimum(math.prod(layout.padded_shape), layout.span) if planned.stores else layout.padding_size
            nbytes += layout.dtype.nbytes(slots)
    return nbytes
