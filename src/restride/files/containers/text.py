"""A tensor as numbers in text, in storage order. They have no type until they are given one."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.dtypes import DTYPES, DType
from restride.errors import FileError
from restride.files.entry import LONE_NAME, Contents, TensorEntry, packed_bytes
from restride.files.text_tables import read_table
from restride.floats import integer_range, largest
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder

SUFFIXES = (".txt", ".csv", ".tsv", ".json")
_EXACT = 2**53  # whole numbers from here on may have been rounded as they were read


def read(path: Path, dtype: DType = DTYPES["f64"], *, flat: bool = False) -> Contents:
    """Rows of one length make a matrix, unless it is to be `flat`."""

    def check(word: str, number: float) -> None:
        if "x" in word.lower() and not dtype.is_integer:
            raise FileError(f"{word[:40]!r} may be the bits of a float. Give the file an integer type, or decimals.")

    numbers = read_table(path, (), check=check, ragged=True)
    _check_held(numbers, dtype, path)
    memory = packed_bytes(reorder(numbers, dtype=dtype))
    shape = (numbers.size,) if flat else numbers.shape
    return Contents(
        {LONE_NAME: TensorEntry(path, LONE_NAME, 0, len(memory), "text", dtype, shape, fetch=lambda: memory)}
    )


def _check_held(numbers: Array, dtype: DType, path: Path) -> None:
    if dtype.family == "complex":
        raise FileError(f"{path} is real numbers in text, which may or may not be parts of {dtype}. Read it as floats.")
    if dtype.family == "float":
        wrong = np.isfinite(numbers) & (np.abs(numbers) > 1.001 * largest(dtype))
        if dtype.bits <= 8 and (numbers == np.floor(numbers)).all():  # they may be its codes, and not its values
            wrong |= ascontiguous(reorder(numbers, dtype=dtype), "f64") != numbers
    else:
        least, greatest = integer_range(dtype) if dtype.is_integer else (0, 1)
        wrong = ~(
            (numbers >= max(least, 1 - _EXACT))
            & (numbers <= min(greatest, _EXACT - 1))
            & (numbers == np.floor(numbers))
        )
    if wrong.any():
        at = int(wrong.argmax())
        raise FileError(
            f"Number {at + 1} in {path} is {numbers.flat[at]:.17g}, which cannot be read as {dtype}. Check the type."
        )
