"""Numbers in text, as people, programs and spreadsheets write them."""

from __future__ import annotations

import array
import codecs
import contextlib
import csv
import io
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.errors import FileError
from restride.support.texts import lines_of, text_of

MOST_TEXT_BYTES = 64 << 20
Check = Callable[[str, float], None]  # of a word, and the number that it is

_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)", re.I | re.ASCII)
_DECIMAL_COMMA = re.compile(r"^[ \t]*-?0,[0-9]+[ \t]*$", re.MULTILINE)
_GROUPED_DIGITS = re.compile(r"^ *[-+]?[1-9][0-9]{0,2}( [0-9]{3})+(\.[0-9]*)? *$", re.MULTILINE)
_WORD = re.compile(r"[^][ \t\n,;\"']+")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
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


def _starts_as_text(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not _CONTROL.search(head.decode("latin-1"))


def holds_only_numbers(path: Path) -> bool:
    """Return whether the whole file is numbers in text, apart from separators and comments."""
    if not _starts_as_text(path):
        return False
    has_numbers = False
    with open(path, "rb") as file, contextlib.closing(lines_of(file)) as lines:
        for line in lines:
            words = _WORD.findall(line.partition("#")[0])
            if _CONTROL.search(line) or None in map(parse_number, words):
                return False
            has_numbers |= bool(words)
    return has_numbers


def read_table(path: Path, shape: tuple[int, ...], *, check: Check = _check_finite, ragged: bool = False) -> Array:
    """A JSON array, or lines of numbers, for a tensor of `shape`. One row or one column is a plain list.

    So are rows of different lengths, if they may be `ragged`.
    """
    if not _starts_as_text(path):
        raise FileError(
            f"{path} is raw bytes, which say neither their type nor their shape. Make a .npy of it first, as in: "
            f"restride convert {path} --from 'f32[{path.stat().st_size // 4}]' --as-bytes -o numbers.npy"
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


def _delimiter(data: str, suffix: str) -> str:
    r"""Choose the one character that separates the cells of a table. Any other is then part of a cell.

    >>> [_delimiter(text, ".txt") for text in ("1,5;2,5", "1,250\t3", "1,\t2", "1 500")], _delimiter("1 500", ".csv")
    ([';', '\t', ',', ' '], ',')
    """
    if suffix == ".tsv":
        return "\t"
    if ";" in data:
        return ";"
    if re.search(r"[^\s,] *\t[ \t]*[^\s,]", data):
        return "\t"
    if "," in data or (suffix == ".csv" and _GROUPED_DIGITS.search(data)):
        return ","
    return "\t" if re.search(r"^\t+\S", data, re.MULTILINE) else " "


def _from_lines(text: str, path: Path, shape: tuple[int, ...], check: Check, ragged: bool) -> Array:
    text = io.StringIO(text, newline=None).read()
    data = re.sub("#.*", "", text)
    delimiter = _delimiter(data, path.suffix.lower())
    may_be_one_column = delimiter == "," and not re.search(r"\.|,.*,", data)
    if may_be_one_column and (found := _DECIMAL_COMMA.search(data)):
        at = data.count("\n", 0, found.start()) + 1
        raise FileError(
            f"{path}, line {at}: {found[0][:40]!r} may have a decimal comma. "
            "For one number use a point, and for two put a space after the comma."
        )
    numbers = array.array("d")
    width = 0
    is_even = True
    empty_rows = list[int]()  # Spreadsheets write rows of only separators around a table.
    gap = 0  # The line of the first such row that follows numbers.
    open_rows = dict[int, int]()  # For each count of cells, the first line that has so many and ends in a separator.
    full_widths = set[int]()  # The counts of cells in the other rows.
    for at, line in enumerate(io.StringIO(text), 1):
        try:
            if not (cells := _cells(line.rstrip("\n"), delimiter)):
                continue
            if not any(cells):
                empty_rows.append(at)
                gap = gap or (at if width else 0)
                continue
            if cells[-1]:
                full_widths.add(len(cells))
            else:
                open_rows.setdefault(len(cells), at)
                cells.pop()
            row = [_number(cell, column, check) for column, cell in enumerate(cells, 1)]
            is_even &= width in (0, len(row))
            if not (is_even or ragged):
                raise FileError(f"it has {len(row)} numbers, and those above have {width}. Give all the same count.")
        except FileError as error:
            raise FileError(f"{path}, line {at}: {error}") from None
        if gap:
            raise _empty_row(path, gap)
        numbers.extend(row)
        width = width or len(row)
    if count := min(full_widths & open_rows.keys(), default=0):
        raise FileError(f"{path}, line {open_rows[count]}: cell {count} is empty. Fill it, or remove its separator.")
    if not width:
        raise FileError(f"{path} holds no numbers. Give them with commas, spaces or line ends between.")
    table = np.array(numbers).reshape(-1, width if is_even else 1)
    if empty_rows and _fits(len(table) + len(empty_rows), width, shape):
        raise _empty_row(path, empty_rows[0])
    if open_rows and _fits(len(table), width + 1, shape):
        at = min(open_rows.values())
        raise FileError(
            f"{path}, line {at}: the separator at its end may mark an empty cell, with which the numbers would "
            f"fit {shape}. Fill the cell, or remove the separator."
        )
    return table.reshape(-1) if 1 in table.shape else table


def _fits(rows: int, cols: int, shape: tuple[int, ...]) -> bool:
    return rows * cols in shape if 1 in (rows, cols) else (rows, cols) == shape


def _empty_row(path: Path, at: int) -> FileError:
    return FileError(f"{path}, line {at}: cell 1 is empty, as is its whole row. Fill it, or remove the line.")


def _cells(line: str, delimiter: str) -> list[str]:
    r"""Split a line into cells, without its comment. A blank line has none.

    >>> _cells('1, "2,5"  # two', ","), _cells("\t1 500\t", "\t"), _cells("  1   2 ", " ")
    (['1', '2,5'], ['', '1 500', ''], ['1', '2'])
    """
    data, has_comment, comment = line.partition("#")
    if (failed := _SPREADSHEET_ERROR.match(comment)) and failed[1].isupper():
        raise FileError(f"#{failed[1]} is a spreadsheet's error. Fix the cell, or start a comment with '# '.")
    if has_comment or delimiter != "\t":
        data = data.rstrip()
    try:
        cells = next(csv.reader([data.lstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise FileError(f"its cells cannot be told apart ({error}). Check its quotes and separators.") from None
    return [cell.strip().strip("'") for cell in cells]


def _number(cell: str, column: int, check: Check) -> float:
    if not cell:
        raise FileError(f"cell {column} is empty. Fill it, or remove its separator.")
    if (number := parse_number(cell)) is not None:
        check(cell, number)
        return number
    if re.search(r"[0-9][,;'\s]+[-+]?[0-9]", cell):
        raise FileError(
            f"cell {column}, {cell[:40]!r}, has a decimal comma, grouped digits or several numbers. Write numbers as "
            "in 1250.25, with the same separator between all cells."
        )
    raise FileError(f"{cell[:40]!r} is not a number. Start a comment with #.")
