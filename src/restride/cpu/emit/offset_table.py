"""The built-in function that expands a loop nest into a table of offsets. `cpu.tables.offset_table` explains it."""

from __future__ import annotations

from restride.cpu.abi import WORD_BYTES
from restride.cpu.emit.function import Pointer
from restride.cpu.emit.python import Builtin, Object, new_bytes
from restride.cpu.emit.values import VOID, Value
from restride.nests.loops import DST, Loop

# The emitted code reads each `Loop` as a Python tuple, whose fields are at these positions.
_SIZE, _STRIDES, _PAD, _TABLE = map(Loop._fields.index, ("size", "strides", "pad", "table"))


def emit_offset_table(f: Builtin) -> None:
    """Emit `offset_table(along, repeats, side, widths)`, which returns bytes."""
    along = f.argument(0)
    repeats = f.argument(1)
    side = f.argument(2).integer()
    widths = f.argument(3)
    step_count = _volume(f, along)
    repeat_count = _volume(f, repeats)
    entry_words = f.variable(0)
    with f.loop(0, widths.length()) as operand:
        entry_words.value += widths[operand].integer()
    tile_count = (step_count + side - 1) // side
    step_offsets = f.allocate((step_count + repeat_count) * WORD_BYTES)
    table = new_bytes(f, None, repeat_count * tile_count * entry_words.value)
    repeat_offsets = step_offsets + step_count
    with f.when(~table.is_null):  # Otherwise Python has already raised MemoryError.
        words = table.words()
        field = f.variable(0)  # the position of this operand's offsets within an entry
        with f.loop(0, widths.length()) as operand:
            _write_nest_offsets(f, along, operand, step_offsets)
            _write_nest_offsets(f, repeats, operand, repeat_offsets)
            width = widths[operand].integer()
            with f.loop(0, repeat_count) as repeat, f.loop(0, tile_count) as tile, f.loop(0, width) as lane:
                first_step = (tile * side).min(step_count - side)  # The last tile moves back to overlap its neighbour.
                offset = repeat_offsets[repeat] + step_offsets[first_step + lane]
                words[(repeat * tile_count + tile) * entry_words.value + field.value + lane] = offset
            field.value += width
    f.call("PyMem_RawFree", VOID, step_offsets)
    f.finish(table.address)


def _volume(f: Builtin, nest: Object) -> Value:
    volume = f.variable(1)
    with f.loop(0, nest.length()) as k:
        volume.value *= nest[k][_SIZE].integer() + nest[k][_PAD].integer()
    return volume.value


def _write_nest_offsets(f: Builtin, nest: Object, operand: Value, offsets: Pointer) -> None:
    """Write what `loops.nest_offsets` would return. Each loop repeats all offsets so far, once for each step."""
    count = f.variable(1)
    offsets[0] = 0
    with f.loop(0, nest.length()) as k:
        loop = nest[k]
        size = loop[_SIZE].integer()
        stride = loop[_STRIDES][operand].integer()
        has_table = loop[_TABLE].length() > 0
        steps = size + loop[_PAD].integer()
        with f.loop(1, steps) as step:
            # In the padding, an input stays at its last element.
            step_offset = f.variable(operand.equals(DST).select(step, step.min(size - 1)) * stride)
            with f.when(has_table):
                step_offset.value = loop[_TABLE][operand][step].integer()
            with f.loop(0, count.value) as inner:
                offsets[step * count.value + inner] = offsets[inner] + step_offset.value
        count.value *= steps
