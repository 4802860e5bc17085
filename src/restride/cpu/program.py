"""A schedule in the form that the launcher runs: compiled kernels, and one string of their arguments."""

from __future__ import annotations

import functools
import math

from restride.blocks import ceil_div
from restride.cpu import compiler, offsets, pipelines, pool, tables
from restride.cpu.abi import WORD_BYTES, Guard, Header, Stage, packed
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import Pipeline, Schedule, threads_for
from restride.cpu.target import Target
from restride.problem import IndexedProblem, Problem

_TASK_COST = 64 << 10  # enough to hide the cost of taking a task, and little enough to wait for
_STAGE_COST = 4 << 10  # that a task needs for each stage, to hide the cost of finding its share
_LONG_TASK = 16  # bands. In a task's first two turns and its last two, the stages of a row kernel do not overlap.
_COST_UNDER_GIL = 64 << 10  # less work than this takes a microsecond or two, which no other thread could use


def assemble(problem: Problem, schedule: Schedule, target: Target) -> bytes:
    steps, works, signature = schedule.steps, [step.work for step in schedule.steps], problem.signature
    threads = threads_for(works)
    outputs, arrays, words = signature.outputs.values(), signature.arrays, list[int]()
    for layout in arrays.values():
        may_be = [1 << k for k, each in enumerate(outputs) if layout._coincides(each)] if problem.works_in_place else ()
        words += (*layout._extent, sum(may_be))
    at = len(Header._fields) + len(arrays) * len(Guard._fields) + len(steps) * len(Stage._fields)
    bodies, scratch, cost = list[bytes](), 0, sum(map(math.prod, works))
    tasks = min(max(threads, cost // (_TASK_COST + _STAGE_COST * len(steps))), sum(work.patches for work in works))
    for step, (patches, _) in zip(steps, works, strict=True):
        words += Stage(compiler.address_of(step.kernel, target), at, patches)
        if isinstance(step, Pipeline):
            bodies.append(pipelines.arguments_of(step, functools.partial(compiler.address_of, target=target)))
            scratch = max(scratch, pipelines.scratch_bytes(step))
        else:
            bodies.append(tables.arguments_of(step))
            scratch = max(scratch, tables.scratch_bytes(step))
        at += len(bodies[-1]) // WORD_BYTES
    releases_gil = threads > 1 or cost > _COST_UNDER_GIL
    scratch, misalignment = ceil_div(scratch, LINE) * LINE, (LINE - 1) * schedule.needs_alignment
    is_pipelined = all(isinstance(step, Pipeline) for step in steps)
    long_tasks = ceil_div(sum(work.patches for work in works), _LONG_TASK) * is_pipelined
    counts = len(outputs), len(arrays), len(steps), tasks, long_tasks, threads
    lookup = 0, 0
    if isinstance(problem, IndexedProblem):
        bodies.append(offsets.rule_of(problem))
        lookup = at, offsets.table_bytes(problem)
    header = Header(pool.address(), *counts, scratch, releases_gil, misalignment, *lookup)
    return b"".join([packed([*header, *words]), *bodies])
