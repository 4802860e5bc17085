"""Advice for a conversion whose source has unexpected values in its padding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from restride.errors import Error, warn
from restride.files.describing import Description, layout_of
from restride.files.entry import TensorEntry
from restride.files.memory_maps import release
from restride.files.reading import MappedTensor, map_tensor
from restride.files.truncation import check_intact
from restride.files.writing import PIECE_BYTES
from restride.layout import Layout
from restride.layout.pieces import pieces
from restride.notation import is_full_layout, parse_full_layout
from restride.notation.catalogue import VENDOR_ALIASES, Format
from restride.notation.text import cleaned
from restride.notation.vendors import find_format
from restride.ops.padding import check_padding
from restride.runtime.scalars import fill_bits, value_of_bits
from restride.tensor import Tensor


def warn_of_dirty_padding(entry: TensorEntry, said: Description, fills: Iterable[Any]) -> None:
    """Padding that holds neither zeros nor one of `fills` may be data. A note leaves no doubt about the shape."""
    row, layout = _row_of(said.format), layout_of(entry, said)
    if not layout.is_padded or (entry.layout_metadata and not said.as_bytes) or (row and row.fill == "any"):
        return
    expected = {0, layout._fill}
    for fill in fills:
        with contextlib.suppress(Error):  # it may be meant for another type
            expected.add(fill_bits(fill, layout.dtype))
    source = map_tensor(entry, said)
    is_clean = any(_is_padded_with(source, bits) for bits in sorted(expected))
    check_intact()
    if not is_clean:
        warn(
            f"The padding of {entry}, read as {layout}, is dirty. Padding is not converted, so check the shape and "
            "the format in case it holds data. 'restride check' lists the dirty slots."
        )


def _is_padded_with(source: MappedTensor, bits: int) -> bool:
    """A piece at a time, each over its own bytes alone, since `check_padding` takes memory for all that it is given."""
    tensor, dtype = source.tensor, source.tensor.dtype
    fill = value_of_bits(bits, dtype)
    for piece in pieces([tensor.layout], PIECE_BYTES // dtype.itemsize):
        part = tensor.layout[piece]
        before = part.lowest // 2 * 2  # slots, in whole bytes
        moved = Layout(part.shape, blocks=part.written_blocks, offset=part.offset - before, dtype=dtype)
        report = check_padding(Tensor(tensor._memory[dtype.nbytes(before) :], moved, exact=False), fill)
        release(source.memory)
        if not report:
            return False
    return True


def _row_of(text: str | Layout | None) -> Format | None:
    """The catalogue's row for a format or a whole layout that is known to parse."""
    if not isinstance(text, str):
        return None
    format = parse_full_layout(text)[0].format or "" if is_full_layout(text) else text
    vendor, _, name = (cleaned(word) for word in format.lower().partition(",")[0].partition(":"))
    return find_format(VENDOR_ALIASES.get(vendor, vendor), name)
