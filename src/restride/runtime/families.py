"""Families of calls, which have the same structure and differ in their sizes.

A family's template is made by preparing a call on symbolic extents and strides (`restride.symbolic`). The ordinary
checks, lowering and planners run, and leave guards wherever they branch on a size. A later call that fails the guards
of every template is prepared in Python, and may then give the family another template.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from restride.arrays import Metadata
from restride.cpu.entry_abi import TEMPLATE_BUDGET
from restride.cpu.templates import template_of
from restride.layout import Layout
from restride.layout.words import layout_with, sizes_of, structure_of
from restride.runtime.arguments import Roles
from restride.runtime.calls import Reading, Request
from restride.runtime.launches import LaunchWriter, is_native
from restride.runtime.operands import arguments_of
from restride.symbolic import Trace

MAX_TEMPLATES = 128  # of one family. Each combination of extents that are 1 needs its own, if the call reduces.
_RETRACE_PERIOD = 128  # misses. A trace takes about as long as 10 of them.

Template = tuple[bytes, list[object]]  # with the objects that it names


class Backoff:
    """Decides which of a family's misses are traced.

    Tracing takes several times as long as preparing one call, and a program may never use a second shape. So the first
    miss is not traced. The next few are, and then few, since their templates have not been general enough.
    """

    def __init__(self) -> None:
        self._misses = 0

    def is_due(self) -> bool:
        self._misses += 1
        return self._misses > 1 and (self._misses <= MAX_TEMPLATES or self._misses % _RETRACE_PERIOD == 0)


def traced_template(request: Request, reading: Reading, roles: Roles, constants: bytes) -> Template | None:
    """Return the template of calls like this one, or None if the entry point cannot make them."""
    numbers = [*roles.outputs, *roles.inputs, *roles.arrays.values()]
    named = dict(reading.value_metadata)
    concrete = [*reading.operand_metadata, *[named[name] for name in roles.arrays]]
    with Trace() as trace:
        symbolic = {
            number: symbolic_metadata(each, trace) for number, each in sorted(zip(numbers, concrete, strict=True))
        }
        named |= {name: symbolic[number] for name, number in roles.arrays.items()}
        operands = [symbolic[number] for number in (*roles.outputs, *roles.inputs)]
        prepared = request.prepare(arguments_of(len(roles.outputs), named.items(), operands), *request.options)
        if prepared and not is_native(prepared, roles):
            return None
        writer = LaunchWriter.of(prepared, roles, constants, TEMPLATE_BUDGET)
    return template_of(writer.words, trace, writer.program), writer.objects


def symbolic_metadata(metadata: Metadata, trace: Trace) -> Metadata:
    """Replace an operand's sizes by new inputs of the trace, in the order in which the entry point reads them."""
    library, held, shape, strides = metadata
    if isinstance(held, Layout):
        return library, layout_with(structure_of(held), iter(_inputs(trace, sizes_of(held)))), None, None
    return library, held, tuple([trace.input(size, low=0) for size in shape]), _inputs(trace, strides)


def _inputs(trace: Trace, values: Sequence[int]) -> tuple[Any, ...]:
    return tuple(map(trace.input, values))
