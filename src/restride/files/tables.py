"""Numbers in text, as people, programs and spreadsheets write them."""

from __future__ import annotations

import array
import codecs
import io
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.errors import FileError
from restride.texts import text_of

MOST_TEXT_BYTES = 64 << 20
Check = Callable[[str, float], None]  # of a word, and the number that it is

_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)", re.I | re.ASCII)
_DECIMAL_COMMA = re.compile(r'[0-9],[0-9]+[;"\t]|[;\t]-?[0-9]+,[0-9]|^\s*-?0,[0-9]+\s*$')
_WORD = re.compile(r"[^\s,;\"']+")
# What follows the # of a cell such as #DIV/0!, #NAME? or #N/A, in any language, when it is the whole cell.
_SPREADSHEET_ERROR = re.compile(
    r"(?!TODO|FIXME|NOTE)([¡¿]?[^\W\d][\w/]{1,20}[!?]|\w/\w|N\.?[AVBD]\.?|GETTING_DATA)(?=[\"']?\s*(?:$|[-,;#0-9]))"
)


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


def _check_finite(word: str, number: float) -> None:
    if not math.isfinite(number):
        raise FileError(f"{word[:40]!r} is not finite, as a scale or a zero point must be. Mend it.")


def read_table(path: Path, shape: tuple[int, ...], *, check: Check = _check_finite, ragged: bool = False) -> Array:
    """A JSON array, or lines of numbers, for a tensor of `shape`. One row or one column is a plain list.

    So are rows of different lengths, if they may be `ragged`.
    """
    with open(path, "rb") as file:
        head = file.read(4096)
    if re.search(rb"[\0-\x08\x0e-\x1f]", head) and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError(
            f"{path} is raw bytes, which say neither their type nor their shape. Make a .npy of it first, as in: "
            f"restride convert {path} --from 'f32[{path.stat().st_size // 4}]' -o scales.npy"
        )
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise FileError(f"{path} has over {MOST_TEXT_BYTES} bytes, the most for numbers in text. Save them as a .npy.")
    text = text_of(path, MOST_TEXT_BYTES)
    return _from_json(text, path) if text.lstrip().startswith("[") else _from_lines(text, path, shape, check, ragged)


def _from_json(text: str, path: Path) -> Array:
    try:
        if (nested := np.array(json.loads(text))).dtype.kind in "if":
            return nested.astype(np.float64)
    except (ValueError, RecursionError):
        pass
    raise FileError(f"{path} starts with '[', but is not a JSON array of numbers with rows of one length.")


def _from_lines(text: str, path: Path, shape: tuple[int, ...], check: Check, ragged: bool) -> Array:
    numbers, width, doubt, is_even = array.array("d"), 0, None, True
    empty, first_empty, gap = 0, 0, 0  # of rows with only separators, which spreadsheets write around a table
    for at, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip() and not line.strip(",;\"' \t\n"):
            empty, first_empty, gap = empty + 1, first_empty or at, gap or at * bool(width)
            continue
        try:
            row, loose = _row(line.rstrip("\n"), check)
            is_even &= not row or width in (0, len(row))
            if not (is_even or ragged):
                raise FileError(f"it has {len(row)} numbers, and those above have {width}. Give all the same count.")
        except FileError as error:
            raise FileError(f"{path}, line {at}: {error}") from None
        if row and gap:
            raise _empty_row(path, gap)
        numbers.extend(row)
        width, doubt = width or len(row), doubt or ((at, loose) if loose else None)
    if not width:
        raise FileError(f"{path} holds no numbers. Give them with commas, spaces or line ends between.")
    table = np.array(numbers).reshape(-1, width if is_even else 1)
    if empty and _fits(len(table) + empty, width, shape):
        raise _empty_row(path, first_empty)
    if doubt and _fits(len(table), width + doubt[1], shape):
        raise FileError(
            f"{path}, line {doubt[0]}: the separator at its edge may mark an empty cell, with which the numbers would "
            f"fit {shape}. Fill the cell, or remove the separator."
        )
    return table.reshape(-1) if 1 in table.shape else table


def _fits(rows: int, cols: int, shape: tuple[int, ...]) -> bool:
    return rows * cols in shape if 1 in (rows, cols) else (rows, cols) == shape


def _empty_row(path: Path, at: int) -> FileError:
    return FileError(f"{path}, line {at}: cell 1 is empty, as is its whole row. Fill it, or remove the line.")


def _row(line: str, check: Check = _check_finite) -> tuple[list[float], int]:
    r"""A line's numbers, and how many separators at its edges may be either a habit or empty cells.

    >>> _row("1, 1/2  # two"), _row("1, 2,"), _row("\t1\t2\t")
    (([1, 0.5], 0), ([1, 2], 1), ([1, 2], 2))
    """
    data, marked, comment = line.partition("#")
    if (failed := _SPREADSHEET_ERROR.match(comment)) and failed[1].isupper():
        raise FileError(f"#{failed[1]} is a spreadsheet's error. Mend the cell, or start a comment with '# '.")
    if not (inner := data.strip()):
        return [], 0
    if "." not in data and _DECIMAL_COMMA.search(inner):
        raise FileError(f"{inner[:40]!r} seems to have a decimal comma. Use a point.")
    if "," in inner or ";" in inner:
        loose = int(inner[-1] in ",;")
        cells = re.split("[,;]", inner[: len(inner) - loose])
    else:
        cells = inner.split("\t")
        loose = (data.rstrip() if marked else data).count("\t") - inner.count("\t") if len(cells) > 1 else 0
    row = []
    for at, cell in enumerate(cells, 1):
        if not (words := _WORD.findall(cell)) or '""' in cell:
            raise FileError(f"cell {at} is empty. Fill it, or remove its separator.")
        for word in words:
            if (number := parse_number(word)) is None:
                raise FileError(f"{word[:40]!r} is not a number. Start a comment with #.")
            check(word, number)
            row.append(number)
    return row, loose
