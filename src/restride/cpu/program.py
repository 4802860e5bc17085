"""A schedule in the form that the launcher runs: compiled kernels, and one string of their arguments."""

from __future__ import annotations

import functools

from restride.blocks import ceil_div
from restride.cpu import compiler, pipelines, pool, tables
from restride.cpu.abi import WORD_BYTES, Guard, Header, Stage, packed
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import Pipeline, Schedule
from restride.cpu.target import Target
from restride.problem import Problem

_TASK_COST = 32 << 10  # enough to hide the cost of taking a task, and little enough to wait for
_COST_UNDER_GIL = 64 << 10  # less work than this takes a microsecond or two, which no other thread could use


def assemble(problem: Problem, schedule: Schedule, target: Target) -> bytes:
    steps, threads, signature = schedule.steps, schedule.threads, problem.signature
    outputs, arrays, words = signature.outputs.values(), signature.arrays, list[int]()
    for layout in arrays.values():
        may_be = [1 << k for k, each in enumerate(outputs) if layout._coincides(each)] if problem.works_in_place else ()
        words += (*layout._extent, sum(may_be))
    at = len(Header._fields) + len(arrays) * len(Guard._fields) + len(steps) * len(Stage._fields)
    bodies, tasks, scratch = list[bytes](), 0, 0
    for step in steps:
        per_task = step.patches if threads == 1 else max(1, _TASK_COST // step.patch_cost)
        words += Stage(compiler.address_of(step.kernel, target), at, tasks, step.patches, per_task)
        if isinstance(step, Pipeline):
            bodies.append(pipelines.arguments_of(step, functools.partial(compiler.address_of, target=target)))
            scratch = max(scratch, pipelines.scratch_bytes(step))
        else:
            bodies.append(tables.arguments_of(step))
            scratch = max(scratch, tables.scratch_bytes(step))
        at, tasks = at + len(bodies[-1]) // WORD_BYTES, tasks + ceil_div(step.patches, per_task)
    header = Header(
        pool=pool.address(),
        outputs=len(outputs),
        arrays=len(arrays),
        stages=len(steps),
        tasks=tasks,
        threads=threads,
        scratch_bytes=ceil_div(scratch, LINE) * LINE,
        releases_gil=int(threads > 1 or schedule.cost > _COST_UNDER_GIL),
        misalignment=(LINE - 1) * schedule.needs_alignment,
    )
    return b"".join([packed([*header, *words]), *bodies])
