"""The `Environment` of the entry point: the types, names and functions that it needs from this process."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import tracing
from restride.cpu import compiler, kernel_sets, pool
from restride.cpu.abi import WORD_BYTES, Builtins
from restride.cpu.entry_abi import HISTORY_SLOTS, Environment
from restride.cpu.target import host
from restride.dtypes import DType
from restride.layout import Layout

_NUMPY_FUNCTIONS = {"new_from_descr": 94, "zeros": 183, "set_base_object": 282}  # positions in its C API's table
_NAMES = ("requires_grad", "is_neg", "is_conj")
_TORCH_GETTERS = (
    "device_type",
    "device_index",
    "layout",
    "dtype",
    "dim",
    "sizes",
    "strides",
    "storage_offset",
    "storage_size",
)
_TORCH_FUNCTIONS = (*[f"get_{name}" for name in _TORCH_GETTERS], "dtype_element_size", "grad_mode_is_enabled")
_TORCH_CONSTANTS = ("device_type_cpu", "device_type_cuda", "layout_strided", "dtype_complex64", "dtype_complex128")

_words = np.zeros(len(Environment._fields), np.uint64)
_history = np.zeros(HISTORY_SLOTS, np.int64)
_objects: list[object] = [_words, _history]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_objects))  # A call may be made while Python shuts down.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def address() -> int:
    """Return the environment's address, after filling in all that does not wait to be registered."""
    _set_objects(
        ndarray=np.ndarray,
        int_type=int,
        float_type=float,
        str_type=str,
        tuple_type=tuple,
        list_type=list,
        dict_type=dict,
        bool_type=bool,
        type_type=type,
        dtype=DType,
        layout=Layout,
        numpy_dtype_metaclass=type(np.dtype),
        none=None,
        true=True,
        false=False,
        byte_dtype=np.dtype(np.uint8),
        words_name="_words",
        level_name="_current_level",
        link=kernel_sets.link,
        **{f"{name}_name": name for name in _NAMES},
    )
    numpy_api = _capsule_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    _set_words(
        run=compiler.address_of(Builtins(), host(), "_run"),
        instantiate=compiler.address_of(Builtins(), host(), "_instantiate_words"),
        first_invalid=compiler.address_of(Builtins(), host(), "_first_invalid"),
        context=pool.address(),
        history=_history.ctypes.data,
        **{name: numpy_api[position] for name, position in _NUMPY_FUNCTIONS.items()},
    )
    return int(_words.ctypes.data)


def register_tensor(tensor_type: type) -> None:
    slots = ("words", "memory", "library", "owner_address", "buffer")
    _set_words(**{f"{slot}_slot": _offset_of(tensor_type, f"_{slot}") for slot in slots})
    _set_objects(tensor=tensor_type)


def register_torch(torch: Any) -> None:
    """Let the entry point read torch's tensors, if this release has all that it needs of the stable C ABI.

    Those functions take a few nanoseconds each, where DLPack's exchange and the storage's methods take hundreds.
    """
    try:
        (path,) = Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*")
        library = ctypes.CDLL(str(path))
        functions = {name: library[f"aoti_torch_{name}"] for name in _TORCH_FUNCTIONS}
        functions["get_mutable_data_ptr"] = library["torch_get_mutable_data_ptr"]
        constants = {name: library[f"aoti_torch_{name}"]() for name in _TORCH_CONSTANTS}
        example = torch.Tensor()
        handle = _offset_within(example, example._cdata)
    except (AttributeError, OSError, TypeError, ValueError):
        return
    *probes, forward_ad = tracing.recorder_probes(torch)
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    _set_words(tensor_handle=handle, **addresses, **constants)
    _set_objects(
        recorder_probes=tuple(probes),
        forward_ad=forward_ad,
        increment_version=tracing.version_bumper(torch),
        torch_dtype=torch.dtype,
        torch_parameter=torch.nn.Parameter,  # These two come last, since another thread may use them at once.
        torch_tensor=torch.Tensor,
    )


def register_dynamo(torch: Any) -> None:
    _set_objects(is_compiling=tracing.compiling_probe(torch))


def _offset_of(slotted: type, slot: str) -> int:
    """Return the offset in bytes of a slot, by finding a marker that is put there."""
    instance: object = object.__new__(slotted)
    marker = object()
    setattr(instance, slot, marker)
    return _offset_within(instance, id(marker))


def _offset_within(instance: object, word: int) -> int:
    words = (ctypes.c_size_t * (type(instance).__basicsize__ // WORD_BYTES)).from_address(id(instance))
    return list(words).index(word) * WORD_BYTES


def _set_objects(**objects: object) -> None:
    _objects.extend(objects.values())
    _set_words(**{name: id(each) for name, each in objects.items()})


def _set_words(**words: int) -> None:
    for name, word in words.items():
        _words[Environment._fields.index(name)] = word
