"""PyTorch's tensors. Whoever holds one has imported torch; we do so only for a Tensor that came in a pickle.

Memory is reached by `data_ptr()`, which checks nothing. These tensors all have an address, or seem to:

    negated or conjugated      its memory holds other values than it does, so it is copied, or refused as an output
    needing a gradient         torch would miss what we do, so it is refused, or handed to `interop`
    meta, fake, zero, wrapped  it has no memory
    sparse, nested, MKL-DNN    its memory is not one strided array
    quantized                  its type is none of ours
    in a shrunk storage        it reaches past the bounds of its buffer, which are checked at every run
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from restride.arrays import tracing
from restride.arrays.buffer import ADDRESS, Allocator, Buffer, Fields, Shape, check_aligned, check_within
from restride.arrays.numpy_arrays import NUMPY, is_builtin
from restride.dtypes import DTYPES, DType
from restride.errors import DTypeError, LayoutError
from restride.pickling import reduced, restores
from restride.support.forks import unforked

_LARGE = 4 << 20  # bytes


@functools.cache
def _torch() -> Any:
    with unforked:
        return importlib.import_module("torch")


def is_tensor(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def holds_pairs(dtype: Any) -> bool:
    """Whether this is torch's 4-bit float, of which each item is two elements."""
    return dtype is getattr(sys.modules.get("torch"), "float4_e2m1fn_x2", NotImplemented)


def reader(of: type[Any]) -> Callable[[Any, bool], Fields]:
    """For `torch.Tensor` or a subclass. One that takes over torch's operators need not keep its values in memory."""
    traces, modes, overrides, transforms, forward = tracing.watchers(_torch())
    is_wrapper = _is_wrapper(of)

    def read(tensor: Any, aliased: bool) -> Fields:
        if tensor.requires_grad or traces() or modes() or overrides() or transforms() or forward._current_level >= 0:
            tracing.check_unrecorded(tensor)
        if is_wrapper:
            raise no_memory_error(tensor)
        dtype = tensor.dtype
        if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
            tensor = _resolved(tensor, aliased)
        library = TORCH if tensor.is_cpu else _gpu_library(tensor)
        try:
            storage = tensor.untyped_storage()
            start, metadata = storage.data_ptr(), (library, dtype, tensor.shape, tensor.stride())
            return tensor.data_ptr(), start, storage.nbytes(), True, library, tensor, metadata
        except (ValueError, RuntimeError) as error:
            raise no_memory_error(tensor) from error

    return read


_plain_reader = functools.cache(lambda: reader(_torch().Tensor))


def _resolved(tensor: Any, aliased: bool) -> Any:
    if aliased:
        raise LayoutError(
            "The tensor is a negated or conjugated view, whose memory does not hold its values. "
            "Pass x.resolve_conj().resolve_neg()."
        )
    if _is_wrapper(type(resolved := tensor.resolve_conj().resolve_neg())):  # as under a mode that fakes tensors
        raise no_memory_error(resolved)
    return resolved


def _is_wrapper(of: type[Any]) -> bool:
    return of.__torch_dispatch__ is not _torch().Tensor.__torch_dispatch__


def _gpu_library(tensor: Any) -> TorchLibrary:
    """ROCm's devices are called "cuda" too."""
    if not tensor.is_cuda:
        raise no_memory_error(tensor)
    return _library_of_gpu(tensor.get_device())


@functools.cache
def _library_of_gpu(index: int) -> TorchLibrary:
    return torch_library(f"cuda:{index}")


def no_memory_error(tensor: Any) -> DTypeError:
    return DTypeError(
        f"The tensor has no plain memory (device {tensor.device}, layout {tensor.layout}, type "
        f"{type(tensor).__name__}). Give a real, dense CPU or CUDA tensor, as x.to_dense().cpu() does."
    )


def torch_type(dtype: DType) -> Any:
    if dtype.bits < 8 or not hasattr(_torch(), dtype.long_name):
        raise DTypeError(f"This torch has no tensors of {dtype}. Use another type, or pass a NumPy array.")
    return getattr(_torch(), dtype.long_name)


@dataclass(frozen=True, eq=False)
class TorchLibrary:
    device: str

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("torch", self.device)

    def element_strides(self, shape: Shape, strides: Shape, dtype: DType) -> Shape:
        return strides

    def allocator(self, shape: Shape, strides: Shape, dtype: DType) -> Allocator:
        if dtype.bits < 8 and self.device != "cpu":
            raise DTypeError(
                f"torch has no arrays of {dtype}, and on a GPU there is no other kind. Take a Tensor from reorder, "
                "whose .data are the packed bytes, or convert with ascontiguous(t, dtype='s8') or 'f16'."
            )
        if dtype.bits < 8:  # torch cannot compute with these, or even print them
            return NUMPY.allocator(shape, strides, dtype)
        torch, nbytes = _torch(), math.prod(shape) * dtype.itemsize
        make = tracing.empty_strided(torch, self.device)
        new = functools.partial(make, shape, strides, torch_type(dtype))
        if nbytes >= _LARGE and self.device == "cpu":
            new = functools.partial(_large, new, nbytes)

        def allocate() -> tuple[Any, tuple[Fields]]:
            tensor = new()
            address = tensor.data_ptr()
            return tensor, ((address, address, nbytes, True, self, tensor, ()),)

        return allocate

    def new_bytes(self, count: int, *, zeroed: bool) -> tuple[Any, Fields]:
        if self.device == "cpu":
            return NUMPY.new_bytes(count, zeroed=zeroed)
        memory = (_torch().zeros if zeroed else _torch().empty)(count, dtype=_torch().uint8, device=self.device)
        return memory, (memory.data_ptr(), memory.data_ptr(), count, True, self, memory, ())

    def bytes_of(self, buffer: Buffer, low: int, end: int) -> Any:
        """Once NumPy holds a storage of the CPU's, torch no longer lets it be resized."""
        check_within(buffer, low, end)
        if _is_wrapper(type(empty := buffer.owner.new_empty(0, dtype=_torch().uint8))):
            raise no_memory_error(empty)
        whole, first = empty.set_(buffer.owner.untyped_storage()), buffer.address - buffer.start
        memory = whole[first + low : first + end]
        return memory.numpy() if self.device == "cpu" else memory

    def typed(self, memory: Any, dtype: DType, shape: Shape) -> Any:
        torch = _torch()
        element = torch_type(dtype)
        if self.device == "cpu":
            carrier = dtype if is_builtin(dtype) else DTYPES[f"s{dtype.bits}"]
            return torch.from_numpy(NUMPY.typed(memory, carrier, shape)).view(element)
        check_aligned(memory.storage_offset(), dtype.itemsize)
        return memory.view(element).reshape(shape)

    def place(self, owner: Any) -> int:
        """`share_memory_()` frees the memory under a NumPy array that still points to it."""
        return _plain_reader()(owner, True)[ADDRESS]  # which also looks whether it is being recorded now

    def written(self, owner: Any) -> None:
        """Otherwise a backward pass that saved the tensor would be silently wrong."""
        _torch().autograd.graph.increment_version(owner)


def _large(new: Callable[[], Any], nbytes: int) -> Any:
    """As NumPy makes a large array: with a MemoryError, or on huge pages, which are first touched six times as fast."""
    try:
        tensor = new()
    except RuntimeError as error:
        raise MemoryError(str(error)) from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE
        )
    return tensor


_libc = functools.cache(functools.partial(ctypes.CDLL, None))


@restores("torch")
@functools.cache
def torch_library(device: str) -> TorchLibrary:
    return TorchLibrary(device)


TORCH = torch_library("cpu")
