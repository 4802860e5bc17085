"""Applying a line pasted from another program's log to a file's values: their type, scale and zero point."""

from __future__ import annotations

from restride.errors import LayoutError, Option
from restride.files.describing import Description
from restride.files.entry import TensorEntry
from restride.layout import Layout
from restride.notation import parse_log_line
from restride.notation.log_lines import Quantization


def check_type_is_known(entry: TensorEntry, description: Description, layout: Layout) -> None:
    """Refuse to read values by a line that gives only a width, as CuTe's pointers and MLIR's signless integers do."""
    line = description.log_line
    stored_dtype = None if description.as_bytes else entry.element_dtype
    is_type_given_elsewhere = description.dtype is not None or stored_dtype is layout.dtype
    if line and len(line.types) > 1 and not is_type_given_elsewhere:
        raise LayoutError(
            f"The line says only that the elements are {layout.dtype.bits} bits wide, so the values of {entry} cannot "
            f"be read. Write 'TYPE[{','.join(map(str, layout.shape))}]:LINE'",
            [" or add ", Option("--dtype", "TYPE")],
            f", where TYPE is one of {', '.join(map(str, line.types))}.",
        )


def quantization_of(format: str | Layout | None, layout: Layout) -> Quantization | None:
    """Return the scale and the zero point that `format` states, if it is a pasted line and `layout` holds integers."""
    line = parse_log_line(format) if isinstance(format, str) and layout.dtype.is_integer else None
    return line.quantization if line else None
