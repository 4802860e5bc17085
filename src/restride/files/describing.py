"""A member's layout, from what its file says of it and what the user does. The two must agree."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from restride.dtypes import DType, as_dtype
from restride.errors import FileError, LayoutError, Option
from restride.files.containers import raw
from restride.files.entry import TensorEntry, squeezed
from restride.inspect.byte_lengths import fits, layouts_that_fit
from restride.layout import Layout
from restride.notation import Pitch, has_type_and_shape, is_full_layout, parse_log_line, rename_tag_letters, rknn
from restride.notation.log_lines import LogLine

_LAYOUT, AS_BYTES, _SKIP = Option("layout="), Option("as_bytes=True"), Option("skip_bytes=")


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

    @property
    def bare_line(self) -> LogLine | None:
        """The facts in `format`, if it is a pasted line with no type and shape of the user's in front of it."""
        return (
            parse_log_line(self.format)
            if isinstance(self.format, str) and not has_type_and_shape(self.format)
            else None
        )


def check_self_describing(entry: TensorEntry, mend: str) -> None:
    """For a file that no option can describe: that it says its own type and shape."""
    if entry.refusal:
        raise FileError(entry.refusal)
    if entry.layout_metadata is None and entry.dtype is None:
        held = f"holds {entry.type_name}, which is no type that we know" if entry.type_name else "has no layout note"
        raise FileError(f"{entry} {held}. {mend}")


def axes_of(entry: TensorEntry, said: Description) -> str | None:
    noted = entry.layout_metadata.axes if entry.layout_metadata and not said.as_bytes else None
    if noted and said.axes not in (None, noted):
        raise LayoutError(
            f"The note of {entry} calls its dims {noted!r}, which contradicts --axes {said.axes}. Leave --axes out."
        )
    return noted or said.axes


def layout_of(entry: TensorEntry, said: Description) -> Layout:
    if entry.refusal:
        raise FileError(entry.refusal)
    said = replace(said, axes=axes_of(entry, said))
    if said.as_bytes:
        entry = replace(entry, dtype=None, shape=None, layout_metadata=None)
    if isinstance(said.format, str):
        said = replace(said, format=rknn.for_dump(said.format, entry.nbytes - said.skip_bytes))
    layout = described(entry, said)
    if entry.layout_metadata is None:
        _check_shape_is_known(said, layout)
    for name, given, known in (
        ("--shape", said.shape, layout.shape),
        ("--dtype", said.dtype and as_dtype(said.dtype), layout.dtype),
    ):
        if given is not None and given != known:
            raise LayoutError(f"{name} says {given}, but {entry} is {layout}. Leave {name} out, or mend it.")
    if entry.layout_metadata is not None and (layout != entry.layout_metadata.layout or said.skip_bytes):
        remove = f", or remove {raw.note_path(entry.path)} if it is stale" * (entry.shape is None)
        raise LayoutError(
            f"The note of {entry} says {entry.layout_metadata.layout}, which contradicts ",
            _SKIP if said.skip_bytes else str(layout),
            f". Leave the description out{remove}.",
        )
    if entry.layout_metadata is not None:  # an equal layout may differ in its trailing padding and its fill
        layout = entry.layout_metadata.layout
    if entry.lies_as is not None and said.format is not None:
        if layout.rebased() != entry.lies_as.rebased():
            raise LayoutError(
                f"{entry} is a view that lies as {entry.lies_as}, and not as {layout}. Leave ", _LAYOUT, " out."
            )
        layout = Layout(layout.shape, dtype=layout.dtype)
    elif entry.layout_metadata is None and entry.shape is not None and said.format is not None:
        _check_header(entry, entry.shape, layout)
    if not 0 <= said.skip_bytes <= (entry.nbytes if entry.shape is None else 0):
        raise LayoutError(
            Option("skip_bytes=", str(said.skip_bytes)), f" does not fit {entry}: it is for a header in a raw dump."
        )
    held = entry.nbytes - said.skip_bytes
    if not (fits(layout, held) or (said.allow_trailing and held > layout.nbytes)):
        if entry.layout_metadata is not None:
            raise FileError(
                f"{entry} has {held} bytes, but its note says {layout}, which needs {layout.nbytes}. Check whether it "
                f"was cut short, or remove {raw.note_path(entry.path)} if that is stale."
            )
        others = [f"\n  {text}" for text in layouts_that_fit(layout, held)]
        is_data = entry.shape is not None or raw.may_be_data(entry.path)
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
            surplus * (held > layout.nbytes)
            if is_data
            else "\nIt looks like text, an archive or a pickle, and not like raw bytes.",
        )
    return layout


def _check_shape_is_known(said: Description, layout: Layout) -> None:
    """Refuse a line whose sizes are only upper bounds, since unused slots would be read as elements."""
    line = said.bare_line
    if line and line.shape_caveat and said.shape is None:
        sizes = ",".join(map(str, layout.shape))
        raise LayoutError(
            f"{line.shape_caveat} Put the true type and shape in front of the line",
            [", or add ", Option("--shape")],
            f". To read every slot, write '{layout.dtype}[{sizes}]:LINE'.",
        )


def _check_stored_type(entry: TensorEntry, dtype: DType) -> None:
    """Refuse a type that contradicts the header. Unsigned integers may hold the bits of a float that NumPy lacks."""
    if entry.dtype is None or entry.dtype is dtype:
        return
    numpy_lacks_it = dtype.family == "float" and dtype not in ("f16", "f32", "f64")
    if not (entry.dtype.family == "unsigned" and numpy_lacks_it):
        raise LayoutError(
            f"{entry} holds {entry.dtype}, not {dtype}. To convert it, use ",
            Option("restride.reorder"),
            ".",
            [f"\nIf its bits are meant as {dtype}, pass ", AS_BYTES, " and a whole layout with ", _LAYOUT, "."],
        )


def _check_header(entry: TensorEntry, shape: tuple[int, ...], layout: Layout) -> None:
    """That the stored array, as NumPy shows it, can be the storage of `layout`."""
    anyway = ["\nIf the header is wrong and its bytes are meant, pass ", AS_BYTES, "."]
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
            ["\nIf it is meant for the array as NumPy shows it, pass ", AS_BYTES, "."],
        )
    same_items = entry.nbytes == math.prod(shape) * layout.dtype.itemsize and layout.dtype.bits >= 8
    same_items = same_items or (entry.type_name == "<V1" and entry.dtype is layout.dtype)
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


def described(entry: TensorEntry, said: Description) -> Layout:
    if isinstance(said.format, Layout) or (said.format is not None and is_full_layout(said.format)):
        return layout_from_format(said.format, said.shape, said.dtype or entry.dtype, said.axes, said.pitch)
    if said.format is None and said.pitch is None and entry.layout_metadata is not None:
        return entry.layout_metadata.layout
    dtype = said.dtype or (entry.layout_metadata.layout.dtype if entry.layout_metadata else entry.dtype)
    if said.format is None and said.pitch is None and entry.shape is not None:
        if dtype is None:
            raise FileError(
                f"{entry} holds {entry.type_name}, which says no type that we know. Give it with ",
                [Option("--dtype"), " or in "],
                _LAYOUT,
                ".",
            )
        _check_stored_type(entry, as_dtype(dtype))
        plain = (
            Layout(entry.shape[::-1], dtype=dtype).transpose() if entry.fortran else Layout(entry.shape, dtype=dtype)
        )
        if plain.nbytes != entry.nbytes:
            raise FileError(f"{entry} holds items of {entry.type_name}, which are not as wide as {plain.dtype}.")
        return plain
    shape = entry.layout_metadata.layout.shape if said.shape is None and entry.layout_metadata else said.shape
    if shape is None and (line := said.bare_line):
        shape = line.shape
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
    return layout_from_format(said.format, shape, dtype, said.axes, said.pitch)


def layout_from_format(
    format: str | Layout | None,
    shape: tuple[int, ...] | None,
    dtype: object,
    axes: str | None,
    pitch: Pitch | int | None,
) -> Layout:
    """From a format or a whole layout. A pitch that names no dim is that of an image's or a matrix's rows.

    A whole layout has its own shape and type. But where a pasted line leaves room for those that are given, they count.
    """
    if isinstance(format, Layout):
        return format
    if isinstance(pitch, int):
        plain = layout_from_format(format, shape, dtype, axes, None)
        if plain.ndim == 2:
            return layout_from_format(format, shape, dtype, axes, {plain._order[0] if plain._order else 0: pitch})
        pitch = {"h": pitch}
    if format is not None and is_full_layout(format):
        whole, line = Layout.parse(format, axes=axes, pitch=pitch), parse_log_line(format)
        if not line or has_type_and_shape(format):
            return whole
        shape = shape if shape and line.accepts_shape(shape) else whole.shape
        dtype = dtype if dtype and as_dtype(dtype) in line.types else whole.dtype
    assert shape is not None
    if format is not None and axes is not None:
        format = rename_tag_letters(format, len(shape), axes)
    return Layout(shape, format, dtype=dtype, axes=axes, pitch=pitch)
