"""The IR for a description of some code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from restride.cpu.abi import Builtins, Runner
from restride.cpu.emit.bounds import emit_check
from restride.cpu.emit.entry.dispatch import emit_entry_point
from restride.cpu.emit.function import Function
from restride.cpu.emit.instantiate import emit_instantiate
from restride.cpu.emit.launch import emit_instantiate_builtin, emit_launch
from restride.cpu.emit.map.in_place import emit_cycles, emit_repitch
from restride.cpu.emit.map.tile_kernel import emit_tile_kernel
from restride.cpu.emit.offset_table import emit_offset_table
from restride.cpu.emit.pool import emit_pool
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.range_check import emit_first_invalid, emit_range_check
from restride.cpu.emit.reduce.pipeline import emit_pipeline
from restride.cpu.emit.reduce.row_kernel import emit_row_kernel
from restride.cpu.emit.runner import emit_runner
from restride.cpu.emit.values import I64, PTR, VOID
from restride.cpu.entry_abi import EntryPoint
from restride.cpu.plan.kernels import CycleKernel, PipelineKernel, RepitchKernel, RowKernel, TileKernel
from restride.cpu.target import Target

_KERNEL_EMITTERS: dict[type, Callable[[Function, Any], None]] = {
    TileKernel: emit_tile_kernel,
    RowKernel: emit_row_kernel,
    PipelineKernel: emit_pipeline,
    CycleKernel: emit_cycles,
    RepitchKernel: emit_repitch,
}


def render(code: object, target: Target, name: str) -> str:
    module = ir.Module()
    if isinstance(code, Runner):
        emit_pool(module, target, name)
        emit_runner(module, target, name)
    elif isinstance(code, Builtins):
        emit_pool(module, target, name)
        emit_launch(Builtin(module, target, f"{name}_launch"), emit_runner(module, target, name))
        emit_instantiate_builtin(Builtin(module, target, f"{name}_instantiate"), emit_instantiate(module, target, name))
        emit_check(Builtin(module, target, f"{name}_check"))
        emit_offset_table(Builtin(module, target, f"{name}_offset_table"))
        emit_first_invalid(Function(module, target, f"{name}_first_invalid", I64, [PTR, I64, I64, I64]))
        emit_range_check(Builtin(module, target, f"{name}_range_check"), f"{name}_first_invalid")
    elif isinstance(code, EntryPoint):
        emit_entry_point(module, target, name)
    else:
        emit_kernel(module, target, name, code)
    return str(module)


def emit_kernel(module: Any, target: Target, name: str, kernel: object) -> None:
    _KERNEL_EMITTERS[type(kernel)](Function(module, target, name, VOID, [PTR, I64, I64, PTR, PTR, PTR, PTR]), kernel)
