"""Compiling the GPU's kernels with no GPU. This needs a process in which they are not interpreted."""

from restride.gpu import compiler
from restride.gpu.target import GpuTarget
from restride.runtime.backends import executable_on

from support import machine_code


def compiled(problem, target):
    """The assembly of each of its kernels, which fit the shared memory, and which ptxas does not miscompile."""
    executable, found = executable_on(problem, target), GpuTarget.named(target)
    for kernel in (compiler.compiled(each, found) for each in executable.kernels(found)):
        assert kernel.asm["cubin" if target == "sm_90" else "hsaco"]
        assert kernel.metadata.shared <= (227 << 10 if target == "sm_90" else 64 << 10), problem
        if ptx := kernel.asm.get("ptx"):
            assert not machine_code.is_miscompiled(ptx, machine_code.instructions(ptx)), problem
    return executable.source("ptx" if target == "sm_90" else "amdgcn")
