"""Templates: words whose sizes are filled in at run time, from the extents and strides of a call's arrays.

A template is a `TemplateHeader`, its constants, its instructions, its holes, and then the words themselves. The inputs,
the constants and the instructions' results are registers, in that order. Each `Instruction` also checks its result
against a range, which is how a trace's guards are tested. Each hole is a position in the words, and a register.

The words may hold a program. Its nests are then scheduled once the holes are filled (`plan.map.kernel_sets`).
"""

from __future__ import annotations

from collections.abc import Sequence

from restride.cpu.abi import NO_PROGRAM, OPERATIONS, Instruction, TemplateHeader, packed
from restride.cpu.builtins import builtin
from restride.cpu.words import Words
from restride.symbolic import INFINITY, SymInt, Trace

_ANY_VALUE = -INFINITY, INFINITY - 1


def template_of(words: Words, trace: Trace, program: int = NO_PROGRAM) -> bytes:
    """Return the template that computes the words for any inputs that pass the trace's guards.

    `program` is the position of a program among the words.
    """
    needed = _needed(trace, list(words.holes.values()))
    computed = [node for node in needed if node.op != "input"]
    constants = [x for node in computed for x in node.operands if not isinstance(x, SymInt)]
    constants += [value for node in needed for value in _excluded_words(node)]
    constant_registers = {value: len(trace.inputs) + k for k, value in enumerate(dict.fromkeys([0, *constants]))}
    registers = {id(node): k for k, node in enumerate(trace.inputs)}

    def register(operand: SymInt | int) -> int:
        return registers[id(operand)] if isinstance(operand, SymInt) else constant_registers[operand]

    instructions: list[Instruction[int]] = []
    for node in needed:
        bounds = _checked_range(node)
        if node.op != "input":
            left, right = map(register, node.operands)
            instructions.append(Instruction(OPERATIONS.index(node.op), left, right, *bounds))
            registers[id(node)] = len(trace.inputs) + len(constant_registers) + len(instructions) - 1
        elif node.is_guarded:
            instructions.append(Instruction(OPERATIONS.index("add"), register(node), register(0), *bounds))
        for value in _excluded_words(node):
            instructions.append(Instruction(OPERATIONS.index("differs"), register(node), register(value), 1, 1))

    holes = [word for position, node in words.holes.items() for word in (position, register(node))]
    header = TemplateHeader(
        inputs=len(trace.inputs),
        constants=len(constant_registers),
        instructions=len(instructions),
        holes=len(words.holes),
        program=program,
        length=len(words),
    )
    code = [word for instruction in instructions for word in instruction]
    return packed([*header, *constant_registers, *code, *holes]) + words.data.tobytes()


def instantiate(template: bytes, inputs: Sequence[int]) -> bytes | None:
    """Return a template's words for these inputs, or None if they fail a guard. No kernel is compiled or linked."""
    words: bytes = builtin("instantiate")(template, packed(inputs))
    return words or None


def _excluded_words(node: SymInt) -> list[int]:
    """Return the values that a node must not have, but for any that its range or the size of a word rules out."""
    low, high = _checked_range(node)
    return sorted(value for value in node.excluded if low <= value <= high)


def _checked_range(node: SymInt) -> tuple[int, int]:
    return (max(node.low, _ANY_VALUE[0]), min(node.high, _ANY_VALUE[1])) if node.is_guarded else _ANY_VALUE


def _needed(trace: Trace, results: list[SymInt]) -> list[SymInt]:
    """Return the nodes that the results and the guards depend on, in the trace's order."""
    is_needed = {id(node) for node in results} | {id(node) for node in trace.nodes if node.is_guarded}
    for node in reversed(trace.nodes):
        if id(node) in is_needed:
            is_needed.update(map(id, node.operands))
    return [node for node in trace.nodes if id(node) in is_needed]
