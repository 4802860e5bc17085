"""A row kernel's scratch memory: its *lists*, each with room for a vector for each column, and then what it keeps."""

from __future__ import annotations

from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import RowStep
from restride.ir.expr import Expr

MAX_COLUMNS = 96  # of a batch. So the lists lie a constant distance apart, and take no registers.
LIST_BYTES = (MAX_COLUMNS + 1) * LINE  # one over, since a list of rows is read by whole vectors from any row
LISTS_PER_REDUCTION = 3  # one in the working type, and the same in f64


def lists_of(kernel: RowKernel) -> int:
    held = sum(lists_for(node, kernel) for stage in kernel.stages for node in stage.held)
    return held + LISTS_PER_REDUCTION * len(kernel.body.reductions)


def lists_for(held: Expr, kernel: RowKernel) -> int:
    """Return the number of lists that a group value takes. A 64-bit value in an f32 kernel has one for each half."""
    return 2 if held.dtype.bits > kernel.working.bits else 1


def kept_by(kernel: RowKernel) -> int:
    """Vectors for each vector of a batch."""
    return sum(len(stage.kept) for stage in kernel.stages)


def scratch_of(step: RowStep) -> int:
    """In bytes."""
    kernel, elements = step.kernel, step.batch_rows * step.positions * step.sizes.run
    return lists_of(kernel) * LIST_BYTES + kept_by(kernel) * elements * kernel.working.itemsize
