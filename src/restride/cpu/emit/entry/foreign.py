"""NumPy's arrays and torch's tensors, as the entry point reads them. `arrays.torch_tensors` lists torch's hazards."""

from __future__ import annotations

from typing import Generic, NamedTuple

from restride.cpu.emit.entry.frame import UNUSUAL, Frame
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Object
from restride.cpu.emit.values import I8, I32, I64, VOID, Value
from restride.cpu.entry_abi import Environment
from restride.cpu.plan.row_arguments import Word

NUMPY_WRITABLE = 0x400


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


def call_torch(f: Function, function: Value, tensor: Object, environment: Environment[Value]) -> tuple[Value, Value]:
    """Call a getter of torch's stable C ABI on a tensor. Return its result as a word, and whether it failed."""
    result = f.local(I64)
    result[0] = 0  # Some results fill only the low half.
    status = f.call_address(function, tensor.bytes_in(environment.tensor_handle), result, returns=I32)
    return result[0], status.differs(0)


class TorchView(NamedTuple, Generic[Word]):
    data: Word
    start: Word  # the bounds of the storage
    stop: Word
    dtype: Word
    device: Word  # its type and its index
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

    def checked(answer: Object) -> Object:
        with f.when(answer.is_null):
            f.call("PyErr_Clear", VOID)
            f.finish(f.constant(UNUSUAL))
        return answer

    def refuse_if_true(answer: Object) -> None:
        is_true = f.variable(f.constant(0, I32))
        with f.when(checked(answer).word.differs(environment.false)):
            is_true.value = f.call("PyObject_IsTrue", I32, answer.address)
        answer.release()
        f.finish_if(is_true.value.differs(0), UNUSUAL)

    def get(function: Value) -> Value:
        result, has_failed = call_torch(f, function, tensor, environment)
        f.finish_if(has_failed, UNUSUAL)
        return result

    device_type = get(environment.get_device_type)  # ROCm's devices count as CUDA too.
    f.finish_if(
        device_type.differs(environment.device_type_cpu) & device_type.differs(environment.device_type_cuda), UNUSUAL
    )
    f.finish_if(get(environment.get_layout).differs(environment.layout_strided), UNUSUAL)
    with f.when(frame.has_probed_torch.value.equals(0)):
        probes = Object(f, environment.recorder_probes)
        with f.loop(0, probes.length()) as k:
            refuse_if_true(probes[k].called())
        level = checked(Object(f, environment.forward_ad).attribute(environment.level_name))
        is_dual = level.integer() >= 0
        level.release()
        f.finish_if(is_dual, UNUSUAL)
        frame.has_probed_torch.value = f.constant(1)
    with f.when(f.call_address(environment.grad_mode_is_enabled, returns=I8).differs(0)):
        refuse_if_true(tensor.attribute(environment.requires_grad_name))
    refuse_if_true(tensor.method(environment.is_neg_name))
    dtype = get(environment.get_dtype)
    with f.when(dtype.equals(environment.dtype_complex64) | dtype.equals(environment.dtype_complex128)):
        refuse_if_true(tensor.method(environment.is_conj_name))

    shape = get(environment.get_sizes)
    data = get(environment.get_mutable_data_ptr)  # A lazy clone gets memory of its own here.
    itemsize = f.call_address(environment.dtype_element_size, dtype.resized(32), returns=I64)
    start = data - get(environment.get_storage_offset) * itemsize
    stop = start + get(environment.get_storage_size)
    device = device_type << 32 | get(environment.get_device_index)
    view = TorchView(data, start, stop, dtype, device, get(environment.get_dim), shape, get(environment.get_strides))
    Pointer(f.arguments[2]).write(view)
    f.finish(f.constant(0))
