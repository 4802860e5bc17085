"""An export's programs, templates and kernel sets as read-only data, with the kernels that they name.

The only addresses in the data are those of kernels and of other data. The loader fills them in, and nothing writes to
them afterwards.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from llvmlite import ir

from restride.cpu import kernel_sets
from restride.cpu.abi import WORD_BYTES
from restride.cpu.emit.render import emit_kernel
from restride.cpu.emit.values import I64
from restride.cpu.plan.kernels import KernelSet
from restride.cpu.program import Program
from restride.cpu.target import Target
from restride.exporting.coverage import TemplatePlan, TracedProgram

Symbol = Any  # a function or a variable of the module


class DataEmitter:
    def __init__(self, module: Any, target: Target, prefix: str) -> None:
        self._module = module
        self._target = target
        self._prefix = prefix
        self._kernels: dict[Hashable, Symbol] = {}

    def words(self, role: str, words: Sequence[int | Symbol]) -> Symbol:
        """Emit an array of words, of which a symbol stands for its address."""
        elements = [
            I64(int(word)) if isinstance(word, int) else ir.FormattedConstant(I64, _address_text(word))
            for word in words
        ]
        array_type = ir.ArrayType(I64, len(elements))
        variable = ir.GlobalVariable(self._module, array_type, self._module.get_unique_name(f"{self._prefix}_{role}"))
        variable.initializer = ir.Constant(array_type, elements)
        variable.global_constant = True
        variable.linkage = "internal"
        variable.align = WORD_BYTES
        return variable

    def program(self, program: Program) -> Symbol:
        words = list(program.words.data)
        words[program.table : program.table + len(program.kernels)] = map(self._kernel, program.kernels)
        return self.words("program", words)

    def templates(self, plan: TemplatePlan) -> list[Symbol]:
        records = {kernel_set: self._kernel_set(kernel_set, choices) for kernel_set, choices in plan.choices.items()}
        return [self._template(traced, records) for traced in plan.templates]

    def _template(self, traced: TracedProgram, records: dict[KernelSet, Symbol]) -> Symbol:
        words = list(memoryview(traced.template).cast("q"))
        table = len(words) - traced.header.length + traced.program.table
        for position, kernel in enumerate(traced.program.kernels, table):
            words[position] = records[kernel] if isinstance(kernel, KernelSet) else self._kernel(kernel)
        return self.words("template", words)

    def _kernel_set(self, kernel_set: KernelSet, choices: set[int]) -> Symbol:
        words = kernel_sets.words_of(kernel_set)
        for choice in sorted(choices):
            words[kernel_sets.position_of(kernel_set, choice)] = self._kernel(kernel_sets.kernel_of(kernel_set, choice))
        return self.words("kernel_set", words)

    def _kernel(self, kernel: Hashable) -> Symbol:
        if kernel not in self._kernels:
            name = f"{self._prefix}_kernel{len(self._kernels)}"
            emit_kernel(self._module, self._target, name, kernel)
            self._kernels[kernel] = self._module.globals[name]
        return self._kernels[kernel]


def _address_text(symbol: Symbol) -> str:
    return f"ptrtoint (ptr {symbol.get_reference()} to i64)"
