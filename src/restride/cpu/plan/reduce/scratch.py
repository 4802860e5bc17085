"""The layout of a row kernel's scratch memory.

The memory starts with *lists*, each of which has room for one vector per column of a batch. The element values that
are kept from one stage to the next follow the lists.
"""

from __future__ import annotations

from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import RowStep
from restride.ir.expr import Expr

MAX_COLUMNS = 96  # of a batch. With a fixed limit the lists lie a constant distance apart, and take no registers.
LIST_BYTES = (MAX_COLUMNS + 1) * LINE  # One vector is spare, since a list is read by whole vectors from any row.
LISTS_PER_REDUCTION = 3  # one in the working type, and two for the same values in f64


def lists_of(kernel: RowKernel) -> int:
    held = sum(lists_for(node, kernel) for stage in kernel.stages for node in stage.held)
    return held + LISTS_PER_REDUCTION * len(kernel.body.reductions)


def lists_for(held: Expr, kernel: RowKernel) -> int:
    """Return the number of lists that a group value takes. A 64-bit value in an f32 kernel has one for each half."""
    return 2 if held.dtype.bits > kernel.working.bits else 1


def kept_by(kernel: RowKernel) -> int:
    """Return how many vectors the stages keep for each vector of a batch."""
    return sum(len(stage.kept) for stage in kernel.stages)


def scratch_of(step: RowStep) -> int:
    """Return the bytes of scratch memory that a step needs."""
    kernel = step.kernel
    elements = step.batch_rows * step.positions * step.sizes.run
    return lists_of(kernel) * LIST_BYTES + kept_by(kernel) * elements * kernel.working.itemsize
