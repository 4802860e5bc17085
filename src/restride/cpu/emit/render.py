"""The IR for a description of some code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from restride.cpu.abi import Builtins, Runner
from restride.cpu.emit.function import Function
from restride.cpu.emit.guards import emit_check
from restride.cpu.emit.launch import emit_launch
from restride.cpu.emit.map.patches import emit_tile_kernel
from restride.cpu.emit.pool import emit_pool
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.records import emit_records
from restride.cpu.emit.reduce.bands import emit_row_kernel
from restride.cpu.emit.reduce.pipeline import emit_pipeline
from restride.cpu.emit.runner import emit_runner
from restride.cpu.emit.screen import emit_screen
from restride.cpu.emit.values import I64, PTR, VOID
from restride.cpu.plan.kernels import PipelineKernel, RowKernel, TileKernel
from restride.cpu.target import Target

_KERNEL_EMITTERS: dict[type, Callable[[Function, Any], None]] = {
    TileKernel: emit_tile_kernel,
    RowKernel: emit_row_kernel,
    PipelineKernel: emit_pipeline,
}


def render(code: object, target: Target, name: str) -> str:
    module = ir.Module()
    if isinstance(code, Runner):
        emit_pool(module, target, name)
        emit_runner(module, target, name)
    elif isinstance(code, Builtins):
        emit_pool(module, target, name)
        emit_launch(Builtin(module, target, f"{name}_launch"), emit_runner(module, target, name))
        emit_check(Builtin(module, target, f"{name}_check"))
        emit_records(Builtin(module, target, f"{name}_records"))
        emit_screen(Builtin(module, target, f"{name}_screen"))
    else:
        _KERNEL_EMITTERS[type(code)](Function(module, target, name, VOID, [PTR, I64, I64, PTR, PTR, PTR, PTR]), code)
    return str(module)
