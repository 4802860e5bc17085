"""Programs of fixed sizes, which the full planner makes. A static export is one such chunk.

Where dimension 0 is only an outer loop, a dynamic export is a list of chunks of falling extents. The C function runs
each as many times as it fits into what is left, and moves the pointers on. With the chunks

    100, 64, 16, 4, 1, 0

an extent of 121 runs as 100 + 16 + 4 + 1. The problem's own extent is among them, and so runs exactly as a static
export does. A chunk must start at a block, a group and a byte of every array, so its extent is a multiple of the
*granule*, and each smaller remainder has a chunk of its own. The chunk of extent 0 runs only if the whole extent is 0.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from restride.cpu.abi import Header, memory_bytes
from restride.cpu.plan.choices import NO_CHOICES, Choices
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.planner import schedule
from restride.cpu.program import Program, assemble
from restride.exporting.resizing import Resizer
from restride.lowering import lower
from restride.problem import Problem

_MAX_GRANULE = 128  # NVIDIA's swizzled scales have blocks of this many rows.
# From this size on a chunk may use several threads. Extents then double, so that few chunks run one after another.
_THREADED_BYTES = 256 << 10
_SMALL_FACTOR = 4  # between the extents of smaller chunks, which keeps the object small


class Chunk(NamedTuple):
    extent: int
    program: Program
    unaligned: Program | None  # for a first output that does not start a cache line, if `program` needs that


class ChunkedPlan(NamedTuple):
    chunks: list[Chunk]  # largest first

    @property
    def memory_bytes(self) -> tuple[int, int]:
        """The working memory for each thread, and the working memory that is needed once."""
        programs = [program for _, *both in self.chunks for program in both if program]
        needs = [memory_bytes(Header(*program.words.data[: len(Header._fields)])) for program in programs]
        return max(thread_bytes for thread_bytes, _ in needs), max(shared_bytes for _, shared_bytes in needs)


def chunk_for(problem: Problem, machine: Machine, choices: Choices = NO_CHOICES, extent: int = 0) -> Chunk:
    passes = lower(problem)
    aligned = schedule(passes, machine, choices)
    unaligned = schedule(passes, machine, choices, aligned=False) if aligned.needs_alignment else None
    return Chunk(extent, assemble(aligned).scheduled(), assemble(unaligned).scheduled() if unaligned else None)


def chunked_plan(resizer: Resizer, machine: Machine) -> ChunkedPlan | None:
    """Return the chunks of a dynamic export, or None if dimension 0 is more than an outer loop."""
    growths = resizer.growths.values()
    if not resizer.is_separable or not all(growth.is_outermost and growth.stride >= 0 for growth in growths):
        return None
    units = [growth.unit * (2 if growth.stride * growth.layout.dtype.bits % 8 else 1) for growth in growths]
    granule = math.lcm(*units)
    if granule > _MAX_GRANULE:
        return None
    granule_bytes = sum(growth.layout.dtype.nbytes(growth.layout_at(granule).size) for growth in growths)
    extents = {*range(granule + 1), resizer.extent // granule * granule}
    granules = 1
    while granules * granule_bytes < machine.last_cache_bytes:  # Beyond that size, the planner's choices stay the same.
        granules *= 2 if granules * granule_bytes >= _THREADED_BYTES else _SMALL_FACTOR
        extents.add(granules * granule)
    largest_first = sorted(extents, reverse=True)
    return ChunkedPlan([chunk_for(resizer.problem_at(extent), machine, extent=extent) for extent in largest_first])
