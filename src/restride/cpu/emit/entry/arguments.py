"""Reading a call's arguments into a `Frame`.

    i64 read(Frame *frame, PyObject **arguments, i64 count, i64 depth)

Each argument adds some words to the call's structure, the first of which says what kind of thing it is. An array also
adds its extents and strides to the sizes, and a record to the operands. A float of ordinary magnitude goes to the
floats, so that its value is in no key. `runtime.arguments` walks the arguments in the same order.
"""

from __future__ import annotations

import enum
from typing import Any

from restride.arrays.buffer import OWNER
from restride.cpu.abi import WORD_BYTES
from restride.cpu.emit.entry.foreign import NumPyArray, TorchView, emit_torch_view
from restride.cpu.emit.entry.frame import RAISED, UNUSUAL, Frame, OperandRecord
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Object
from restride.cpu.emit.values import F64, I8, I32, I64, PTR, VOID, Value
from restride.cpu.entry_abi import HUGE, TINY
from restride.cpu.target import Target
from restride.layout.words import LayoutHeader

READ = 2  # The answer when every argument was read.

_MAX_DEPTH = 3  # of nested containers
_ANY_START, _ANY_STOP = 1, (1 << 63) - 1  # NumPy keeps a view within its memory.
_TAG_BITS = 8


class _Tag(enum.IntEnum):
    """The low bits of an argument's first word. They are odd, unlike an address that stands for an immutable object."""

    INT = 1
    STR = 3
    ORDINARY_FLOAT = 5
    OTHER_FLOAT = 7
    TUPLE = 9
    LIST = 11
    DICT = 13
    NDARRAY = 15
    TORCH_TENSOR = 17
    TENSOR = 19

    def with_number(self, number: Value) -> Value:
        return number << _TAG_BITS | int(self)


def emit_read(module: Any, target: Target, name: str) -> None:
    emit_torch_view(Function(module, target, f"{name}_torch_view", I64, [PTR, I64, PTR]))
    _Reader(Function(module, target, f"{name}_read", I64, [PTR, PTR, I64, I64]), name).emit()


class _Reader:
    def __init__(self, f: Function, name: str) -> None:
        self._f = f
        self._name = name
        self._frame = Frame(f, Pointer(f.arguments[0]))
        self._environment = Pointer.at(self._frame.memory[0])

    def emit(self) -> None:
        f, frame = self._f, self._frame
        with f.loop(0, f.arguments[2]) as k, f.alternatives() as case:
            argument = Object(f, Pointer(f.arguments[1])[k])
            kind = argument.type
            with case(argument.word.equals(frame.environment.none)):
                frame.structure.push(argument.word)
            with case(kind.equals(frame.environment.ndarray)):
                self._ndarray(argument)
            with case(kind.equals(frame.environment.int_type)):
                self._int(argument)
            with case(kind.equals(frame.environment.str_type)):
                self._str(argument)
            with case(kind.equals(frame.environment.tensor)):
                self._tensor(argument)
            with case(kind.equals(frame.environment.tuple_type)):
                self._container(_Tag.TUPLE, argument)
            with case(kind.equals(frame.environment.dict_type)):
                self._dict(argument)
            with case(kind.equals(frame.environment.torch_tensor) | kind.equals(frame.environment.torch_parameter)):
                self._torch_tensor(argument)
            with case(kind.equals(frame.environment.float_type)):
                self._float(argument)
            with case(kind.equals(frame.environment.list_type)):
                self._container(_Tag.LIST, self._snapshot("PyList_AsTuple", argument))
            f.finish_if(~self._is_immutable(kind), UNUSUAL)
            frame.structure.push(argument.word)
        f.finish(f.constant(READ))

    def _is_immutable(self, kind: Value) -> Value:
        types = self._frame.environment
        is_immutable: Value = Object(self._f, kind).type.equals(types.numpy_dtype_metaclass)
        for each in (types.bool_type, types.type_type, types.dtype, types.layout, types.torch_dtype):
            is_immutable |= kind.equals(each)
        return is_immutable

    def _int(self, argument: Object) -> None:
        overflow = self._f.local(I32)
        value = self._f.call("PyLong_AsLongLongAndOverflow", I64, argument.address, overflow)
        self._f.finish_if(overflow[0].differs(0), UNUSUAL)
        self._frame.structure.push(int(_Tag.INT), value)

    def _float(self, argument: Object) -> None:
        f, frame = self._f, self._frame
        value = f.call("PyFloat_AsDouble", F64, argument.address)
        with f.when(is_ordinary(value)):
            frame.structure.push(int(_Tag.ORDINARY_FLOAT))
            frame.floats.push(value.as_bits())
        with f.when(~is_ordinary(value)):
            frame.structure.push(int(_Tag.OTHER_FLOAT), value.as_bits())

    def _str(self, argument: Object) -> None:
        f, structure = self._f, self._frame.structure
        length = f.local(I64)
        text = Pointer(f.call("PyUnicode_AsUTF8AndSize", PTR, argument.address, length), I8)
        with f.when(text.as_integer().equals(0)):
            f.call("PyErr_Clear", VOID)
            f.finish(f.constant(UNUSUAL))
        structure.push(_Tag.STR.with_number(length[0]))
        whole_words = length[0] // WORD_BYTES
        structure.extend(text.to(I64), whole_words)
        last_word = f.variable(0)
        with f.loop(whole_words * WORD_BYTES, length[0]) as at:
            last_word.value = last_word.value << 8 | text[at].resized(64)
        structure.push(last_word.value)

    def _dict(self, argument: Object) -> None:
        f = self._f
        is_empty = f.call("PyDict_Size", I64, argument.address).equals(0)
        with f.when(is_empty):
            self._frame.structure.push(int(_Tag.DICT))
        with f.when(~is_empty):
            self._container(_Tag.DICT, self._snapshot("PyList_AsTuple", self._snapshot("PyDict_Items", argument)))

    def _snapshot(self, function: str, container: Object) -> Object:
        place = self._frame.snapshots.grown(1)
        copy = Object.returned_by(self._f, function, container.address)
        place[0] = copy.word
        self._f.finish_if(copy.is_null, RAISED)
        return copy

    def _container(self, tag: _Tag, items: Object) -> None:
        f, depth = self._f, self._f.arguments[3]
        f.finish_if(depth >= _MAX_DEPTH, UNUSUAL)
        self._frame.structure.push(tag.with_number(items.length()))
        status = f.call(f"{self._name}_read", I64, self._frame.memory, items.items, items.length(), depth + 1)
        f.finish_if(status.differs(READ), status)

    def _ndarray(self, argument: Object) -> None:
        frame, array = self._frame, NumPyArray(self._f, argument)
        frame.structure.push(_Tag.NDARRAY.with_number(array.rank << 32 | array.type_codes), array.scalar_type)
        self._sizes(array.rank, array.shape, array.strides)
        frame.operands.push(
            *OperandRecord[Value | int](argument.word, array.data, _ANY_START, _ANY_STOP, array.is_writable, 0)
        )

    def _torch_tensor(self, argument: Object) -> None:
        view = self._torch_view(argument.word)
        self._frame.structure.push(_Tag.TORCH_TENSOR.with_number(view.rank), view.dtype, view.device)
        self._sizes(view.rank, Pointer.at(view.shape), Pointer.at(view.strides))
        self._frame.operands.push(
            *OperandRecord[Value | int](argument.word, view.data, view.start, view.stop, 1, argument.word)
        )

    def _torch_view(self, tensor: Value) -> TorchView[Value]:
        f = self._f
        view = f.local(I64, len(TorchView._fields))
        f.finish_if(f.call(f"{self._name}_torch_view", I64, self._frame.memory, tensor, view).equals(UNUSUAL), UNUSUAL)
        return view.record(TorchView)

    def _sizes(self, rank: Value, shape: Pointer, strides: Pointer) -> None:
        place = self._frame.sizes.grown(2 * rank)
        with self._f.loop(0, rank) as dim:
            place[dim] = shape[dim]
            place[rank + dim] = strides[dim]

    def _tensor(self, argument: Object) -> None:
        f, frame = self._f, self._frame
        environment = frame.environment
        memory = Object(f, argument.bytes_in(environment.memory_slot)[0])
        f.finish_if(memory.is_null, UNUSUAL)
        is_on_gpu = memory.type.differs(environment.ndarray)
        f.finish_if(is_on_gpu & memory.type.differs(environment.torch_tensor), UNUSUAL)
        words_slot = argument.bytes_in(environment.words_slot)
        with f.when(words_slot[0].equals(0)):
            computed = argument.attribute(environment.words_name)
            f.finish_if(computed.is_null, RAISED)
            computed.release()  # The slot now holds it.
        f.finish_if(words_slot[0].equals(environment.none), UNUSUAL)

        owner_address = Object(f, argument.bytes_in(environment.owner_address_slot)[0])
        owner = f.variable(0)
        with f.when(owner_address.word.differs(environment.none)):  # It lies over a torch tensor, which may move.
            owner.value = Object(f, argument.bytes_in(environment.buffer_slot)[0])[OWNER].word
            kind = Object(f, owner.value).type
            f.finish_if(kind.differs(environment.torch_tensor) & kind.differs(environment.torch_parameter), UNUSUAL)
            f.finish_if(self._torch_view(owner.value).data.differs(owner_address.integer()), UNUSUAL)

        words = Object(f, words_slot[0]).words()
        header = words.record(LayoutHeader)
        structure = words + len(LayoutHeader._fields)
        frame.structure.push(int(_Tag.TENSOR), argument.bytes_in(environment.library_slot)[0])
        frame.structure.extend(structure, header.structure_words)
        frame.sizes.extend(structure + header.structure_words, header.size_words)
        with f.when(is_on_gpu):
            view = self._torch_view(memory.word)
            address = view.data + header.origin_byte
            written = owner.value.equals(0).select(memory.word, owner.value)
            frame.operands.push(*OperandRecord[Value | int](argument.word, address, view.start, view.stop, 1, written))
        with f.when(~is_on_gpu):
            array = NumPyArray(f, memory)
            address = array.data + header.origin_byte
            frame.operands.push(
                *OperandRecord[Value | int](
                    argument.word, address, _ANY_START, _ANY_STOP, array.is_writable, owner.value
                )
            )


def is_ordinary(number: Value) -> Value:
    return (number.magnitude() > TINY) & (number.magnitude() < HUGE)
