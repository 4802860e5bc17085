"""Functions, control flow and memory of the emitted code. Blocks and phi nodes appear here and nowhere else."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


class Pointer:
    """An address, and the type of what lies there. Adding to it and indexing it count in that type."""

    def __init__(self, address: Value, element: Type = I64) -> None:
        self.address, self.element, self._builder = address, element, address.builder

    def to(self, element: Type) -> Pointer:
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
        (self + index).store(value if isinstance(value, Value) else self._constant(value))

    def _constant(self, number: int) -> Value:
        return Value(self._builder, constant(self.element, number))

    def load(self, lanes: int) -> Value:
        """A vector, from any alignment."""
        return self.to(vector(self.element, lanes))[0]

    def store(self, value: Value, *, non_temporal_alignment: int = 0) -> None:
        """Store at any alignment; or, given the alignment, past the cache."""
        store = self._builder.store(value.ir, self.address.ir, align=non_temporal_alignment or 1)
        if non_temporal_alignment:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def load_first(self, count: int, lanes: int) -> Value:
        return self.load_masked(constants(self._builder, [k < count for k in range(lanes)], I1))

    def load_masked(self, mask: Value) -> Value:
        """A vector of which only some lanes are read. The others' memory need not exist."""
        of = vector(self.element, mask.lanes)
        arguments = self.address, Value(self._builder, I32(1)), mask, undefined(self._builder, of)
        return call(self._builder, f"llvm.masked.load.{mangled(of)}.p0", of, *arguments)

    def store_masked(self, value: Value, mask: Value) -> None:
        """The other lanes' memory is not touched, and need not exist."""
        alignment = Value(self._builder, I32(1))
        call(self._builder, f"llvm.masked.store.{mangled(value.type)}.p0", VOID, value, self.address, alignment, mask)

    def record(self, layout: Callable[..., Record]) -> Record:
        """The fields of a NamedTuple that was stored here. LLVM drops the loads that go unused."""
        return layout(*[self[field] for field in range(len(layout._fields))])  # type: ignore[attr-defined]

    def prefetch(self, level: int = 2) -> None:
        """Ask for the line to be brought to the cache of this level. Never faults."""
        read, locality, data = (Value(self._builder, I32(flag)) for flag in (0, 4 - level, 1))
        call(self._builder, "llvm.prefetch.p0", VOID, self.address, read, locality, data)

    def as_integer(self) -> Value:
        return self.address.cast("ptrtoint", I64)

    def atomic_load(self) -> Value:
        return Value(self._builder, self._builder.load_atomic(self.address.ir, "acquire", 8, typ=self.element))

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """Apply `add`, `and`, `xchg` or the like, and give the old value."""
        value = operand if isinstance(operand, Value) else self._constant(operand)
        return Value(self._builder, self._builder.atomic_rmw(operation, self.address.ir, value.ir, "seq_cst"))

    def exchange_if(self, expected: Value | int, new: Value | int) -> Value:
        """Compare and swap, giving whether it swapped."""
        old, then = (each if isinstance(each, Value) else self._constant(each) for each in (expected, new))
        result = self._builder.cmpxchg(self.address.ir, old.ir, then.ir, "seq_cst", "seq_cst")
        return Value(self._builder, self._builder.extract_value(result, 1))


class Variable:
    """A value that changes from one pass of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, slot: Pointer) -> None:
        self._slot = slot

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._slot[0] = value


class Function:
    """A function being emitted into a module."""

    def __init__(self, module: Any, target: Target, name: str, returns: Type, parameters: Sequence[Type]) -> None:
        self.target = target
        self.ir = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self.ir.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.ir.append_basic_block())
        self.arguments = [Value(self.builder, argument) for argument in self.ir.args]
        self._held = dict[tuple[float, str], Value]()

    def constant(self, number: float, of: Type = I64) -> Value:
        return Value(self.builder, constant(of, number))

    def constants(self, numbers: Sequence[float], element: Type) -> Value:
        return constants(self.builder, numbers, element)

    def held(self, number: float, of: Type) -> Value:
        """A vector of one float that stays in a register, where LLVM might load a constant anew at each use.

        To that end it is disguised, by adding the last bit of the function's first argument, an aligned address.
        """
        if (number, str(of)) not in self._held:
            with self.builder.goto_block(self.ir.entry_basic_block):
                bits = self.constant(number, of).as_bits()
                zero = (Pointer(self.arguments[0]).as_integer() & 1).resized(bits.bits)
                self._held[number, str(of)] = (bits + zero).viewed(of.element)
        return self._held[number, str(of)]

    def _value(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def local(self, element: Type, count: int = 1) -> Pointer:
        """Room on the stack."""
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
        """`for index in range(start, stop, step)`, for a positive step."""
        start, stop, before = self._value(start), self._value(stop), self.builder.block
        body, done = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.builder.cbranch((start < stop).ir, body, done)
        self.builder.position_at_end(body)
        index = Value(self.builder, self.builder.phi(I64))
        index.ir.add_incoming(start.ir, before)
        yield index
        following = index + step
        index.ir.add_incoming(following.ir, self.builder.block)  # not `body`: an inner loop has moved the builder on
        self.builder.cbranch((following < stop).ir, body, done)
        self.builder.position_at_end(done)

    def unrolled(self, start: Value | int, stop: Value, times: int) -> Iterator[Value]:
        """`loop`, for a `for` statement. Its body is emitted so many times in a row, and once more for what is left."""
        rest = stop - (stop - start).max(0) % times if times > 1 else start
        if times > 1:
            with self.loop(start, rest, times) as first:
                yield from (first + k for k in range(times))
        with self.loop(rest, stop) as index:
            yield index

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """`while True`. Yields a function that breaks out if its argument holds."""
        body, done = self.ir.append_basic_block(), self.ir.append_basic_block()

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
        then, done = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.builder.cbranch(condition.ir, then, done)
        self.builder.position_at_end(then)
        yield
        if not self.builder.block.is_terminated:
            self.builder.branch(done)
        self.builder.position_at_end(done)

    def either(self, usually: Value, then: Callable[[], Value | None], otherwise: Callable[[], Value | None]) -> Any:
        """Run one of two pieces of code, and give its value if it has one. The second is kept out of the way."""
        blocks, done = [self.ir.append_basic_block() for _ in range(2)], self.ir.append_basic_block()
        self.builder.cbranch(usually.ir, *blocks).set_weights([100, 1])
        results = []
        for block, emit in zip(blocks, (then, otherwise), strict=True):
            self.builder.position_at_end(block)
            results.append((emit(), self.builder.block))
            self.builder.branch(done)
        self.builder.position_at_end(done)
        if results[0][0] is None:
            return None
        merged = self.builder.phi(results[0][0].type)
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

    def _arguments(self, arguments: Sequence[Value | Pointer | int]) -> list[Value]:
        return [each.address if isinstance(each, Pointer) else self._value(each) for each in arguments]

    def address_of(self, name: str) -> Value:
        """Return the address of a function that this module already has."""
        return Value(self.builder, self.ir.module.globals[name]).cast("ptrtoint", I64).cast("inttoptr", PTR)

    def copy_bytes(self, dst: Pointer, src: Pointer, count: Value) -> None:
        self.call("memmove", PTR, dst.to(I8), src.to(I8), count)

    def finish(self, result: Value | None = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)
