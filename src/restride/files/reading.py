"""From a file, and what the user says of it, to a tensor."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import NUMPY, Array, ArrayLibrary
from restride.arrays.torch_tensors import TORCH
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import Error, FileError, Option
from restride.files import containers
from restride.files.containers import npy, raw, text
from restride.files.describing import AS_BYTES, Description, described, layout_of
from restride.files.entry import LONE_NAME, Contents, TensorEntry, packed_bytes
from restride.files.memory_maps import mapped
from restride.files.pasted_lines import check_type_is_known
from restride.files.quantized import assembled
from restride.files.truncation import cut_short
from restride.inspect.byte_lengths import fits
from restride.layout import Layout
from restride.notation.diagnostics import suggestion
from restride.ops.padding import library_like
from restride.ops.quantize import dequantize
from restride.quantized import Quantized
from restride.support.texts import excerpt
from restride.tensor import Tensor

_NOTHING = Description()


class MappedTensor(NamedTuple):
    tensor: Tensor
    memory: Array | None = None  # as `mapped` gave it, if it did


def contents_of(path: Path, said: Description = _NOTHING) -> Contents:
    """What is `said` matters where a file leaves its numbers' type open: in text, and in NumPy's one-byte voids."""
    kind, layout = containers.detect_format(path, as_bytes=said.as_bytes), None
    with contextlib.suppress(Error):  # it is looked at again, with all that the file says
        layout = described(TensorEntry(path, LONE_NAME, 0, 0), said)
    dtype = layout.dtype if layout else as_dtype(said.dtype) if said.dtype else None
    if kind == "text":
        return _numbers_in(path, dtype or DTYPES["f64"], layout, said)
    contents = raw.read_bytes(path) if kind == "raw" and said.as_bytes else containers.read(path, kind)
    if dtype is None or dtype.bits >= 8 or said.as_bytes:
        return contents
    entries = {name: _packed(each, dtype) if npy.is_spread(each) else each for name, each in contents.entries.items()}
    return contents._replace(entries=entries)


def _numbers_in(path: Path, dtype: DType, layout: Layout | None, said: Description) -> Contents:
    otherwise = ["\nIf the file is raw bytes, despite its name, pass ", AS_BYTES, "."]
    if said.skip_bytes:
        raise FileError(f"{path} is text. Leave ", Option("skip_bytes="), " out: it is for raw dumps.", otherwise)
    try:
        contents = text.read(path, dtype, flat=said.format is not None)
    except FileError as error:
        raise FileError(*error.words, otherwise) from None
    entry = contents.entries[LONE_NAME]
    count = math.prod(entry.shape or ())
    if layout and (count < layout._slot_count or not (said.allow_trailing or fits(layout, entry.nbytes))):
        raise FileError(
            f"{path} is text with {count} numbers, but {layout} has {layout._slot_count} slots. Check its shape.",
            otherwise,
        )
    return contents


def _packed(entry: TensorEntry, dtype: DType) -> TensorEntry:
    """From the low half of each byte."""
    count, stored = entry.nbytes, Layout(entry.nbytes, strides=[2], dtype=dtype)

    def fetch() -> Array:
        return packed_bytes(Tensor(_row_major(entry, _all_read(entry)), stored))

    return replace(entry, dtype=dtype, nbytes=dtype.nbytes(count), fortran=False, fetch=fetch)


def select_entry(contents: Contents, name: str | None, path: Path) -> TensorEntry:
    """Return the tensor called `name` or, with no name, the file's only tensor."""
    members = contents.members
    if name not in members and name in contents.entries:
        return contents.entries[name]
    if name is None and len(members) == 1:
        return next(iter(members.values()))
    if name not in members and contents.is_single_tensor:
        raise FileError(f"{path} holds one tensor, which is not called {name!r}. Leave ", Option("name="), " out.")
    if name not in members:
        listed = f" It has {', '.join(map(excerpt, list(members)[:6])) or 'none'}{', ...' * (len(members) > 6)}."
        if name is None:
            raise FileError(f"{path} holds {len(members)} tensors. Name one with ", Option("name="), f".{listed}")
        raise FileError(f"{path} has no tensor {name!r}.{excerpt(suggestion(name, members)) or listed}")
    return members[name]


def bytes_of(entry: TensorEntry) -> Array:
    """Mapped, where they lie in the file as they are."""
    if entry.fetch or entry.parts or entry.refusal:
        return _all_read(entry)
    with open(entry.path, "rb") as file:
        return _native(entry, mapped(file, entry.start, entry.nbytes))


def _all_read(entry: TensorEntry) -> Array:
    if entry.refusal:
        raise FileError(entry.refusal)
    if entry.fetch:
        return _native(entry, entry.fetch())
    if entry.parts:
        return packed_bytes(dequantize(assembled(entry, read_into_memory)))
    return _native(entry, _read_into(np.empty(entry.nbytes, np.uint8), entry.path, entry.start))


def _native(entry: TensorEntry, memory: Array) -> Array:
    return memory.view(entry.type_name).byteswap().view(np.uint8) if entry.swapped else memory


def row_major_bytes_of(entry: TensorEntry) -> Array:
    """The bytes of the stored array in row-major order, which is how NumPy shows even a Fortran one."""
    return _row_major(entry, bytes_of(entry))


def _row_major(entry: TensorEntry, memory: Array) -> Array:
    if not (entry.fortran and entry.shape and entry.nbytes):
        return memory
    return (
        np.ndarray(entry.shape, f"V{entry.nbytes // math.prod(entry.shape)}", memory, order="F").ravel().view(np.uint8)
    )


def map_tensor(entry: TensorEntry, said: Description = _NOTHING) -> MappedTensor:
    layout, memory = layout_of(entry, said), bytes_of(entry) if said.format is None else row_major_bytes_of(entry)
    return MappedTensor(Tensor(memory[said.skip_bytes :], layout, exact=False), memory)


def map_tensor_or_quantized(entry: TensorEntry, said: Description = _NOTHING) -> Tensor | Quantized:
    """Mapped. A quantised tensor stays as it is, for those who take it a piece at a time."""
    if entry.parts and entry.parts.scheme and said == _NOTHING:
        return assembled(entry, lambda part: map_tensor(part).tensor)
    return map_tensor(entry, said).tensor


def load(
    path: str | os.PathLike[str],
    layout: str | Layout | None = None,
    *,
    name: str | None = None,
    like: Any = None,
    skip_bytes: int = 0,
    allow_trailing: bool = False,
    as_bytes: bool = False,
) -> Any:
    """Read a file into a `Tensor`, in the layout that it was stored in.

    It may be a `.npy`, `.npz`, `.safetensors`, `.pt`, `.gguf`, `.pb` or `.onnx`, numbers in text, a sharded model's
    folder, or a raw dump, which with no note needs `layout`. A checkpoint gives a dict of tensors, or the one called
    `name`. What was saved as a `Quantized` comes back as one, and GGUF's block types as f32.

    `like`, an array or a `Tensor`, picks the kind of array that `.data` and `.unpack()` give, and so the device.
    With `as_bytes`, `layout` holds even against the type and shape in a header, or against a note.
    """
    path, kind = Path(path), library_like(like)
    said = Description(layout, skip_bytes=skip_bytes, allow_trailing=allow_trailing, as_bytes=as_bytes)
    contents = contents_of(path, said)

    def read(entry: TensorEntry) -> Tensor | Quantized:
        if entry.parts and entry.name in contents.quantized and said == _NOTHING:
            return assembled(entry, lambda part: read_into_memory(part, said, kind))
        check_type_is_known(entry, said, layout_of(entry, said))
        return read_into_memory(entry, said, kind)

    if contents.is_single_tensor or name is not None or said != _NOTHING:
        return read(select_entry(contents, name, path))
    return {each: read(entry) for each, entry in contents.members.items()}


def read_into_memory(entry: TensorEntry, said: Description = _NOTHING, kind: ArrayLibrary = NUMPY) -> Tensor:
    """Read, and not mapped: a mapping would end the caller's process if another program cut the file short."""
    layout = layout_of(entry, said)
    tensor = Tensor._allocate(layout, kind if kind.device == "cpu" else NUMPY)
    reordered = entry.fortran and said.format is not None
    if entry.swapped or entry.fetch or entry.parts or reordered:
        memory = _row_major(entry, _all_read(entry)) if reordered else _all_read(entry)
        tensor._memory[:] = memory[said.skip_bytes :][: layout.nbytes]
    else:
        _read_into(tensor._memory, entry.path, entry.start + said.skip_bytes)
    if kind.device == "cpu":
        return tensor
    on_device = Tensor._allocate(layout, kind)
    on_device._memory.copy_(TORCH.typed(tensor._memory, DTYPES["u8"], (layout.nbytes,)))
    return on_device


def _read_into(memory: Array, path: Path, start: int) -> Array:
    with open(path, "rb") as file:
        file.seek(start)
        if file.readinto(memory.data) < len(memory):
            raise cut_short(path)
    return memory
