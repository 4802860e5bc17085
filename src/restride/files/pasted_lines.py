"""What a pasted line says of the values in a file: their type, and their scale and zero point."""

from __future__ import annotations

from restride.errors import LayoutError, Option
from restride.files.describing import Description
from restride.files.entry import TensorEntry
from restride.layout import Layout
from restride.notation import parse_log_line
from restride.notation.log_lines import Quantization


def check_type_is_known(entry: TensorEntry, said: Description, layout: Layout) -> None:
    """Refuse to read values by a line that gives only a width, as CuTe's pointers and MLIR's signless integers do."""
    line = said.bare_line
    stored = None if said.as_bytes else entry.layout_metadata.layout.dtype if entry.layout_metadata else entry.dtype
    if line and len(line.types) > 1 and said.dtype is None and stored is not layout.dtype:
        raise LayoutError(
            f"The line says only that the elements are {layout.dtype.bits} bits wide, so the values of {entry} cannot "
            f"be read. Write 'TYPE[{','.join(map(str, layout.shape))}]:LINE'",
            [" or add ", Option("--dtype", "TYPE")],
            f", where TYPE is one of {', '.join(map(str, line.types))}.",
        )


def quantization_of(format: str | Layout | None, layout: Layout) -> Quantization | None:
    """Return the scale and the zero point that `format` states, if it is a line and `layout` holds integers."""
    line = parse_log_line(format) if isinstance(format, str) and layout.dtype.is_integer else None
    return line.quantization if line else None
