"""Python's objects, as emitted code sees them. No method checks a type, so its caller must know it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from restride.cpu.abi import OBJECT_LAYOUT, WORD_BYTES
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I8, I32, I64, PTR, VOID, Value
from restride.cpu.target import Target


class Object:
    """A reference, given by its address as a word. It may be null, where a call has raised an exception."""

    def __init__(self, f: Function, word: Value) -> None:
        self.word = word
        self.address = word.cast("inttoptr", PTR)
        self._f = f

    @staticmethod
    def returned_by(f: Function, function: str, *arguments: Value | Pointer | int) -> Object:
        """Call a function of Python's C API."""
        return Object(f, Pointer(f.call(function, PTR, *arguments)).as_integer())

    @property
    def is_null(self) -> Value:
        return self.word.equals(0)

    @property
    def type(self) -> Value:
        return self.fields[-1]

    @property
    def fields(self) -> Pointer:
        """The words after the object's header."""
        return self.bytes_in(OBJECT_LAYOUT.header)

    def bytes_in(self, offset: Value | int) -> Pointer:
        return (Pointer(self.address, I8) + offset).to(I64)

    def retained(self) -> Object:
        self._f.call("Py_IncRef", VOID, self.address)
        return self

    def release(self) -> None:
        """Give up a reference, unless it is null."""
        self._f.call("Py_DecRef", VOID, self.address)

    # Tuples, bytes and integers

    def length(self) -> Value:
        return self.fields[0]

    @property
    def items(self) -> Pointer:
        return self.bytes_in(OBJECT_LAYOUT.tuple_items)

    def __getitem__(self, index: Value | int) -> Object:
        return Object(self._f, self.items[index])

    def set_item(self, index: Value | int, item: Object) -> None:
        """Fill a slot of a new tuple, which takes over the reference."""
        self._f.call("PyTuple_SetItem", I32, self.address, index, item.address)

    def words(self) -> Pointer:
        return self.bytes_in(OBJECT_LAYOUT.bytes_data)

    def integer(self) -> Value:
        return self._f.call("PyLong_AsLongLong", I64, self.address)

    def bounds(self) -> tuple[Value, Value]:
        """Return the first address of a `Buffer`'s memory, and the address after its last."""
        start = self[1].integer()
        return start, start + self[2].integer()

    # Calls, which return new references

    def attribute(self, name: Value) -> Object:
        return Object.returned_by(self._f, "PyObject_GetAttr", self.address, Pointer.at(name))

    def method(self, name: Value) -> Object:
        """Call a method with no arguments."""
        f = self._f
        return Object.returned_by(f, "PyObject_VectorcallMethod", Pointer.at(name), _listed(f, [self]), 1, f.null)

    def called(self, *arguments: Object) -> Object:
        return self.called_with(_listed(self._f, arguments), len(arguments))

    def called_with(self, arguments: Pointer, count: Value | int, keywords: Object | None = None) -> Object:
        names = keywords.address if keywords else self._f.null
        return Object.returned_by(self._f, "PyObject_Vectorcall", self.address, arguments, count, names)


def new_bytes(f: Function, words: Pointer | None, count: Value) -> Object:
    """Return bytes that hold so many words: a copy of these, or else words that the caller must fill in."""
    return Object.returned_by(f, "PyBytes_FromStringAndSize", f.null if words is None else words, count * WORD_BYTES)


def new_integer(f: Function, number: Value | int) -> Object:
    return Object.returned_by(f, "PyLong_FromLongLong", number)


def _listed(f: Function, objects: Sequence[Object]) -> Pointer:
    memory = f.local(I64, max(1, len(objects)))
    memory.write([each.word for each in objects])
    return memory


class Builtin(Function):
    """A function that Python calls, by the convention `METH_FASTCALL | METH_KEYWORDS`."""

    def __init__(self, module: Any, target: Target, name: str) -> None:
        super().__init__(module, target, name, PTR, [PTR, PTR, I64, I64])
        self.instance = Object(self, Pointer(self.arguments[0]).as_integer())
        self.given = Pointer(self.arguments[1])
        self.count = self.arguments[2]
        self.keywords = Object(self, self.arguments[3])  # their names, or null if there are none

    def argument(self, index: Value | int) -> Object:
        return Object(self, self.given[index])

    def give(self, number: Value | int) -> None:
        self.finish(new_integer(self, number).address)

    def allocate(self, nbytes: Value) -> Pointer:
        """Allocate memory that `PyMem_RawFree` must free, or leave the function with a MemoryError."""
        memory = Pointer(self.call("PyMem_RawMalloc", PTR, nbytes))
        with self.when(memory.as_integer().equals(0)):
            self.finish(self.call("PyErr_NoMemory", PTR))
        return memory
