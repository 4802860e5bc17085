"""Functions, control flow and memory access in the emitted code. Only this module uses basic blocks and phi nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from llvmlite import ir

from restride.cpu.emit.values import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Type,
    Value,
    call,
    constant,
    constants,
    mangled,
    undefined,
    vector,
)
from restride.cpu.target import Target

Record = TypeVar("Record")
Label = TypeVar("Label")


class Pointer:
    """A typed address. As in C, addition and indexing count elements of that type."""

    def __init__(self, address: Value, element: Type = I64) -> None:
        self.address = address
        self.element = element
        self._builder = address.builder

    def to(self, element: Type) -> Pointer:
        """Return the same address, with another element type."""
        return Pointer(self.address, element)

    def __add__(self, count: Value | int) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        steps = I64(count) if isinstance(count, int) else count.ir
        moved = self._builder.gep(self.address.ir, [steps], source_etype=self.element)
        return Pointer(Value(self._builder, moved), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return Value(self._builder, self._builder.load((self + index).address.ir, align=1, typ=self.element))

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        (self + index).store(self._value(value))

    def _value(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self._builder, constant(self.element, value))

    def load(self, lanes: int) -> Value:
        """Load a vector from an address with any alignment."""
        return self.to(vector(self.element, lanes))[0]

    def store(self, value: Value, *, non_temporal_alignment: int = 0) -> None:
        """Store a value at any alignment. Given an alignment, emit a non-temporal store that assumes it."""
        store = self._builder.store(value.ir, self.address.ir, align=non_temporal_alignment or 1)
        if non_temporal_alignment:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def load_first(self, count: int, lanes: int) -> Value:
        """Load a vector, reading only its first `count` lanes from memory."""
        return self.load_masked(constants(self._builder, [k < count for k in range(lanes)], I1))

    def load_masked(self, mask: Value) -> Value:
        """Load the lanes in which the mask is true. The memory of the other lanes need not exist."""
        of = vector(self.element, mask.lanes)
        arguments = self.address, Value(self._builder, I32(1)), mask, undefined(self._builder, of)
        return call(self._builder, f"llvm.masked.load.{mangled(of)}.p0", of, *arguments)

    def store_masked(self, value: Value, mask: Value) -> None:
        """Store the lanes in which the mask is true. The memory of the other lanes is untouched, and need not exist."""
        alignment = Value(self._builder, I32(1))
        call(self._builder, f"llvm.masked.store.{mangled(value.type)}.p0", VOID, value, self.address, alignment, mask)

    def record(self, layout: Callable[..., Record]) -> Record:
        """Load every field of a NamedTuple that is stored here. LLVM drops the loads that are not used."""
        return layout(*[self[field] for field in range(len(layout._fields))])  # type: ignore[attr-defined]

    def write(self, record: Sequence[Value | int]) -> None:
        """Store the fields of a record here."""
        for field, value in enumerate(record):
            self[field] = value

    def prefetch(self, level: int = 2) -> None:
        """Prefetch this address's line into the cache of this level. A prefetch never faults."""
        for_reading = Value(self._builder, I32(0))
        locality = Value(self._builder, I32(4 - level))
        data_cache = Value(self._builder, I32(1))
        call(self._builder, "llvm.prefetch.p0", VOID, self.address, for_reading, locality, data_cache)

    @staticmethod
    def at(address: Value, element: Type = I64) -> Pointer:
        """Return the pointer whose address is a word."""
        return Pointer(address.cast("inttoptr", PTR), element)

    def as_integer(self) -> Value:
        return self.address.cast("ptrtoint", I64)

    def atomic_load(self) -> Value:
        return Value(self._builder, self._builder.load_atomic(self.address.ir, "acquire", 8, typ=self.element))

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """Atomically apply an operation such as `add`, `and` or `xchg`, and return the old value."""
        value = self._value(operand)
        return Value(self._builder, self._builder.atomic_rmw(operation, self.address.ir, value.ir, "seq_cst"))

    def exchange_if(self, expected: Value | int, new: Value | int) -> Value:
        """Compare and swap, and return whether the swap happened."""
        operands = self._value(expected).ir, self._value(new).ir
        result = self._builder.cmpxchg(self.address.ir, *operands, "seq_cst", "seq_cst")
        return Value(self._builder, self._builder.extract_value(result, 1))


class Variable:
    """A mutable value, such as one that is carried around a loop. LLVM promotes its stack slot to a register."""

    def __init__(self, slot: Pointer) -> None:
        self._slot = slot

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._slot[0] = value


class Function:
    """A function that is being emitted into a module. Its `with` statements emit control flow around their bodies."""

    def __init__(self, module: Any, target: Target, name: str, returns: Type, parameters: Sequence[Type]) -> None:
        self.target = target
        self.ir = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self.ir.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.ir.append_basic_block())
        self.arguments = [Value(self.builder, argument) for argument in self.ir.args]
        self._pinned: dict[tuple[float, str], Value] = {}

    def constant(self, number: float, of: Type = I64) -> Value:
        return Value(self.builder, constant(of, number))

    @property
    def null(self) -> Value:
        return Value(self.builder, ir.Constant(PTR, None))

    def constants(self, numbers: Sequence[float], element: Type) -> Value:
        return constants(self.builder, numbers, element)

    def pinned_constant(self, number: float, of: Type) -> Value:
        """Return a float constant that stays in a register. LLVM might reload an ordinary constant at each use.

        It is hidden from LLVM by adding the low bit of the function's first argument, which is an aligned address.
        """
        key = number, str(of)
        if key not in self._pinned:
            with self.builder.goto_block(self.ir.entry_basic_block):
                bits = self.constant(number, of).as_bits()
                opaque_zero = (Pointer(self.arguments[0]).as_integer() & 1).resized(bits.bits)
                self._pinned[key] = (bits + opaque_zero).viewed(of.element)
        return self._pinned[key]

    def _value(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def local(self, element: Type, count: int = 1) -> Pointer:
        """Allocate elements on the stack, once for the whole function."""
        with self.builder.goto_block(self.ir.entry_basic_block):
            self.builder.position_at_start(self.ir.entry_basic_block)
            slot = self.builder.alloca(element if count == 1 else ir.ArrayType(element, count))
        slot.type = PTR
        return Pointer(Value(self.builder, slot), element)

    def variable(self, initial: Value | int) -> Variable:
        variable = Variable(self.local(self._value(initial).type))
        variable.value = self._value(initial)
        return variable

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)`. The step must be positive."""
        start = self._value(start)
        stop = self._value(stop)
        before = self.builder.block
        body = self.ir.append_basic_block()
        done = self.ir.append_basic_block()
        self.builder.cbranch((start < stop).ir, body, done)
        self.builder.position_at_end(body)
        index = Value(self.builder, self.builder.phi(I64))
        index.ir.add_incoming(start.ir, before)
        yield index
        next_index = index + step
        index.ir.add_incoming(next_index.ir, self.builder.block)  # An inner loop may have moved on from `body`.
        self.builder.cbranch((next_index < stop).ir, body, done)
        self.builder.position_at_end(done)

    @contextmanager
    def each(self, items: Pointer, layout: Callable[..., Record]) -> Iterator[Record]:
        """Loop over a list of records, which starts with their count."""
        with self.loop(0, items[0]) as index:
            yield (items + 1 + index * len(layout._fields)).record(layout)  # type: ignore[attr-defined]

    def unrolled(self, start: Value | int, stop: Value, times: int) -> Iterator[Value]:
        """Emit an unrolled loop and its remainder loop. Use this in a `for` statement, which repeats the body."""
        remainder_start = start
        if times > 1:
            remainder_start = stop - (stop - start).max(0) % times
            with self.loop(start, remainder_start, times) as first:
                yield from (first + k for k in range(times))
        with self.loop(remainder_start, stop) as index:
            yield index

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Emit `while True`, and yield a function that breaks out of the loop if a condition holds."""
        body = self.ir.append_basic_block()
        done = self.ir.append_basic_block()

        def leave_if(condition: Value) -> None:
            with self.when(condition):
                self.builder.branch(done)

        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield leave_if
        self.builder.branch(body)
        self.builder.position_at_end(done)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emit `if condition`."""
        then = self.ir.append_basic_block()
        done = self.ir.append_basic_block()
        self.builder.cbranch(condition.ir, then, done)
        self.builder.position_at_end(then)
        yield
        if not self.builder.block.is_terminated:
            self.builder.branch(done)
        self.builder.position_at_end(done)

    @contextmanager
    def alternatives(self) -> Iterator[Callable[[Value], AbstractContextManager[None]]]:
        """`if`, `elif` and `else`. Yields a function like `when`, whose body goes on after the whole `with` block."""
        done = self.ir.append_basic_block()

        @contextmanager
        def case(condition: Value) -> Iterator[None]:
            with self.when(condition):
                yield
                self.builder.branch(done)

        yield case
        self.builder.branch(done)
        self.builder.position_at_end(done)

    def cases(self, number: Value, labels: Sequence[Label]) -> Iterator[Label]:
        """Emit the body of a `for` statement once for each label, to run if `number` is that label's position."""
        blocks = [self.ir.append_basic_block() for _ in labels]
        done = self.ir.append_basic_block()
        switch = self.builder.switch(number.ir, done)
        for position, (label, block) in enumerate(zip(labels, blocks, strict=True)):
            switch.add_case(I64(position), block)
            self.builder.position_at_end(block)
            yield label
            if not self.builder.block.is_terminated:
                self.builder.branch(done)
        self.builder.position_at_end(done)

    def either(self, usually: Value, then: Callable[[], Value | None], otherwise: Callable[[], Value | None]) -> Any:
        """Emit an if-else whose second branch is unlikely. If the branches return values, return the chosen value."""
        blocks = [self.ir.append_basic_block() for _ in range(2)]
        done = self.ir.append_basic_block()
        self.builder.cbranch(usually.ir, *blocks).set_weights([100, 1])
        results = []
        for block, emit in zip(blocks, (then, otherwise), strict=True):
            self.builder.position_at_end(block)
            results.append((emit(), self.builder.block))
            self.builder.branch(done)
        self.builder.position_at_end(done)
        first_result, _ = results[0]
        if first_result is None:
            return None
        merged = self.builder.phi(first_result.type)
        for value, block in results:
            merged.add_incoming(cast(Value, value).ir, block)
        return Value(self.builder, merged)

    def call(self, name: str, returns: Type, *arguments: Value | Pointer | int) -> Value:
        """Call a function of this module, an intrinsic, or one of `compiler.IMPORTS`."""
        return call(self.builder, name, returns, *self._arguments(arguments))

    def call_at(self, where: Pointer, *arguments: Value | Pointer | int, returns: Type = VOID) -> Value:
        """Call the function whose address is stored at `where`."""
        values = self._arguments(arguments)
        signature = ir.FunctionType(returns, [value.type for value in values])
        callee = where.to(signature.as_pointer())[0]
        return Value(self.builder, self.builder.call(callee.ir, [value.ir for value in values]))

    def call_address(self, address: Value, *arguments: Value | Pointer | int, returns: Type = VOID) -> Value:
        """Call the function whose address is a word."""
        where = self.local(I64)
        where[0] = address
        return self.call_at(where, *arguments, returns=returns)

    def _arguments(self, arguments: Sequence[Value | Pointer | int]) -> list[Value]:
        return [value.address if isinstance(value, Pointer) else self._value(value) for value in arguments]

    def address_of(self, name: str) -> Value:
        """Return the address of a function that this module already has."""
        return Value(self.builder, self.ir.module.globals[name]).cast("ptrtoint", I64).cast("inttoptr", PTR)

    def copy_bytes(self, dst: Pointer, src: Pointer, count: Value) -> None:
        self.call("memmove", PTR, dst.to(I8), src.to(I8), count)

    def copy_words(self, dst: Pointer, src: Pointer, count: Value) -> None:
        self.copy_bytes(dst, src, count * 8)

    def finish_if(self, condition: Value, result: Value | int) -> None:
        """Return from the function if a condition holds, which it seldom does."""
        then, done = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.builder.cbranch(condition.ir, then, done).set_weights([1, 100])
        self.builder.position_at_end(then)
        self.finish(self._value(result))
        self.builder.position_at_end(done)

    def finish(self, result: Value | None = None) -> None:
        """Emit a return."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)
