"""From a file, and what the user says of it, to a tensor."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import NUMPY, Array
from restride.dtypes import as_dtype
from restride.errors import FileError, LayoutError, Option
from restride.files import checkpoint, npy, raw
from restride.files.entry import Contents, Entry, squeezed
from restride.files.mapping import mapped
from restride.files.quantized import Members
from restride.files.truncation import cut_short
from restride.inspect.fits import fits, layouts_that_fit
from restride.layout import Layout
from restride.notation import Pitch, is_whole, relettered
from restride.notation.faults import suggestion
from restride.tensor import Tensor
from restride.texts import excerpt

_READERS = {".npy": npy.read, ".safetensors": checkpoint.read}
_FOREIGN = {".npz", ".pt", ".pth", ".pkl", ".ckpt", ".onnx", ".gguf", ".h5"}
_LAYOUT, _AS_BYTES, _SKIP = Option("layout="), Option("as_bytes=True"), Option("skip_bytes=")


@dataclass(frozen=True)
class Description:
    """What the user says of a file. It must agree with what the file says of itself."""

    format: str | Layout | None = None  # or a whole layout
    shape: tuple[int, ...] | None = None
    dtype: object = None
    axes: str | None = None
    pitch: Pitch | int | None = None
    skip_bytes: int = 0
    allow_trailing: bool = False
    as_bytes: bool = False  # what the file says of its type, shape and layout is passed over


class Source(NamedTuple):
    tensor: Tensor
    memory: Array | None = None  # as `mapped` gave it, if it did


def kind_of(path: Path) -> str:
    """The suffix of a format with a header, or "" for a raw file."""
    suffix = path.suffix.lower()
    if suffix in _FOREIGN:
        raise FileError(f"{path}: {suffix} files are neither read nor written. Use .npy, .safetensors or a raw .bin.")
    return suffix if suffix in _READERS else ""


def contents_of(path: Path) -> Contents:
    if path.stat() and not path.is_file():
        raise FileError(f"{path} is not an ordinary file. Give a file that holds a tensor.")
    kind = kind_of(path)
    with open(path, "rb") as file:
        if file.read(len(npy.MAGIC)) == npy.MAGIC and not (kind or raw.note_path(path).exists()):
            kind = ".npy"
    return _READERS.get(kind, raw.read)(path)


def pick(contents: Contents, name: str | None, path: Path) -> Entry:
    """A file that is one tensor has it under any name."""
    entries = contents.entries
    if contents.lone or (name is None and len(entries) == 1):
        return next(iter(entries.values()))
    if name not in entries:
        listed = f" It has {', '.join(map(excerpt, list(entries)[:6])) or 'none'}{', ...' * (len(entries) > 6)}."
        if name is None:
            raise FileError(f"{path} holds {len(entries)} tensors. Name one with ", Option("name="), f".{listed}")
        raise FileError(f"{path} has no tensor {name!r}.{excerpt(suggestion(name, entries)) or listed}")
    return entries[name]


def check_described(entry: Entry, mend: str) -> None:
    """For a file that no option can describe: that it says its own type and shape."""
    if entry.note is None and entry.dtype is None:
        held = f"holds {entry.type_name}, which is no type that we know" if entry.type_name else "has no layout note"
        raise FileError(f"{entry} {held}. {mend}")


def bytes_of(entry: Entry) -> Array:
    with open(entry.path, "rb") as file:
        return _native(entry, mapped(file, entry.start, entry.nbytes))


def _native(entry: Entry, memory: Array) -> Array:
    return memory.view(entry.type_name).byteswap().view(np.uint8) if entry.swapped else memory


def storage_of(entry: Entry) -> Array:
    """The bytes of the stored array in row-major order, which is how NumPy shows even a Fortran one."""
    return _row_major(entry, bytes_of(entry))


def _row_major(entry: Entry, memory: Array) -> Array:
    if not (entry.fortran and entry.shape and entry.nbytes):
        return memory
    return (
        np.ndarray(entry.shape, f"V{entry.nbytes // math.prod(entry.shape)}", memory, order="F").ravel().view(np.uint8)
    )


def source_of(entry: Entry, said: Description) -> Source:
    layout, memory = layout_of(entry, said), bytes_of(entry) if said.format is None else storage_of(entry)
    return Source(Tensor(memory[said.skip_bytes :], layout, exact=False), memory)


def axes_of(entry: Entry, said: Description) -> str | None:
    noted = entry.note.axes if entry.note and not said.as_bytes else None
    if noted and said.axes not in (None, noted):
        raise LayoutError(
            f"The note of {entry} calls its dims {noted!r}, which contradicts --axes {said.axes}. Leave --axes out."
        )
    return noted or said.axes


def layout_of(entry: Entry, said: Description) -> Layout:
    said = replace(said, axes=axes_of(entry, said))
    if said.as_bytes:
        entry = replace(entry, dtype=None, shape=None, note=None)
    layout = _described(entry, said)
    for name, given, known in (
        ("--shape", said.shape, layout.shape),
        ("--dtype", said.dtype and as_dtype(said.dtype), layout.dtype),
    ):
        if given is not None and given != known:
            raise LayoutError(f"{name} says {given}, but {entry} is {layout}. Leave {name} out, or mend it.")
    if entry.note is not None and (layout != entry.note.layout or said.skip_bytes):
        remove = f", or remove {raw.note_path(entry.path)} if it is stale" * (entry.shape is None)
        raise LayoutError(
            f"The note of {entry} says {entry.note.layout}, which contradicts ",
            _SKIP if said.skip_bytes else str(layout),
            f". Leave the description out{remove}.",
        )
    if entry.note is not None and entry.note.layout._tail:  # which an equal layout may lack
        layout = entry.note.layout
    if entry.note is None and entry.shape is not None and said.format is not None:
        _check_header(entry, entry.shape, layout._trimmed)
    if not 0 <= said.skip_bytes <= (entry.nbytes if entry.shape is None else 0):
        raise LayoutError(
            Option("skip_bytes=", str(said.skip_bytes)), f" does not fit {entry}: it is for a header in a raw dump."
        )
    held = entry.nbytes - said.skip_bytes
    if not (fits(layout, held) or (said.allow_trailing and held > layout.nbytes)):
        if entry.note is not None:
            raise FileError(
                f"{entry} has {held} bytes, but its note says {layout}, which needs {layout.nbytes}. Check whether it "
                f"was cut short, or remove {raw.note_path(entry.path)} if that is stale."
            )
        others = [f"\n  {text}" for text in layouts_that_fit(layout, held)]
        surplus = [
            f"\nIf the other {held - layout.nbytes} bytes are no data, pass ",
            Option("allow_trailing=True"),
            " or ",
            _SKIP,
            ".",
        ]
        raise FileError(
            f"{entry} has {held} bytes{' after those skipped' * bool(said.skip_bytes)}, but {layout} needs "
            f"{layout.nbytes}. {'These would fit:' if others else 'Check the shape, or whether it was cut short.'}"
            + "".join(others),
            surplus * (held > layout.nbytes),
        )
    return layout


def _check_header(entry: Entry, shape: tuple[int, ...], layout: Layout) -> None:
    """That the stored array, as NumPy shows it, can be the storage of `layout`."""
    anyway = ["\nIf the header is wrong and its bytes are meant, pass ", _AS_BYTES, "."]
    is_words = layout.dtype.bits < 8 and entry.dtype is not None and entry.dtype.is_integer  # as AWQ stores nibbles
    if entry.dtype not in (None, layout.dtype, "u8") and not is_words:
        raise LayoutError(
            f"{entry} holds {entry.dtype}, not {layout.dtype}. To convert it, use ",
            Option("restride.reorder"),
            ".",
            anyway,
        )
    if layout.dtype.bits < 8 and math.prod(shape) == entry.nbytes == layout.size > layout.nbytes:
        raise LayoutError(
            f"{entry} has a byte for each element, but {layout} has two elements in a byte. "
            "Save the array with restride.save, which packs it, or as an 8-bit type.",
            anyway,
        )
    if len(squeezed(shape)) < 2 or not layout.size:
        return
    if entry.fortran and layout == Layout(shape[::-1], dtype=layout.dtype).transpose():
        raise LayoutError(
            f"{entry} is in Fortran order, and its header already says so: {layout} would transpose it again. Leave ",
            _LAYOUT,
            " out.",
            ["\nIf it is meant for the array as NumPy shows it, pass ", _AS_BYTES, "."],
        )
    same_items = entry.nbytes == math.prod(shape) * layout.dtype.itemsize and layout.dtype.bits >= 8
    if same_items and layout.is_packed and squeezed(shape) != squeezed(layout.storage_shape):
        raise LayoutError(
            f"{entry} is an array of {shape}, but {layout} is stored as {layout.storage_shape}. A shape is logical, "
            "and a format says how it lies. For a plain array, leave ",
            _LAYOUT,
            " out",
            [" and name its dims with ", Option("--axes")],
            ".",
            anyway,
        )


def _described(entry: Entry, said: Description) -> Layout:
    if isinstance(said.format, Layout) or (said.format is not None and is_whole(said.format)):
        return formatted(said.format, (), None, said.axes, said.pitch)
    if said.format is None and said.pitch is None and entry.note is not None:
        return entry.note.layout
    dtype = said.dtype or (entry.note.layout.dtype if entry.note else entry.dtype)
    if said.format is None and said.pitch is None and entry.shape is not None:
        if dtype is None:
            raise FileError(
                f"{entry} holds {entry.type_name}, which says no type that we know. Give it with ",
                [Option("--dtype"), " or in "],
                _LAYOUT,
                ".",
            )
        plain = (
            Layout(entry.shape[::-1], dtype=dtype).transpose() if entry.fortran else Layout(entry.shape, dtype=dtype)
        )
        if plain.nbytes != entry.nbytes:
            raise FileError(f"{entry} holds items of {entry.type_name}, which are not as wide as {plain.dtype}.")
        return plain
    shape = entry.note.layout.shape if said.shape is None and entry.note else said.shape
    if said.format is None or shape is None or dtype is None:
        given = {_LAYOUT: said.format, Option("--shape"): shape, Option("--dtype"): dtype}
        first, *others = [option for option, value in given.items() if value is None]
        raise FileError(
            f"Nothing says how {entry} is laid out",
            [": it needs ", first, *[[" and ", option] for option in others]],
            ". Give a whole layout, as in ",
            Option("layout=", "'s8[1,85,20,20]:nchw'"),
            [", or a format with ", Option("--shape"), " and ", Option("--dtype")],
            ". 'restride guess' can find it from a reference.",
        )
    return formatted(said.format, shape, dtype, said.axes, said.pitch)


def formatted(
    format: str | Layout | None, shape: tuple[int, ...], dtype: object, axes: str | None, pitch: Pitch | int | None
) -> Layout:
    """From a format or a whole layout. A pitch that names no dim is that of an image's or a matrix's rows."""
    if isinstance(format, Layout):
        return format
    if isinstance(pitch, int):
        plain = formatted(format, shape, dtype, axes, None)
        if plain.ndim == 2:
            return formatted(format, shape, dtype, axes, {plain._order[0] if plain._order else 0: pitch})
        pitch = {"h": pitch}
    if format is not None and is_whole(format):
        return Layout.parse(format, axes=axes, pitch=pitch)
    if format is not None and axes is not None:
        format = relettered(format, len(shape), axes)
    return Layout(shape, format, dtype=dtype, axes=axes, pitch=pitch)


def load(
    path: str | os.PathLike[str],
    layout: str | Layout | None = None,
    *,
    name: str | None = None,
    skip_bytes: int = 0,
    allow_trailing: bool = False,
    as_bytes: bool = False,
) -> Any:
    """Read a `.npy`, `.safetensors` or raw file into a `Tensor`, in the layout that it was stored in.

    A raw dump with no note needs `layout`. A checkpoint gives a dict of tensors, or the one called `name`.
    What was saved as a `Quantized` comes back as one.
    With `as_bytes`, `layout` holds even against the type and shape in a header, or against a note.
    """
    path, said = (
        Path(path),
        Description(layout, skip_bytes=skip_bytes, allow_trailing=allow_trailing, as_bytes=as_bytes),
    )
    contents = contents_of(path)
    members, read = Members(contents, path), functools.partial(in_memory, said=said)
    if said == Description() and (name is not None or members.lone) and (chosen := members.chosen(name)) is not None:
        return members.open(chosen, read)
    if contents.lone or name is not None or said != Description():
        return read(pick(contents, name, path))
    return {each: members.open(each, read) for each in members.names}


def in_memory(entry: Entry, said: Description) -> Tensor:
    """Read, and not mapped: a mapping would end the caller's process if another program cut the file short."""
    layout = layout_of(entry, said)
    tensor = Tensor._allocate(layout._trimmed if entry.nbytes - said.skip_bytes < layout.nbytes else layout, NUMPY)
    reordered = entry.fortran and said.format is not None
    if entry.swapped or reordered:
        memory = _native(entry, _read_into(np.empty(entry.nbytes, np.uint8), entry.path, entry.start))
        memory = _row_major(entry, memory) if reordered else memory
        tensor._memory[:] = memory[said.skip_bytes :][: tensor.layout.nbytes]
    else:
        _read_into(tensor._memory, entry.path, entry.start + said.skip_bytes)
    return tensor


def _read_into(memory: Array, path: Path, start: int) -> Array:
    with open(path, "rb") as file:
        file.seek(start)
        if file.readinto(memory.data) < len(memory):
            raise cut_short(path)
    return memory
