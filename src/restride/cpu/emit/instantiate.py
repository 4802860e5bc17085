"""The code that fills in a template, and schedules the nests of its program. `cpu.templates` has the format.

    i64 instantiate(i64 *template, i64 *inputs, Instance *instance)

Like the runner, it needs only libc. It answers `DONE`, `DECLINED` if a guard fails, `OUT_OF_MEMORY` or `UNLINKED`.
"""

from __future__ import annotations

from typing import Any

from restride.cpu.abi import (
    DECLINED,
    DONE,
    NO_PROGRAM,
    OPERATIONS,
    OUT_OF_MEMORY,
    UNLINKED,
    WORD_BYTES,
    CallRecord,
    Header,
    Instance,
    Instruction,
    KernelSetHeader,
    MemberRecord,
    Nest,
    TemplateHeader,
)
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.scheduler import emit_scheduler, max_words
from restride.cpu.emit.values import I64, PTR, VOID, Value
from restride.cpu.target import Target

STACK_WORDS = 6 << 10  # that a caller should offer for an instance: enough for all but the largest

_LARGEST_PRODUCT = 2.0**62


def emit_instantiate(module: Any, target: Target, name: str) -> str:
    """Emit `instantiate` and the functions that it calls, and return its name."""
    emit_scheduler(Function(module, target, f"{name}_schedule", I64, [PTR, PTR, I64]))
    _emit_reserve(Function(module, target, f"{name}_reserve", I64, [PTR, I64]))
    _emit_instantiate(Function(module, target, f"{name}_instantiate_words", I64, [PTR, PTR, PTR]), name)
    return f"{name}_instantiate_words"


def new_instance(f: Function, *, links: bool) -> Pointer:
    """Return an empty `Instance` on the stack. `free_instance` must follow."""
    instance = f.local(I64, len(Instance._fields))
    memory = f.local(I64, STACK_WORDS).as_integer()
    fields = Instance[Value | int](memory, STACK_WORDS, length=0, allocated=0, links=int(links), kernel_set=0, choice=0)
    instance.write(fields)
    return instance


def free_instance(f: Function, instance: Pointer) -> None:
    allocated = instance.record(Instance).allocated
    with f.when(allocated.differs(0)):
        f.call("free", VOID, allocated.cast("inttoptr", PTR))


def words_of(instance: Pointer) -> Pointer:
    return Pointer(instance.to(PTR)[Instance._fields.index("words")])


def _emit_reserve(f: Function) -> None:
    """Emit `reserve(instance, words)`, which makes room for so many more words, and answers 0 if it cannot."""
    instance, wanted = Pointer(f.arguments[0]), f.arguments[1]
    old = instance.record(Instance)
    capacity = 2 * (old.length + wanted)
    memory = Pointer(f.call("malloc", PTR, capacity * WORD_BYTES))
    with f.when(memory.as_integer().differs(0)):
        f.copy_words(memory, words_of(instance), old.length)
        free_instance(f, instance)
        instance[Instance._fields.index("words")] = memory.as_integer()
        instance[Instance._fields.index("allocated")] = memory.as_integer()
        instance[Instance._fields.index("capacity")] = capacity
    f.finish(memory.as_integer())


def _emit_instantiate(f: Function, name: str) -> None:
    template, inputs, instance = map(Pointer, f.arguments)
    header = template.record(TemplateHeader)
    length = instance + Instance._fields.index("length")

    def reserve(words: Value) -> None:
        with f.when(length[0] + words > instance.record(Instance).capacity):  # noqa: SIM117
            with f.when(f.call(f"{name}_reserve", I64, instance, words).equals(0)):
                f.finish(f.constant(OUT_OF_MEMORY))

    length[0] = 0
    reserve(header.length + header.inputs + header.constants + header.instructions)
    registers = words_of(instance) + header.length
    constants = template + len(TemplateHeader._fields)
    instructions = constants + header.constants
    holes = instructions + header.instructions * len(Instruction._fields)
    f.copy_words(registers, inputs, header.inputs)
    f.copy_words(registers + header.inputs, constants, header.constants)
    results = registers + header.inputs + header.constants
    with f.loop(0, header.instructions) as k:
        results[k] = _evaluated(f, (instructions + k * len(Instruction._fields)).record(Instruction), registers)
    words = words_of(instance)
    f.copy_words(words, holes + 2 * header.holes, header.length)
    with f.loop(0, 2 * header.holes, 2) as k:
        words[holes[k]] = registers[holes[k + 1]]
    length[0] = header.length
    with f.when(header.program.equals(NO_PROGRAM)):
        f.finish(f.constant(DONE))

    position = f.variable((words + header.program).record(Header).nests)
    with f.forever() as leave_if:
        leave_if(position.value.equals(0))
        kernel_set = _kernel_entry(words_of(instance) + header.program, position.value).to(PTR)[0]
        reserve(max_words(Pointer(kernel_set).record(KernelSetHeader).operands))
        program = words_of(instance) + header.program
        end = f.call(f"{name}_schedule", I64, program, program + position.value, length[0] - header.program)
        length[0] = end + header.program
        nest = (program + position.value).record(Nest)
        has_items = (program + nest.call).record(CallRecord).items > 0
        with f.when(has_items & instance.record(Instance).links.differs(0)):
            _link(f, instance, Pointer(kernel_set), nest.choice, _kernel_entry(program, position.value))
        position.value = nest.next
    f.finish(f.constant(DONE))


def _kernel_entry(program: Pointer, nest: Value) -> Pointer:
    entry: Pointer = program + program.record(Header).kernels + (program + nest).record(Nest).kernel
    return entry


def _link(f: Function, instance: Pointer, kernel_set: Pointer, choice: Value, entry: Pointer) -> None:
    """Put the chosen kernel's address in place of its kernel set's."""
    member_words = len(MemberRecord._fields) + 2 * kernel_set.record(KernelSetHeader).operands
    address = kernel_set[len(KernelSetHeader._fields) + (choice >> 1) * member_words + (choice & 1)]
    with f.when(address.equals(0)):
        instance[Instance._fields.index("kernel_set")] = kernel_set.as_integer()
        instance[Instance._fields.index("choice")] = choice
        f.finish(f.constant(UNLINKED))
    entry[0] = address


def _evaluated(f: Function, instruction: Instruction[Value], registers: Pointer) -> Value:
    """Return an instruction's result. Leave the function if that overflows, or is outside the instruction's range."""
    x, y = registers[instruction.left], registers[instruction.right]
    result = f.variable(0)

    def decline_if(condition: Value) -> None:
        with f.when(condition):
            f.finish(f.constant(DECLINED))

    for operation in f.cases(instruction.operation, OPERATIONS):
        if operation == "add":
            result.value = x + y
            decline_if((x ^ result.value) & (y ^ result.value) < 0)
        elif operation == "subtract":
            result.value = x - y
            decline_if((x ^ y) & (x ^ result.value) < 0)
        elif operation == "multiply":
            result.value = x * y
            decline_if((x.to_float(64) * y.to_float(64)).magnitude() >= _LARGEST_PRODUCT)
        elif operation in ("divide", "modulo"):
            decline_if(y < 1)
            sign = x.signed_shift(63)  # A negative number rounds down as the complement of its complement's quotient.
            quotient = (x ^ sign) // y ^ sign
            result.value = quotient if operation == "divide" else x - quotient * y
        elif operation == "differs":
            result.value = x.differs(y).resized(64)
        else:
            result.value = x.min(y) if operation == "minimum" else x.max(y)
    decline_if((result.value < instruction.low) | (result.value > instruction.high))
    return result.value
