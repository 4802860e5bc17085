"""Compiling the GPU's kernels with no GPU. This needs a process in which they are not interpreted."""

import types

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import restride as rs
from restride.arithmetic.constants import NO_CONSTANTS

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def compiled(problem, target):
    """The assembly of each of its kernels."""
    driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: TARGETS[target],
        )
    )
    plan = rs.plan(problem, "cuda")
    launches = plan._executable.launches(NO_CONSTANTS, [None] * len(problem.signature.arrays))
    kernels = [each.kernel.run(grid=(each.programs,), warmup=True, **each.arguments) for each in launches]
    assert all(kernel.asm["cubin" if target == "sm_90" else "hsaco"] for kernel in kernels)
    assert all(kernel.metadata.shared <= 64 << 10 for kernel in kernels)  # all that gfx942 has
    return plan.source("ptx" if target == "sm_90" else "amdgcn")
