"""Python's objects, as the emitted built-in functions see them. Nothing here checks a type."""

from __future__ import annotations

from typing import Any

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I64, PTR, Value
from restride.cpu.target import Target


class Object:
    """A borrowed reference."""

    def __init__(self, f: Function, reference: Value) -> None:
        self._f, self._reference = f, reference

    def __getitem__(self, index: Value | int) -> Object:
        """Of a tuple."""
        return Object(self._f, self._f.call("PyTuple_GetItem", PTR, self._reference, index))

    def length(self) -> Value:
        """Of a tuple."""
        return self._f.call("PyTuple_Size", I64, self._reference)

    def integer(self) -> Value:
        return self._f.call("PyLong_AsLongLong", I64, self._reference)

    def bounds(self) -> tuple[Value, Value]:
        """Return the first address of a `Buffer`'s memory, and the address after its last."""
        start = self[1].integer()
        return start, start + self[2].integer()

    def words(self) -> Pointer:
        """Of bytes."""
        return Pointer(self._f.call("PyBytes_AsString", PTR, self._reference))


class Builtin(Function):
    """A function that Python calls, by the convention METH_FASTCALL."""

    def __init__(self, module: Any, target: Target, name: str) -> None:
        super().__init__(module, target, name, PTR, [PTR, PTR, I64])
        _, self._given, self.count = self.arguments

    def argument(self, index: Value | int) -> Object:
        return Object(self, Pointer(self._given, PTR)[index])

    def give(self, number: Value | int) -> None:
        self.finish(self.call("PyLong_FromLongLong", PTR, number))

    def allocate(self, nbytes: Value) -> Pointer:
        """Or raise MemoryError. The memory is freed by `PyMem_RawFree`."""
        memory = Pointer(self.call("PyMem_RawMalloc", PTR, nbytes))
        with self.when(memory.as_integer().equals(0)):
            self.finish(self.call("PyErr_NoMemory", PTR))
        return memory
