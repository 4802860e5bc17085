"""The built-in function that expands a nest of loops as a table of offsets. `cpu.tables.offset_table` explains it."""

from __future__ import annotations

from restride.cpu.abi import WORD_BYTES
from restride.cpu.emit.function import Pointer
from restride.cpu.emit.python import Builtin, Object
from restride.cpu.emit.values import PTR, VOID, Value
from restride.nests.loops import DST, Loop

SIZE, STRIDES, PAD, TABLE = map(Loop._fields.index, ("size", "strides", "pad", "table"))


def emit_offset_table(f: Builtin) -> None:
    along, repeats, side, widths = f.argument(0), f.argument(1), f.argument(2).integer(), f.argument(3)
    steps, turns, record = _volume(f, along), _volume(f, repeats), f.variable(0)
    with f.loop(0, widths.length()) as operand:
        record.value += widths[operand].integer()
    tiles = (steps + side - 1) // side
    offsets = f.allocate((steps + turns) * WORD_BYTES)
    table, bases = (
        f.call("PyBytes_FromStringAndSize", PTR, 0, turns * tiles * record.value * WORD_BYTES),
        offsets + steps,
    )
    with f.when(Pointer(table).as_integer().differs(0)):
        words, column = Object(f, table).words(), f.variable(0)
        with f.loop(0, widths.length()) as operand:
            _flatten(f, along, operand, offsets)
            _flatten(f, repeats, operand, bases)
            width = widths[operand].integer()
            with f.loop(0, turns) as turn, f.loop(0, tiles) as tile, f.loop(0, width) as lane:
                first = (tile * side).min(steps - side)  # the last tile moves back
                words[(turn * tiles + tile) * record.value + column.value + lane] = bases[turn] + offsets[first + lane]
            column.value += width
    f.call("PyMem_RawFree", VOID, offsets)
    f.finish(table)


def _volume(f: Builtin, nest: Object) -> Value:
    volume = f.variable(1)
    with f.loop(0, nest.length()) as k:
        volume.value *= nest[k][SIZE].integer() + nest[k][PAD].integer()
    return volume.value


def _flatten(f: Builtin, nest: Object, operand: Value, offsets: Pointer) -> None:
    """As `loops.nest_offsets` does: each further loop repeats all the offsets so far, once for each of its steps."""
    offsets[0], known = 0, f.variable(1)
    with f.loop(0, nest.length()) as k:
        loop = nest[k]
        size, stride, is_tabled = loop[SIZE].integer(), loop[STRIDES][operand].integer(), loop[TABLE].length() > 0
        steps = size + loop[PAD].integer()
        with f.loop(1, steps) as step:
            moved = f.variable(operand.equals(DST).select(step, step.min(size - 1)) * stride)
            with f.when(is_tabled):
                moved.value = loop[TABLE][operand][step].integer()
            with f.loop(0, known.value) as at:
                offsets[step * known.value + at] = offsets[at] + moved.value
        known.value *= steps
