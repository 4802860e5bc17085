"""What the entry point has read of one call's arguments. It lives on the stack."""

from __future__ import annotations

from typing import Generic, NamedTuple

from restride.cpu.emit.function import Function, Pointer, Variable
from restride.cpu.emit.python import Object
from restride.cpu.emit.values import I64, Value
from restride.cpu.entry_abi import MAX_ARRAYS, Environment
from restride.cpu.plan.row_arguments import Word

# The functions of the entry point return a word: an object or another result, or one of these two.
RAISED = 0  # An exception is set.
UNUSUAL = 1  # The call must go to Python. Nothing has been written.

_MAX_KEY_WORDS = 2048  # of the structure, and of the sizes
_MAX_FLOATS = 16
_MAX_SNAPSHOTS = 8


class OperandRecord(NamedTuple, Generic[Word]):
    """An array among the arguments."""

    argument: Word  # the object itself
    address: Word  # of its element at index 0
    start: Word  # the addresses between which its memory is known to exist
    stop: Word
    is_writable: Word
    torch_tensor: Word  # the tensor whose version a write must bump, or 0


class Stack:
    """A list of words or records in the frame, with room for `capacity` words."""

    def __init__(self, f: Function, length: Pointer, words: Pointer, capacity: int) -> None:
        self.length = Variable(length)
        self.words = words
        self._f = f
        self._capacity = capacity

    def grown(self, count: Value | int) -> Pointer:
        """Return the place for so many more words. Leave the function if there is no room."""
        length = self.length.value
        self._f.finish_if(length + count > self._capacity, UNUSUAL)
        self.length.value = length + count
        return self.words + length

    def push(self, *words: Value | int) -> None:
        self.grown(len(words)).write(words)

    def extend(self, words: Pointer, count: Value) -> None:
        place = self.grown(count)
        with self._f.loop(0, count) as k:
            place[k] = words[k]


_CAPACITIES = {
    "floats": _MAX_FLOATS,
    "snapshots": _MAX_SNAPSHOTS,
    "operands": MAX_ARRAYS * len(OperandRecord._fields),
    "sizes": _MAX_KEY_WORDS,
    "structure": _MAX_KEY_WORDS,
}
_HEADER_WORDS = len(_CAPACITIES) + 2


class Frame:
    """The structure has room after it for the sizes, so that the two can be joined into one key.

    `snapshots` are the tuples that were made of lists and dictionaries. They keep the operands alive, even if another
    thread empties a list while the program runs.
    """

    def __init__(self, f: Function, memory: Pointer) -> None:
        self.memory = memory
        self._f = f
        stacks = []
        start = _HEADER_WORDS
        for k, capacity in enumerate(_CAPACITIES.values(), 2):
            stacks.append(Stack(f, memory + k, memory + start, capacity))
            start += capacity
        self.floats, self.snapshots, self.operands, self.sizes, self.structure = stacks
        self.has_probed_torch = Variable(memory + 1)

    @staticmethod
    def new(f: Function, environment: Value, operation: Value) -> Frame:
        """Return a frame whose structure starts with a word that stands for the operation."""
        memory = f.local(I64, _HEADER_WORDS + sum(_CAPACITIES.values()) + _MAX_KEY_WORDS)
        memory.write([environment, *[0] * (_HEADER_WORDS - 1)])
        frame = Frame(f, memory)
        frame.structure.words[0] = operation
        frame.structure.length.value = f.constant(1)
        return frame

    @property
    def environment(self) -> Environment[Value]:
        return Pointer.at(self.memory[0]).record(Environment)

    def operand(self, number: Value) -> OperandRecord[Value]:
        return (self.operands.words + number * len(OperandRecord._fields)).record(OperandRecord)

    def release(self) -> None:
        with self._f.loop(0, self.snapshots.length.value) as k:
            Object(self._f, self.snapshots.words[k]).release()
