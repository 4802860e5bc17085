"""Any CPU array that speaks DLPack, such as JAX's, as a NumPy array over the same memory; and the way back.

NumPy does the importing, and so owns the capsule and marks the array read-only unless the producer says that it may be
written. But it knows no 8-bit float and no bf16, so those are relabelled as unsigned integers on the way.
The descriptor is the producer's, which may keep it, so its label is put back.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.arrays.buffer import Array
from restride.arrays.numpy_arrays import numpy_type
from restride.dtypes import DTYPES, DType
from restride.errors import DTypeError, ExportError
from restride.support import forks

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory that CUDA or ROCm has pinned
_UNSIGNED = 1
_UNKNOWN_TO_NUMPY = {(4, 16): "bf16", (10, 8): "f8_e4m3", (12, 8): "f8_e5m2", (14, 8): "e8m0"}  # by code and bits
_UNKNOWN_TO_NUMPY |= {(11, 8): "f8_e4m3fnuz", (13, 8): "f8_e5m2fnuz"}
_TYPE_FIELD = {b"dltensor": 20, b"dltensor_versioned": 52}  # in bytes from the start of each kind of capsule
_IS_COPIED, _FLAGS_FIELD = 2, 24

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_lock = forks.lock()  # or another thread could read a descriptor while its label is wrong


class _Relabelling(contextlib.ExitStack):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source, self.is_copy = source, False
        self.dtype: DType | None = None

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        self._capsule = capsule = self._source.__dlpack__(**options)  # kept, since it may own the descriptor
        self.enter_context(_lock)
        start = _pointer_of(capsule, name := _name_of(capsule))
        field = (ctypes.c_uint8 * 2).from_address(start + _TYPE_FIELD[name])
        if found := _UNKNOWN_TO_NUMPY.get((field[0], field[1])):
            self.callback(field.__setitem__, 0, field[0])
            self.dtype, field[0] = DTYPES[found], _UNSIGNED
        if name != b"dltensor":
            self.is_copy = bool(ctypes.c_uint64.from_address(start + _FLAGS_FIELD).value & _IS_COPIED)
        return capsule


def imported(source: Any) -> Array:
    relabelling = _Relabelling(source)
    try:
        if (device := int(source.__dlpack_device__()[0])) not in _HOST_DEVICES:
            raise BufferError(f"it is on DLPack's device type {device}")
        with relabelling:
            array = np.from_dlpack(relabelling)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise DTypeError(
            f"A {type(source).__name__} has no CPU memory that restride can see ({error}). "
            "Give np.asarray(x), or on a GPU torch.from_dlpack(x)."
        ) from error
    if relabelling.is_copy:  # a write would be lost
        array.flags.writeable = False
    return array.view(numpy_type(relabelling.dtype)) if relabelling.dtype else array


def exported(
    memory: Array, dtype: DType, shape: Sequence[int], strides: Sequence[int], offset: int, options: Any
) -> Any:
    """A capsule for some bytes, with the strides and the offset in elements."""
    code = next((code for (code, _), name in _UNKNOWN_TO_NUMPY.items() if name == dtype.name), None)
    carrier, steps = numpy_type(DTYPES[f"u{dtype.bits}"] if code else dtype), [s * dtype.itemsize for s in strides]
    array = (
        np.ndarray(shape, carrier, memory, offset * dtype.itemsize, steps) if all(shape) else np.empty(shape, carrier)
    )
    try:
        capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise ExportError(f"The tensor cannot be exported so: {error} Export a copy, restride.reorder(t).") from None
    if code:
        name = _name_of(capsule)
        ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _TYPE_FIELD[name]).value = code
    return capsule
