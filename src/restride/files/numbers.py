"""Fills, scales and zero points as a command line gives them: a number, or a file of them."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType
from restride.errors import FileError, LayoutError
from restride.files import raw
from restride.files.reading import Description, check_described, contents_of, in_memory, kind_of
from restride.files.tables import parse_number, read_table
from restride.layout import Layout
from restride.ops.reorder import ascontiguous
from restride.runtime.numbers import fill_bits
from restride.tensor import Tensor


def value_of_bits(bits: int, dtype: DType) -> Any:
    """As a fill, so None for zero bits."""
    return Tensor(bits.to_bytes(dtype.itemsize, "little"), Layout(1, dtype=dtype)).unpack().item() if bits else None


def fill_value(text: str | None, dtype: DType) -> Any:
    """A hex number gives the bits."""
    if text is None:
        return None
    if re.fullmatch("0[xX][0-9a-fA-F]+", text.strip()):
        if not (bits := int(text, 16)):
            return None
        if bits.bit_length() <= dtype.bits:
            value = value_of_bits(bits, dtype)
            if fill_bits(value, dtype) == bits:
                return value
        raise LayoutError(f"A fill in hex gives bits, and {text} is no fill of {dtype}. Give its value instead.")
    if "x" in text.lower() or (number := parse_number(text)) is None:
        raise LayoutError(f"--fill takes a number, or bits as in 0x7F, not {text!r}.")
    return number


def parameter(text: str, flag: str, shape: tuple[int, ...], axis: int | None) -> Any:
    """A number, or an array for a tensor of `shape`. A plain list runs along `axis`."""
    values = _given(text, flag, shape)
    if not isinstance(values, np.ndarray):
        return values
    path = Path(text)
    if values.ndim != 1 or len(shape) == 1:
        along = [dim for dim, size in enumerate(values.shape) if size > 1]
        if axis is not None and along not in ([axis], [axis + len(shape)]):
            raise LayoutError(
                f"{path} has the shape {values.shape}, which contradicts --scale-axis {axis}. Leave that out: "
                "it is for a plain list."
            )
        return values
    fitting = [dim for dim, size in enumerate(shape) if size == len(values)]
    if axis is None and len(fitting) == 1 and not _has_header(path):  # text has no way to give a shape
        axis = fitting[0]
    if axis is None and not fitting:
        raise LayoutError(
            f"{path} is a list of {len(values)} numbers, and no dim of {shape} has that size. If each is for a group, "
            "pass --group-shape, with an array of the tensor's rank or with --scale-axis."
        )
    if axis is None or not -len(shape) <= axis < len(shape):
        choices = " or ".join(map(str, fitting)) or "with one of its dims"
        raise LayoutError(
            f"{path} is a list of {len(values)} numbers, which does not say which dim of {shape} it runs along. "
            f"Pass --scale-axis {choices}."
        )
    return values.reshape([-1 if dim == axis % len(shape) else 1 for dim in range(len(shape))])


def single(text: str, flag: str, shape: tuple[int, ...]) -> float:
    """For a flag that takes no array."""
    if isinstance(values := _given(text, flag, shape), np.ndarray):
        raise LayoutError(
            f"Here {flag} takes one number, and {text} holds {values.size}. Give one, or a reference that is quantised "
            "as the dump is."
        )
    return values


def _given(text: str, flag: str, shape: tuple[int, ...]) -> float | Array:
    if (number := parse_number(text)) is not None:
        if flag == "--scale" and not 0 < abs(number) < math.inf:
            raise LayoutError(f"--scale {text} would erase every value. A scale is finite and not 0.")
        return number
    path = Path(text)
    if not path.is_file():
        raise FileError(f"{flag} takes a number or a file of numbers, and {text!r} is neither.")
    values = _stored(path, flag, shape) if _has_header(path) else read_table(path, shape)
    if not (finite := np.isfinite(values)).all():
        at = tuple(map(int, np.unravel_index(finite.argmin(), values.shape)))
        raise FileError(f"{path} holds {values[at]} at {list(at)}, and {flag} takes finite numbers. Mend it.")
    return _given(repr(values.item()), flag, shape) if values.size == 1 else values


def _has_header(path: Path) -> bool:
    return bool(kind_of(path)) or raw.note_path(path).exists()


def _stored(path: Path, flag: str, shape: tuple[int, ...]) -> Array:
    entries = list(contents_of(path).entries.values())
    if len(entries) != 1:
        raise FileError(
            f"The file for {flag} must hold one tensor, and {path} holds {len(entries)}. Take it out first, as in: "
            f"restride convert {path} --tensor NAME -o scales.npy"
        )
    check_described(entries[0], f"For {flag}, save the numbers as f32.")
    tensor = in_memory(entries[0], Description())
    if tensor.layout.is_overlapping and tensor.layout.size > math.prod(shape):
        raise FileError(f"{path} is {tensor.layout}, which has more numbers than {shape} has elements. Check the name.")
    values: Array = ascontiguous(tensor, "f64")
    return values
