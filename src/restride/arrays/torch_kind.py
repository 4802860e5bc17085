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
from dataclasses import dataclass
from typing import Any

from restride.arrays import tracing
from restride.arrays.buffer import Allocate, Buffer, Facts, Shape, check_aligned, check_within, record
from restride.arrays.numpy_kind import NUMPY, is_builtin
from restride.dtypes import DTYPES, DType
from restride.errors import DTypeError, LayoutError

_HUGE_FROM = 4 << 20  # bytes. From here on NumPy asks for huge pages, which are first touched six times as fast.


@functools.cache
def _torch() -> Any:
    return importlib.import_module("torch")


def is_tensor(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def read(tensor: Any, aliased: bool = False) -> tuple[Facts, Buffer]:
    tracing.check_unrecorded(tensor)
    dtype = tensor.dtype
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        if aliased:
            raise LayoutError(
                "The tensor is a negated or conjugated view, whose memory does not hold its values. "
                "Pass x.resolve_conj().resolve_neg()."
            )
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        kind, storage = kind_of_device(tensor.device), tensor.untyped_storage()
        start = storage.data_ptr()
        fields = tensor.data_ptr(), start, start + storage.nbytes(), True, kind, tensor
        return (kind, dtype, tensor.shape, tensor.stride()), record(Buffer, fields)
    except (TypeError, ValueError, RuntimeError) as error:
        raise no_memory_error(tensor) from error


def read_subclass(tensor: Any, aliased: bool = False) -> tuple[Facts, Buffer]:
    """A subclass that takes over torch's operators need not keep its values in its memory."""
    if type(tensor).__torch_dispatch__ is not _torch().Tensor.__torch_dispatch__:
        tracing.check_unrecorded(tensor)
        raise no_memory_error(tensor)
    return read(tensor, aliased)


def no_memory_error(tensor: Any) -> DTypeError:
    return DTypeError(
        f"The tensor has no plain memory (device {tensor.device}, layout {tensor.layout}, type "
        f"{type(tensor).__name__}). Give a real, dense CPU or CUDA tensor, as x.to_dense().cpu() does."
    )


@dataclass(frozen=True, eq=False)
class TorchKind:
    device: str

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_on, (self.device,)

    def element_strides(self, shape: Shape, strides: Shape, dtype: DType) -> Shape:
        return strides

    def allocator(self, shape: Shape, strides: Shape, dtype: DType) -> Allocate:
        if dtype.bits < 8:  # torch cannot compute with these, or even print them
            return NUMPY.allocator(shape, strides, dtype)
        torch, nbytes = _torch(), math.prod(shape) * dtype.itemsize
        new = tracing.empty_strided(torch, shape, strides, getattr(torch, dtype.long_name), self.device)
        is_huge = nbytes >= _HUGE_FROM and self is TORCH and hasattr(mmap, "MADV_HUGEPAGE")

        def allocate() -> tuple[Any, tuple[Buffer]]:
            try:
                tensor = new()
            except RuntimeError as error:
                raise MemoryError(str(error)) if self is TORCH else error from None
            address = tensor.data_ptr()
            if is_huge:
                _ask_for_huge_pages(address, nbytes)
            return tensor, (record(Buffer, (address, address, address + nbytes, True, self, tensor)),)

        return allocate

    def new_bytes(self, count: int, *, zeroed: bool) -> tuple[Any, Buffer]:
        if self is TORCH:
            return NUMPY.new_bytes(count, zeroed=zeroed)
        memory, (buffer,) = self.allocator((count,), (1,), DTYPES["u8"])()
        return memory.zero_() if zeroed else memory, buffer

    def bytes_of(self, buffer: Buffer, low: int, end: int) -> Any:
        """Once NumPy holds a storage of the CPU's, torch no longer lets it be resized."""
        check_within(buffer, low, end)
        whole = buffer.owner.new_empty(0, dtype=_torch().uint8).set_(buffer.owner.untyped_storage())
        first = buffer.address - buffer.start
        memory = whole[first + low : first + end]
        return memory.numpy() if self is TORCH else memory

    def typed(self, memory: Any, dtype: DType, shape: Shape) -> Any:
        torch = _torch()
        element = getattr(torch, dtype.long_name)
        if self is TORCH:
            carrier = dtype if is_builtin(dtype) else DTYPES[f"s{dtype.bits}"]
            return torch.from_numpy(NUMPY.typed(memory, carrier, shape)).view(element)
        check_aligned(memory.storage_offset(), dtype.itemsize)
        return memory.view(element).reshape(shape)

    def place(self, owner: Any) -> int:
        """`share_memory_()` frees the memory under a NumPy array that still points to it."""
        tracing.check_unrecorded(owner)  # which may have changed too
        return int(owner.data_ptr())

    def written(self, owner: Any) -> None:
        """Otherwise a backward pass that saved the tensor would be silently wrong."""
        _torch().autograd.graph.increment_version(owner)


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    skipped = -address % mmap.PAGESIZE
    _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE)


_libc = functools.cache(functools.partial(ctypes.CDLL, None))


@functools.cache
def kind_on(device: str) -> TorchKind:
    return TorchKind(device)


@functools.cache
def kind_of_device(device: Any) -> TorchKind:
    """ROCm's devices are called "cuda" too."""
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"There is no back end for {device}.")
    return kind_on("cpu" if device.type == "cpu" else str(device))


TORCH = kind_on("cpu")
