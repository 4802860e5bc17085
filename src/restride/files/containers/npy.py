"""NumPy's `.npy`. The header is a Python literal, so a comment after it can hold the note, and NumPy passes over it.

NumPy's own header reader drops the comment, and refuses the `<f1` that it writes for f8_e5m2. ml_dtypes' other types
are voids with a byte order, so `<V2` can only be bf16, and `<V1` may be any of a dozen.
"""

from __future__ import annotations

import ast
import contextlib
import math
import re
from pathlib import Path
from typing import IO

import numpy as np

from restride.arrays.numpy_arrays import is_builtin
from restride.dtypes import DTYPES, as_dtype
from restride.errors import DTypeError, FileError, LayoutError
from restride.files.entry import (
    LONE_NAME,
    Contents,
    Note,
    TensorEntry,
    as_note,
    check_note,
    is_plain,
    note_text,
    parse_note,
    stored_as,
)
from restride.layout.checks import MAX_RANK
from restride.support.texts import excerpt

MAGIC = b"\x93NUMPY"
MOST_HEADER_BYTES = 10_000  # NumPy's own limit


def read(path: Path) -> Contents:
    with open(path, "rb") as file:
        return Contents({LONE_NAME: entry_of(file, path.stat().st_size, path)})


def is_spread(entry: TensorEntry) -> bool:
    """Whether it is an array of ml_dtypes', which holds a 4-bit type with one element in each byte."""
    return entry.type_name == "<V1" and not entry.layout_metadata


def entry_of(file: IO[bytes], size: int, path: Path) -> TensorEntry:
    """Of a stream of `size` bytes."""
    lead = file.read(len(MAGIC) + 2)
    if not lead.startswith(MAGIC) or lead[len(MAGIC) : -1] not in (b"\1", b"\2", b"\3"):
        raise FileError(f"{path} does not start as a .npy file does. If it is a raw dump, name it .bin.")
    length = int.from_bytes(file.read(2 if lead[-2] == 1 else 4), "little")
    text, start = file.read(min(length, MOST_HEADER_BYTES)).decode("latin-1"), file.tell()
    if length > MOST_HEADER_BYTES:
        raise FileError(
            f"The header of {path} claims {length} bytes, and the most is {MOST_HEADER_BYTES}. "
            "Save it again, as an array of plain numbers."
        )
    if len(text) < length or not length:
        raise FileError(f"The header of {path} is cut short: it claims {length} bytes. Save it again.")
    literal, marked, comment = text.partition(' # {"restride"')
    descr, fortran, shape = _fields(literal, path)
    if not (kind := re.fullmatch(r"([<>|=]?)([biufcV])([0-9]{1,2})", descr)):
        what = "pickled objects, which are never loaded" if "O" in descr[:3] else f"items of {excerpt(descr)}"
        raise FileError(f"{path} holds {what}. Save an array of plain numbers.")
    nbytes, held = math.prod(shape) * int(kind[3]), size - start
    if held != nbytes:
        fault = "is cut short" if held < nbytes else "has more after its array"
        raise FileError(f"{path} {fault}: its header, {descr} {shape}, needs {nbytes} bytes, and {held} follow it.")
    dtype = DTYPES["f8_e5m2"] if kind[2] + kind[3] == "f1" else DTYPES["bf16"] if descr == "<V2" else None
    with contextlib.suppress(TypeError):
        dtype = dtype or as_dtype(np.dtype(kind[2] + kind[3]))
    if dtype is None and kind[2] != "V":
        raise DTypeError(f"{path} holds {descr}, which is not supported. Save it as one of: {' '.join(DTYPES)}.")
    note = as_note(parse_note(marked[3:] + comment, "layout", str, path), path) if marked else None
    swapped = dtype is not None and dtype.itemsize > 1 and kind[2] != "V" and not np.dtype(descr).isnative
    return check_note(TensorEntry(path, LONE_NAME, start, nbytes, descr, dtype, shape, note, fortran, swapped))


def _fields(literal: str, path: Path) -> tuple[str, bool, tuple[int, ...]]:
    try:
        fields = ast.literal_eval(re.sub(r"(?<=[0-9])L\b", "", literal.strip()))  # Python 2 wrote 3L
        descr, fortran, shape = str(fields["descr"]), fields["fortran_order"], fields["shape"]
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError, OverflowError):
        descr, fortran, shape = "", None, None
    if not (type(fortran) is bool and type(shape) is tuple and all(type(size) is int and size >= 0 for size in shape)):
        raise FileError(f"The header of {path} is damaged: {literal.strip()[:120]!r}. Save it again.")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) >= 1 << 63:
        raise FileError(
            f"The header of {path} is damaged: no array has over {MAX_RANK} dims, or 2**63 elements. Save it again."
        )
    return descr, fortran, shape


def header(note: Note) -> bytes:
    """A type that NumPy lacks is stored as void, as NumPy stores ml_dtypes' arrays, so none takes it for integers."""
    layout = note.layout
    dtype, shape = stored_as(layout)
    if len(shape) > MAX_RANK:
        raise LayoutError(f"The storage of {layout} has more dims than a .npy file can. Write a raw file.")
    descr = np.dtype(dtype.long_name).str if is_builtin(dtype) else f"|V{dtype.itemsize}"
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}"
    if note.axes or not (is_plain(layout) and is_builtin(layout.dtype)):
        text += f" # {note_text(**note.fields())}"
    text += " " * (-(len(MAGIC) + 5 + len(text)) % 64) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode("ascii")
