"""A row kernel's scratch memory: its *lists*, each with room for a vector for each column, and then what it keeps."""

from __future__ import annotations

from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.schedule import RowStep

MAX_COLUMNS = 96  # of a batch. So the lists lie a constant distance apart, and take no registers.
LIST_BYTES = (MAX_COLUMNS + 1) * LINE  # one over, since a list of rows is read by whole vectors from any row
LISTS_PER_REDUCTION = 3  # one in the working type, and the same in f64


def lists_of(kernel: RowKernel) -> int:
    return sum(len(stage.held) + LISTS_PER_REDUCTION * len(stage.reductions) for stage in kernel.stages)


def kept_by(kernel: RowKernel) -> int:
    """Vectors for each vector of a batch."""
    return sum(len(stage.kept) for stage in kernel.stages)


def scratch_of(step: RowStep) -> int:
    """In bytes."""
    kernel, elements = step.kernel, step.batch_rows * step.positions * step.sizes.run
    return lists_of(kernel) * LIST_BYTES + kept_by(kernel) * elements * kernel.working.itemsize
