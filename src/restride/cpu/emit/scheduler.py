"""The run-time scheduler, which turns a nest of loops into a call of a tile kernel. See `plan.map.kernel_sets`.

    i64 schedule(i64 *program, Nest *nest, i64 end)

It writes the kernel's arguments `end` words after the program's start, and answers the position after them. The
arguments are those that `cpu.tables` writes for a planned step.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.cpu.abi import (
    ANY_STEP,
    CallRecord,
    Header,
    KernelSetHeader,
    MemberRecord,
    Nest,
    OuterLoop,
    Phase,
    TileArguments,
)
from restride.cpu.emit.function import Function, Pointer, Variable
from restride.cpu.emit.values import I64, PTR, Value
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.kernel_sets import MAX_TABLE_GOAL
from restride.nests.loops import DST

_MAX_LOOPS = 64  # of more than one step, since their product fits a word
_MAX_ENTRIES = 2 * MAX_TABLE_GOAL  # of one operand in the table of one side, which may exceed its goal
_REPEATED_ELEMENTS = 4096  # A cache block whose tile has one column repeats its rows up to about this size.


def max_words(operands: Value) -> Value:
    """Return the most words that scheduling one nest writes."""
    loops = (_MAX_LOOPS + 1) * (len(OuterLoop._fields) + operands)
    return len(TileArguments._fields) + loops + operands + 2 * _MAX_ENTRIES * (operands + 1)


class _Side(NamedTuple):
    """The loops along the rows, or along the columns, of a cache block."""

    steps: Pointer  # that the member wants of each operand
    tile: Value  # the tile's extent
    loops: Pointer  # their numbers, fastest first
    loop_count: Variable
    volume: Variable
    is_open: Variable


class _Scheduler:
    def __init__(self, f: Function) -> None:
        self._f = f
        self._program, self._nest_words = Pointer(f.arguments[0]), Pointer(f.arguments[1])
        self._nest = self._nest_words.record(Nest)
        self._kernel_entry = self._program + self._program.record(Header).kernels + self._nest.kernel
        self._kernel_set_words = Pointer(self._kernel_entry.to(PTR)[0])
        self._kernel_set = self._kernel_set_words.record(KernelSetHeader)
        self._operands: Value = self._kernel_set.operands
        self._origin: Pointer = self._nest_words + len(Nest._fields)
        self._loop_count = f.variable(0)
        self._chunks = f.local(I64, _MAX_LOOPS)  # each loop's steps within a cache block, or 0 if it is outside

    def emit(self) -> None:
        f = self._f
        self._sort_loops()
        self._merge_loops()
        number = f.variable(0)
        with f.forever():
            words = len(MemberRecord._fields) + 2 * self._operands
            record = self._kernel_set_words + len(KernelSetHeader._fields) + number.value * words
            member = record.record(MemberRecord)
            rows = self._side(record + len(MemberRecord._fields), member.rows)
            cols = self._side(rows.steps + self._operands, member.cols)
            self._grow(member, rows, cols)
            with f.when((rows.volume.value >= member.rows) & (cols.volume.value >= member.cols)):
                f.finish(self._write_call(number.value, record, rows, cols))
            number.value += 1
        f.builder.unreachable()

    def _loop(self, number: Value | int) -> Pointer:
        """Return a loop's size, which each operand's stride follows."""
        return self._origin + self._operands + (self._operands + 1) * number

    def _sort_loops(self) -> None:
        """Drop the loops of one step, turn all forward in the destination, and sort them by their strides there."""
        f, count = self._f, self._loop_count
        with f.loop(0, self._nest.loops) as number:
            loop = self._loop(number)
            with f.when(loop[0] < 1):
                f.finish(f.arguments[2])  # The call keeps its 0 items.
            with f.when(loop[0] > 1):
                with f.when(loop[1 + DST] < 0), f.loop(0, self._operands) as k:
                    self._origin[k] += (loop[0] - 1) * loop[1 + k]
                    loop[1 + k] = 0 - loop[1 + k]
                with f.when(count.value < number):
                    self._swap(self._loop(count.value), loop)
                at = f.variable(count.value)
                with f.forever() as leave_if:
                    leave_if(at.value.equals(0))
                    inner, outer = self._loop(at.value - 1), self._loop(at.value)
                    leave_if(inner[1 + DST] <= outer[1 + DST])
                    self._swap(inner, outer)
                    at.value -= 1
                count.value += 1

    def _swap(self, first: Pointer, second: Pointer) -> None:
        with self._f.loop(0, self._operands + 1) as k:
            first[k], second[k] = second[k], first[k]

    def _merge_loops(self) -> None:
        """Merge each loop that carries on from the one before it in every operand."""
        f = self._f
        kept = f.variable(self._loop_count.value.min(1))
        with f.loop(1, self._loop_count.value) as number:
            inner, outer = self._loop(kept.value - 1), self._loop(number)
            difference = f.variable(0)
            with f.loop(1, self._operands + 1) as k:
                difference.value |= outer[k] ^ inner[0] * inner[k]
            with f.when(difference.value.equals(0)):
                inner[0] *= outer[0]
            with f.when(difference.value.differs(0)):
                with f.when(kept.value < number):
                    self._swap(self._loop(kept.value), outer)
                kept.value += 1
        self._loop_count.value = kept.value

    def _side(self, steps: Pointer, tile: Value) -> _Side:
        f = self._f
        return _Side(steps, tile, f.local(I64, _MAX_LOOPS), f.variable(0), f.variable(1), f.variable(1))

    def _grow(self, member: MemberRecord[Value], rows: _Side, cols: _Side) -> None:
        """Give loops to both sides. A transposing tile's sides take turns, since a loop may suit either."""
        f = self._f
        with f.loop(0, self._loop_count.value) as number:
            self._chunks[number] = 0
        transposes = member.cols > 1
        with f.forever() as leave_if:
            rows_open, cols_open = rows.is_open.value > 0, cols.is_open.value > 0
            leave_if(~rows_open & (~cols_open | (rows.volume.value < member.rows)))
            is_rows_turn = rows_open & (~transposes | ~cols_open | (rows.volume.value <= cols.volume.value))
            with f.when(is_rows_turn):
                self._take_loop(rows, member.row_goal)
            with f.when(~is_rows_turn):
                repeats = (f.constant(_REPEATED_ELEMENTS) // rows.volume.value).min(member.col_goal)
                self._take_loop(cols, transposes.select(member.col_goal, repeats))
                leave_if((cols.is_open.value < 1) & (cols.volume.value < member.cols))

    def _take_loop(self, side: _Side, goal: Value) -> None:
        """Add the next loop that suits a side, or as many of its steps as reach the goal. Otherwise close the side."""
        f, volume = self._f, side.volume.value
        side.is_open.value = f.constant(0)
        number = f.variable(0)
        with f.when(volume < goal), f.forever() as leave_if:
            leave_if(number.value >= self._loop_count.value)
            loop = self._loop(number.value)
            misfit = f.variable(self._chunks[number.value])
            with f.loop(0, self._operands) as k:
                step = side.steps[k]
                misfit.value |= step.equals(ANY_STEP).select(0, loop[1 + k] ^ step * volume)
            with f.when(misfit.value.equals(0)):
                size = loop[0]
                chunk = f.variable(size)
                with f.when(size * volume * 2 > goal * 3):  # A loop that nearly fits is not worth cutting.
                    blocks = _ceil_div(size, _ceil_div(goal, volume))
                    granule = volume.equals(1).select(side.tile, 1)
                    chunk.value = (_ceil_div(_ceil_div(size, blocks), granule) * granule).min(size)
                self._chunks[number.value] = chunk.value
                side.loops[side.loop_count.value] = number.value
                side.loop_count.value += 1
                side.volume.value = volume * chunk.value
                side.is_open.value = chunk.value.equals(size).resized(64)
            leave_if(misfit.value.equals(0))
            number.value += 1

    def _write_call(self, number: Value, record: Pointer, rows: _Side, cols: _Side) -> Value:
        f, nest, member = self._f, self._nest, record.record(MemberRecord)
        start: Value = f.arguments[2]
        arguments = self._program + start
        at = f.variable(len(TileArguments._fields))
        items, indexed = f.variable(1), f.variable(0)

        def outer_loop(blocks: Value, chunk: Value, last: Value, strides: Pointer | None) -> None:
            (arguments + at.value).write(OuterLoop(blocks, chunk, last))
            with f.loop(0, self._operands) as k:
                arguments[at.value + len(OuterLoop._fields) + k] = 0 if strides is None else strides[k]
            at.value += len(OuterLoop._fields) + self._operands
            items.value *= blocks

        def slices_loop(chunk: Value) -> None:
            indexed.value = at.value
            outer_loop(_ceil_div(nest.slices, chunk), chunk, nest.slices - chunk, None)

        are_slices_inner = nest.block_slices > 0
        with f.when(are_slices_inner):
            slices_loop(nest.block_slices)
        with f.loop(0, self._loop_count.value) as k:
            size, chunk = self._loop(k)[0], self._chunks[k].max(1)
            with f.when(chunk < size):
                outer_loop(_ceil_div(size, chunk), chunk, size - chunk, self._loop(k) + 1)
        with f.when((nest.slices > 0) & ~are_slices_inner):
            slices_loop(f.constant(1))
        at_origins = at.value
        with f.loop(0, self._operands) as k:
            arguments[at_origins + k] = self._origin[k]
        at_rows = at.value = at_origins + self._operands

        is_bulk, is_staged = member.is_bulk > 0, self._kernel_set.staged_bytes > 0
        with f.when(~is_bulk):
            at.value += self._write_table(arguments + at_rows, rows)
        at_cols = at.value
        at.value += self._write_table(arguments + at_cols, cols)
        at_lines = at.value
        with f.when(is_staged):
            self._redirect_to_buffer(arguments + at_cols, arguments + at_lines, rows, cols)
            at.value += cols.volume.value
        head = TileArguments(
            outer=f.constant(len(TileArguments._fields)),
            origins=at_origins,
            rows=at_rows,
            cols=at_cols,
            lines=at_lines,
            segments=is_bulk.select(at_cols, at_lines),  # In bulk, the columns' table has both offsets of each run.
            end=at.value,
            cache_blocks=items.value,
            segment_length=rows.volume.value,
            segment_pitch=rows.volume.value,
            stays=f.constant(0),
            indexed=indexed.value,
            prefetch_distance=f.constant(1),
        )
        arguments.write(head)

        call = self._program + nest.call
        call[CallRecord._fields.index("arguments")] = start - nest.call
        call[CallRecord._fields.index("items")] = items.value
        with f.when(nest.phase > 0):
            self._program[nest.phase + Phase._fields.index("items")] += items.value
        is_one_block = ((nest.slices > 0) & items.value.equals(nest.slices)).resized(64)
        self._nest_words[Nest._fields.index("choice")] = 2 * number + is_one_block
        return start + at.value

    def _write_table(self, table: Pointer, side: _Side) -> Value:
        """Write a side's table, as `tables.offset_table` does, and return its length."""
        f, volume = self._f, side.volume.value
        tiles = _ceil_div(volume, side.tile)
        width = f.variable(0)
        with f.loop(0, self._operands) as k:
            width.value += side.steps[k].equals(ANY_STEP).select(side.tile, 1)
        column = f.variable(0)
        with f.loop(0, self._operands) as k:
            step = side.steps[k]
            with f.when(step.differs(ANY_STEP)):
                with f.loop(0, tiles) as tile:
                    table[tile * width.value + column.value] = (tile * side.tile).min(volume - side.tile) * step
                column.value += 1
            with f.when(step.equals(ANY_STEP)):
                offsets = self._offsets(side, k)
                with f.loop(0, tiles) as tile:
                    first = offsets + (tile * side.tile).min(volume - side.tile)  # The last tile moves back.
                    entry = table + tile * width.value + column.value
                    with f.loop(0, side.tile) as lane:
                        entry[lane] = first[lane]
                column.value += side.tile
        return tiles * width.value

    def _offsets(self, side: _Side, operand: Value | int) -> Pointer:
        """Return an operand's offset at every step along a side."""
        f = self._f
        offsets, known = f.local(I64, _MAX_ENTRIES), f.variable(1)
        offsets[0] = 0
        with f.loop(0, side.loop_count.value) as level:
            number = side.loops[level]
            stride, count = self._loop(number)[1 + operand], known.value * self._chunks[number]
            with f.when(known.value.equals(1)), f.loop(1, count) as at:
                offsets[at] = at * stride
            with f.when(known.value > 1), f.loop(known.value, count) as at:
                offsets[at] = offsets[at - known.value] + stride
            known.value = count
        return offsets

    def _redirect_to_buffer(self, table: Pointer, segments: Pointer, rows: _Side, cols: _Side) -> None:
        """Make the tiles write each column after the last in a buffer, and list where the columns then go."""
        f, count = self._f, cols.volume.value
        offsets = self._offsets(cols, DST)
        with f.loop(0, count) as col:
            segments[col] = offsets[col]
        tiles = _ceil_div(count, cols.tile)
        width = (segments.as_integer() - table.as_integer() >> 3) // tiles
        with f.loop(0, tiles) as tile, f.loop(0, cols.tile) as lane:
            table[tile * width + lane] = ((tile * cols.tile).min(count - cols.tile) + lane) * rows.volume.value
        nbytes = self._nest.buffer_bytes + rows.volume.value * count * self._kernel_set.staged_bytes
        scratch = self._program + Header._fields.index("scratch_bytes")
        scratch[0] = scratch[0].max(nbytes + (LINE - 1) & -LINE)


def emit_scheduler(f: Function) -> None:
    _Scheduler(f).emit()


def _ceil_div(number: Value, divisor: Value) -> Value:
    return (number + divisor - 1) // divisor
