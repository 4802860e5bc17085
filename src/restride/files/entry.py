"""What all file formats have in common: where a tensor's bytes are, and the note that says what they mean.

A note is JSON. Whatever a version of it has once meant, it must go on meaning.

    {"restride": 1, "layout": "f32[2,17,5,5]:aBcd16b"}
    {"restride": 1, "layout": "s8[2,5,5,17]:aDbc16d", "axes": "nhwc", "fill": "0x80"}
    {"restride": 1, "layouts": {"conv1.weight": "f32[64,3,7,7]:ABcd16b16a"}, "axes": {"conv1.weight": "oihw"}}
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from restride.arrays import Array
from restride.dtypes import DTYPES, DType
from restride.errors import Error, FileError, LayoutError
from restride.layout import Layout
from restride.notation import check_axes
from restride.ops.reorder import reorder
from restride.support.texts import escaped, excerpt
from restride.tensor import Tensor

NOTE_VERSION = 1
LONE_NAME = "tensor"  # of the one tensor in a file that gives it no name


class Note(NamedTuple):
    layout: Layout
    axes: str | None = None
    fill: str | None = None  # the padding's bits, in hex

    def fields(self) -> dict[str, str]:
        return {key: str(value) for key, value in self._asdict().items() if value is not None}


class QuantizedParts(NamedTuple):
    """What a quantised tensor is stored as."""

    stored: Mapping[str, TensorEntry]
    scheme: str = ""  # if it is one of ours
    group_shape: Any = None


@dataclass(frozen=True)
class TensorEntry:
    """One member of a file. Its bytes lie there from `start`, unless it has `fetch` or `parts`.

    A quantised tensor passes for the row-major f32 that it stands for.
    """

    path: Path
    name: str
    start: int
    nbytes: int
    type_name: str = ""  # as the header spells it
    dtype: DType | None = None  # None for bare bytes, and for a type that we lack
    shape: tuple[int, ...] | None = None  # of the stored array. None in a raw file.
    layout_metadata: Note | None = None
    fortran: bool = False
    swapped: bool = False
    fetch: Callable[[], Array] | None = None  # gives its bytes, by inflating, parsing or decoding
    parts: QuantizedParts | None = None
    lies_as: Layout | None = None  # if it was saved as a view, of which a row-major copy is fetched
    refusal: str = ""  # why it cannot be read, though others in its file can

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.stored.values()) if self.parts else self.nbytes

    def __str__(self) -> str:
        return escaped(self.path if self.name == LONE_NAME else f"{self.name!r} in {self.path}")


class Contents(NamedTuple):
    entries: dict[str, TensorEntry]
    metadata: Mapping[str, str] | None = None
    is_single_tensor: bool = True  # whether it is one tensor rather than a collection
    quantized: Mapping[str, TensorEntry] = {}  # those that we saved, whose parts are among the entries
    shards: Mapping[Path, Contents] = {}  # if it came from a folder or an index
    index_path: Path | None = None

    @property
    def members(self) -> dict[str, TensorEntry]:
        """With the parts of each quantised tensor taken together."""
        parts = {part.name for each in self.quantized.values() if each.parts for part in each.parts.stored.values()}
        return {name: entry for name, entry in self.entries.items() if name not in parts} | dict(self.quantized)


def packed_bytes(x: Any) -> Array:
    """Those of an array or a tensor in row-major order, with no copy if it lies so."""
    tensor = x if isinstance(x, Tensor) else Tensor(x)
    memory: Array = (tensor if tensor.layout.is_contiguous and not tensor.layout.offset else reorder(tensor))._memory
    return memory[: tensor.dtype.nbytes(tensor.layout.size)]


def stored_as(layout: Layout) -> tuple[DType, tuple[int, ...]]:
    """The type and shape of the storage array."""
    if layout.dtype.bits < 8:
        return DTYPES["u8"], (layout.nbytes,)
    return layout.dtype, (layout._slot_count,) if layout.lowest and layout.span else layout.storage_shape


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def is_plain(layout: Layout) -> bool:
    """Whether the storage array is the tensor itself."""
    return layout.is_contiguous and not layout.lowest and layout.storage_shape == layout.shape


def note_text(**fields: object) -> str:
    return json.dumps({"restride": NOTE_VERSION, **fields})


def parse_note(text: str, field: str, kind: type, path: Path) -> dict[str, Any]:
    try:
        note = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"The layout note of {path} is not JSON ({error}). Mend it or remove it.") from None
    version = note.get("restride") if isinstance(note, dict) else None
    if type(version) is int and version > NOTE_VERSION:
        raise FileError(f"The layout note of {path} has version {version}, from a later release. Upgrade restride.")
    if version != NOTE_VERSION or not isinstance(note.get(field), kind):
        raise FileError(f'The layout note of {path} lacks "restride": {NOTE_VERSION} or its "{field}". Mend it.')
    return dict(note)


def as_note(fields: Mapping[str, Any], path: Path) -> Note:
    if odd := [key for key in Note._fields if not isinstance(fields.get(key), str | None)]:
        raise FileError(f'The layout note of {path} is damaged: its "{odd[0]}" must be text. Mend it.')
    try:
        note = Note(Layout.parse(fields["layout"]), fields.get("axes"), fields.get("fill"))
        if note.axes is not None:
            check_axes(note.axes, note.layout.ndim)
        if note.fill is not None and not re.fullmatch("0x[0-9a-fA-F]{1,32}", note.fill):
            raise LayoutError(f'Its fill is {note.fill!r}, and must be bits, as in "0x80".')
        return note
    except Error as error:
        # Only the parser's own lines, which point at a fault, may stay lines.
        reason = excerpt(error, keep="" if "\n" in str(fields["layout"]) else "\n")
        raise FileError(f"The layout note of {path} is damaged. {reason}") from None


def check_note(entry: TensorEntry) -> TensorEntry:
    """A tool that does not know the note may have changed the array and left the note as it was."""
    if entry.layout_metadata is None or entry.shape is None:
        return entry
    layout = entry.layout_metadata.layout
    dtype, shape = stored_as(layout)
    same_shape = squeezed(shape) == squeezed(entry.shape)
    if not (same_shape and entry.dtype in (dtype, None) and entry.nbytes == layout.nbytes and not entry.fortran):
        raise FileError(
            f"The note of {entry} says {layout}, which is stored as {dtype}{list(shape)}, but the header says "
            f"{entry.dtype or entry.type_name}{list(entry.shape)}. One was changed without the other: pack it again."
        )
    return entry
