"""Fills, scales and zero points as a command line gives them: a number, or a file of them."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType, as_dtype
from restride.errors import FileError, LayoutError, using_flags
from restride.files import containers
from restride.files.containers import raw
from restride.files.describing import Description, check_self_describing
from restride.files.entry import TensorEntry
from restride.files.reading import contents_of, read_into_memory, select_entry
from restride.files.text_tables import parse_number, read_table
from restride.layout import Layout
from restride.ops.contiguous import ascontiguous
from restride.tensor import Tensor


class ScaleOptions(NamedTuple):
    """What else is known of a scale."""

    of: DType | None = None  # the type of the quantised values
    name: str | None = None  # of the member that holds it, in a checkpoint
    dtype: str | None = None  # that its bytes or codes are of


def read_parameter(
    text: str, flag: str, shape: tuple[int, ...], axis: int | None, scaling: ScaleOptions | None = None
) -> Any:
    """A number, or an array for a tensor of `shape`. A plain list runs along `axis`. A zero point has no `scaling`."""
    values = _given(text, flag, shape, scaling)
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


def read_scalar_parameter(text: str, flag: str, shape: tuple[int, ...]) -> float:
    """For a flag that takes no array."""
    if isinstance(values := _given(text, flag, shape, ScaleOptions() if flag == "--scale" else None), np.ndarray):
        raise LayoutError(
            f"Here {flag} takes one number, and {text} holds {values.size}. Give one, or a reference that is quantised "
            "as the dump is."
        )
    return values


@using_flags({"as_bytes=True": None, "layout=": None})  # Those options describe the tensor, not its scales.
def _given(text: str, flag: str, shape: tuple[int, ...], scaling: ScaleOptions | None) -> float | Array:
    path, number = Path(text), parse_number(text)
    wanted = as_dtype(scaling.dtype) if scaling and scaling.dtype else None
    if number is not None and wanted != "e8m0":
        _check_written_as(wanted, np.array([number]), text)
        if flag == "--scale" and not 0 < abs(number) < math.inf:
            raise LayoutError(f"--scale {text} would erase every value. A scale is finite and not 0.")
        return number
    if number is None and not os.path.exists(path):
        raise FileError(f"{flag} takes a number or a file of numbers, and {text!r} is neither.")
    if number is None and wanted and not _has_header(path) and containers.detect_format(path) == "raw":
        tensor = read_into_memory(
            select_entry(contents_of(path), None, path),
            Description("a", (path.stat().st_size // wanted.itemsize,), wanted),
        )
    elif number is None and _has_header(path):
        tensor = _stored(path, flag, shape, scaling, wanted)
    else:
        numbers = read_table(path, shape) if number is None else np.array([number], np.float64)
        if scaling and not wanted and number is None and np.isin(numbers, range(64, 192)).all():
            raise _ambiguous_bytes(f"The scales in {path} look like bytes", scaling)
        _check_written_as(wanted, numbers, text)
        is_e8m0 = wanted == "e8m0"
        tensor = Tensor(numbers.astype(np.uint8), Layout(numbers.shape, dtype="e8m0")) if is_e8m0 else Tensor(numbers)
    values: Array = ascontiguous(tensor, "f64")
    if not (finite := np.isfinite(values)).all() and (tensor.dtype != "e8m0" or values.size == 1):
        at = tuple(map(int, np.unravel_index(finite.argmin(), values.shape)))
        raise FileError(f"{path} holds {values[at]} at {list(at)}, and {flag} takes finite numbers. Mend it.")
    return _given(repr(values.item()), flag, shape, None) if values.size == 1 else values


def _has_header(path: Path) -> bool:
    return containers.detect_format(path) not in ("raw", "text") or raw.note_path(path).exists()


def _check_written_as(dtype: DType | None, numbers: Array, source: str) -> None:
    """Refuse a --scale-dtype that cannot apply to numbers in text, which are either values or e8m0's bytes."""
    if dtype in ("e8m0", "u8"):
        if not np.isin(numbers, range(256)).all():
            raise LayoutError(
                f"With --scale-dtype {dtype}, {source} must be its bytes, from 0 to 255. If it has the scales, leave "
                "that out."
            )
    elif dtype not in (None, "f32", "f64"):
        raise LayoutError(f"--scale-dtype {dtype} is for a binary file, and {source} is text. Leave it out.")


def _stored(
    path: Path, flag: str, shape: tuple[int, ...], scaling: ScaleOptions | None, wanted: DType | None
) -> Tensor:
    contents, name = contents_of(path), scaling.name if scaling else None
    if name is None and (count := len(contents.members)) != 1:
        mend = (
            "Name it with --scale-tensor"
            if flag == "--scale"
            else f"Take it out first, as in: restride convert {path} --tensor NAME -o numbers.npy"
        )
        raise FileError(f"The file for {flag} must hold one tensor, and {path} holds {count}. {mend}")
    if name is not None and contents.is_single_tensor:
        raise FileError(f"{path} is one tensor, with none called {name!r}. Give the scales' own file with --scale.")
    entry = select_entry(contents, name, path)
    if (
        scaling
        and wanted is None
        and (entry.layout_metadata.layout.dtype if entry.layout_metadata else entry.dtype) == "u8"
    ):
        raise _ambiguous_bytes(f"The scales of {entry} are U8", scaling)
    entry = _retyped(entry, wanted) if wanted else entry
    check_self_describing(
        entry, f"For {flag}, save the numbers as f32{', or give --scale-dtype' * bool(scaling and scaling.of)}."
    )
    tensor = read_into_memory(entry)
    if tensor.layout.is_overlapping and tensor.layout.size > math.prod(shape):
        raise FileError(f"{path} is {tensor.layout}, which has more numbers than {shape} has elements. Check the name.")
    return tensor


def _ambiguous_bytes(cause: str, scaling: ScaleOptions) -> LayoutError:
    """`guess` has no --scale-dtype, and is the one command that does not know the type of the values."""
    fix = "For powers of two pass --scale-dtype e8m0, and for plain numbers --scale-dtype u8."
    return LayoutError(
        f"{cause}, which is how MX checkpoints store powers of two. ",
        fix if scaling.of else "Give the scale as a number.",
    )


def _retyped(entry: TensorEntry, dtype: DType) -> TensorEntry:
    """Unsigned integers and voids may be the bits of any type that is as wide."""
    held, count = (
        entry.layout_metadata.layout.dtype if entry.layout_metadata else entry.dtype,
        math.prod(entry.shape or ()),
    )
    if held is dtype:
        return entry
    if not (held.family == "unsigned" and held.bits == dtype.bits if held else entry.nbytes * 8 == count * dtype.bits):
        raise LayoutError(f"--scale-dtype says {dtype}, but {entry} holds {held or entry.type_name}. Leave it out.")
    if not (note := entry.layout_metadata):
        return replace(entry, dtype=dtype)
    return replace(entry, dtype=dtype, layout_metadata=note._replace(layout=note.layout._reinterpreted(dtype)))
