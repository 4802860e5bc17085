"""Fills, scales and zero points as a command line gives them: a number, or a file of them."""

from __future__ import annotations

import codecs
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DType
from restride.errors import FileError, LayoutError
from restride.files import raw
from restride.files.reading import Description, contents_of, kind_of, pick, source_of
from restride.layout import Layout
from restride.ops.reorder import ascontiguous
from restride.runtime.numbers import fill_bits
from restride.tensor import Tensor
from restride.texts import text_of

_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r'[0-9],[0-9]+[;"\t]|[;\t]-?[0-9]+,[0-9]|^\s*-?0,[0-9]+\s*$')


def parse_number(text: str) -> float | None:
    """
    >>> parse_number("-128"), parse_number("2e-2"), parse_number("1/4"), parse_number("0x7F"), parse_number("a")
    (-128, 0.02, 0.25, 127, None)
    """
    top, slash, bottom = text.strip().replace("\N{MINUS SIGN}", "-").partition("/")
    if re.fullmatch(r"[-+]?([0-9]{1,30}|0[xX][0-9a-fA-F]{1,16})", top) and not slash:
        return int(top, 16 if "x" in top.lower() else 10)
    if _NUMBER.fullmatch(top) and (not slash or (_NUMBER.fullmatch(bottom) and float(bottom))):
        return float(top) / float(bottom or 1)
    return None


def fill_value(text: str | None, dtype: DType) -> Any:
    """A hex number gives the bits."""
    if text is None:
        return None
    if re.fullmatch("0[xX][0-9a-fA-F]+", text.strip()):
        if not (bits := int(text, 16)):
            return None
        if bits.bit_length() <= dtype.bits:
            value = Tensor(bits.to_bytes(dtype.itemsize, "little"), Layout(1, dtype=dtype)).unpack().item()
            if fill_bits(value, dtype) == bits:
                return value
        raise LayoutError(f"A fill in hex gives bits, and {text} is no fill of {dtype}. Give its value instead.")
    if "x" in text.lower() or (number := parse_number(text)) is None:
        raise LayoutError(f"--fill takes a number, or bits as in 0x7F, not {text!r}.")
    return number


def parameter(text: str, flag: str, shape: tuple[int, ...], axis: int | None) -> Any:
    """A number, or an array for a tensor of `shape`. A plain list runs along `axis`."""
    if (number := parse_number(text)) is not None:
        if flag == "--scale" and not 0 < abs(number) < math.inf:
            raise LayoutError(f"--scale {text} would erase every value. A scale is finite and not 0.")
        return number
    path = Path(text)
    if not path.is_file():
        raise FileError(f"{flag} takes a number or a file of numbers, and {text!r} is neither.")
    has_header = bool(kind_of(path)) or raw.note_path(path).exists()
    if has_header:
        values: Array = ascontiguous(source_of(pick(contents_of(path), None, path), Description()).tensor, "f64")
    else:
        _check_text(path)
        values = _from_text(text_of(path, 64 << 20), path)
    if values.size == 1:
        return parameter(repr(values.item()), flag, shape, axis)
    if values.ndim != 1 or len(shape) == 1:
        along = [dim for dim, size in enumerate(values.shape) if size > 1]
        if axis is not None and along not in ([axis], [axis + len(shape)]):
            raise LayoutError(
                f"{path} has the shape {values.shape}, which contradicts --scale-axis {axis}. Leave that out: "
                "it is for a plain list."
            )
        return values
    fitting = [dim for dim, size in enumerate(shape) if size == len(values)]
    if axis is None and len(fitting) == 1 and not has_header:  # text has no way to give a shape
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


def _check_text(path: Path) -> None:
    with open(path, "rb") as file:
        head = file.read(4096)
    if re.search(rb"[\0-\x08\x0e-\x1f]", head) and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError(
            f"{path} is raw bytes, which say neither their type nor their shape. Make a .npy of it first, as in: "
            f"restride convert {path} --from 'f32[{path.stat().st_size // 4}]' -o scales.npy"
        )


def _from_text(text: str, path: Path) -> Array:
    if text.lstrip().startswith("["):
        try:
            if (nested := np.array(json.loads(text))).dtype.kind in "if":
                return nested.astype(np.float64)
        except (ValueError, RecursionError):
            pass
        raise FileError(f"{path} starts with '[', but is not a JSON array of numbers with rows of one length.")
    rows = []
    for at, line in enumerate(text.splitlines(), 1):
        if "." not in line and _DECIMAL_COMMA.search(line):
            raise FileError(f"{path}, line {at}: {line.strip()[:40]!r} seems to have a decimal comma. Use a point.")
        words = re.findall(r"[^\s,;\"']+", line.partition("#")[0])
        if bad := [word for word in words if parse_number(word) is None]:
            raise FileError(f"{path}, line {at}: {bad[0][:40]!r} is not a number. Start a comment with #.")
        rows += [[parse_number(word) for word in words]] * bool(words)
    if len({len(row) for row in rows}) != 1:
        raise FileError(f"{path} must hold numbers, the same count on every line.")
    table = np.array(rows, np.float64)
    return table.reshape(-1) if 1 in table.shape else table
