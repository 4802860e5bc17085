"""NumPy's arrays and torch's tensors, as the entry point reads them. `arrays.torch_tensors` lists torch's hazards."""

from __future__ import annotations

from typing import Generic, NamedTuple

from restride.cpu.emit.entry.frame import UNUSUAL, Frame
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Object
from restride.cpu.emit.values import I8, I32, I64, VOID, Value
from restride.cpu.plan.row_arguments import Word

NUMPY_WRITABLE = 0x400

_DLPACK_CPU = 1
_DLPACK_COMPLEX = 5


class NumPyArray:
    """The fields of NumPy's `PyArrayObject` and of its `PyArray_Descr`, which are part of NumPy's stable ABI."""

    def __init__(self, f: Function, array: Object) -> None:
        fields = array.fields
        self.data = fields[0]
        self.rank = (fields + 1).to(I32)[0].resized(64)
        self.shape = Pointer.at(fields[2])
        self.strides = Pointer.at(fields[3])
        self.is_writable = (fields + 6).to(I32)[0].resized(64) & NUMPY_WRITABLE
        dtype = Object(f, fields[5]).fields
        self.scalar_type = dtype[0]
        self.type_codes = (dtype + 1).to(I32)[0].resized(64)  # its kind, its character and its byte order


class DLTensor:
    """DLPack's description of a tensor, which an exchange function fills in."""

    def __init__(self, f: Function) -> None:
        self._f = f
        self._words = f.local(I64, 6)

    def fill(self, function: Value, tensor: Object) -> Value:
        """Describe a tensor, and return whether that raised an exception."""
        return self._f.call_address(function, tensor.address, self._words, returns=I32).differs(0)

    @property
    def data(self) -> Value:
        return self._words[0] + self._words[5]

    @property
    def is_plain(self) -> Value:
        """Whether it is on the CPU, and cannot be a conjugated view."""
        return self._words.to(I32)[2].equals(_DLPACK_CPU) & self._words.to(I8)[20].differs(_DLPACK_COMPLEX)

    @property
    def rank(self) -> Value:
        return self._words.to(I32)[4].resized(64)

    @property
    def shape_and_strides(self) -> tuple[Value, Value]:
        return self._words[3], self._words[4]


class TorchView(NamedTuple, Generic[Word]):
    data: Word
    start: Word  # the bounds of the storage
    stop: Word
    dtype: Word
    rank: Word
    shape: Word  # These two are addresses.
    strides: Word


def emit_torch_view(f: Function) -> None:
    """Emit `torch_view(Frame *frame, i64 tensor, TorchView *view)`, which answers `UNUSUAL` for any hazard.

    An exception counts as a hazard, since the Python path meets it again and explains it.
    """
    frame = Frame(f, Pointer(f.arguments[0]))
    environment = frame.environment
    tensor = Object(f, f.arguments[1])

    def refuse_errors(has_raised: Value, held: Object | None = None) -> None:
        with f.when(has_raised):
            f.call("PyErr_Clear", VOID)
            if held:
                held.release()
            f.finish(f.constant(UNUSUAL))

    def truth_of(answer: Object) -> Value:
        refuse_errors(answer.is_null)
        is_true = f.either(
            answer.word.equals(environment.false),
            lambda: f.constant(0, I32),
            lambda: f.call("PyObject_IsTrue", I32, answer.address),
        )
        answer.release()
        return is_true.differs(0)  # type: ignore[no-any-return]

    def number_of(answer: Object, held: Object | None = None) -> Value:
        refuse_errors(answer.is_null, held)
        number = answer.integer()
        answer.release()
        return number

    with f.when(frame.has_probed_torch.value.equals(0)):
        probes = Object(f, environment.recorder_probes)
        with f.loop(0, probes.length()) as k:
            f.finish_if(truth_of(probes[k].called()), UNUSUAL)
        f.finish_if(number_of(Object(f, environment.forward_ad).attribute(environment.level_name)) >= 0, UNUSUAL)
        frame.has_probed_torch.value = f.constant(1)
    with f.when(truth_of(tensor.attribute(environment.requires_grad_name))):
        f.finish_if(truth_of(Object(f, environment.is_grad_enabled).called()), UNUSUAL)
    f.finish_if(truth_of(tensor.method(environment.is_neg_name)), UNUSUAL)

    dtype = tensor.attribute(environment.dtype_name)  # DLPack gives some of torch's types the same code.
    refuse_errors(dtype.is_null)
    dtype.release()  # torch keeps it alive.
    storage = tensor.method(environment.untyped_storage_name)
    refuse_errors(storage.is_null)
    start = number_of(storage.method(environment.data_ptr_name), held=storage)  # A lazy clone gets its own memory here.
    nbytes = number_of(storage.method(environment.nbytes_name), held=storage)
    storage.release()

    described = DLTensor(f)
    refuse_errors(described.fill(environment.to_dltensor, tensor))
    f.finish_if(~described.is_plain, UNUSUAL)
    view = TorchView(described.data, start, start + nbytes, dtype.word, described.rank, *described.shape_and_strides)
    Pointer(f.arguments[2]).write(view)
    f.finish(f.constant(0))
