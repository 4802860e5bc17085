"""A tile kernel's loops: over cache blocks, and within a cache block over the tables of its rows and columns."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate

from restride.cpu.abi import SKIPPED, OuterLoop, TileArguments, entry_widths
from restride.cpu.emit.cursors import Cursor, cursor_at
from restride.cpu.emit.function import Function, Pointer, Variable
from restride.cpu.emit.map.evaluator import TileEvaluator
from restride.cpu.emit.map.flush import emit_flush, prefetch_ends
from restride.cpu.emit.map.operands import TileOperand, Write
from restride.cpu.emit.map.stores import Stores
from restride.cpu.emit.map.tile import elements_of, emit_tile, is_real
from restride.cpu.emit.values import PTR, Value
from restride.cpu.plan.kernels import TileKernel
from restride.nests.loops import DST, SRC


def emit_tile_kernel(f: Function, kernel: TileKernel) -> None:
    words, first, stop, slots, numbers, scratch, _ = f.arguments
    tables, mapping = Pointer(words), kernel.map
    arguments = tables.record(TileArguments)

    addresses = [Pointer(slots, PTR)[k] for k in range(len(mapping.operands))]
    arrays = [
        cursor_at(Pointer(at), mapping.type_of(name)) for at, name in zip(addresses, mapping.operands, strict=True)
    ]
    is_packed = kernel.staged and kernel.accesses[DST].paired
    stage = cursor_at(Pointer(scratch), mapping.dst if is_packed else mapping.dst.stored_as_bytes)
    convert, stores = TileEvaluator(f, kernel, Pointer(numbers)), Stores(f, kernel)

    located = functools.partial(_located, f, kernel, tables, Pointer(slots, PTR))
    following = [f.variable(offset) for offset in located(first)]
    with f.loop(first, stop) as cache_block:
        here = [offset.value for offset in following]
        bases = [start + offset for start, offset in zip(arrays, here, strict=True)]
        ahead = located((cache_block + 1).min(arguments.cache_blocks - 1))
        for variable, offset in zip(following, ahead, strict=True):
            variable.value = offset
        if kernel.one_cache_block:
            ahead = located((cache_block + arguments.prefetch_distance).min(arguments.cache_blocks - 1))
        with _unless_passed_over(f, kernel, tables, Pointer(slots, PTR), cache_block):
            if kernel.bulk:
                _emit_runs(f, kernel, tables, arguments, bases, arrays[SRC] + ahead[SRC])
            else:
                stays = arguments.stays.differs(0)
                starts = {k: arrays[k] + stays.select(here[k], ahead[k]) for k in kernel.prefetches}
                nexts = [start.bytes for k, start in starts.items() for _ in range(kernel.lines_per_tile(k))]
                stores.ahead = (arrays[DST] + ahead[DST]).bytes.as_integer() - bases[DST].bytes.as_integer()
                with _staging(f, kernel, tables, arguments, bases[DST], stage) as dst:
                    _emit_cache_block(f, kernel, tables, arguments, [dst, *bases[1:]], nexts, convert, stores.write)
    stores.finish()
    f.finish()


def _located(f: Function, kernel: TileKernel, tables: Pointer, slots: Pointer, cache_block: Value) -> list[Value]:
    """As `_locate`, with what an indexed kernel looks up."""
    arguments, types = tables.record(TileArguments), [*map(kernel.map.type_of, kernel.map.operands)]
    if not kernel.indexed:
        return _locate(f, tables, arguments.outer, arguments.origins, cache_block, len(types))
    offsets, nibbles = _within_slice(f, kernel, tables, slots, cache_block)
    return [offsets[k] + nibbles[k].signed_shift(dtype.bits.bit_length() - 3) for k, dtype in enumerate(types)]


def _within_slice(
    f: Function, kernel: TileKernel, tables: Pointer, slots: Pointer, cache_block: Value
) -> tuple[list[Value], Pointer]:
    """Return each operand's offset within the cache block's slice, and that slice's entry in the launcher's table."""
    arguments = tables.record(TileArguments)
    operands = len(kernel.map.operands)
    step = f.variable(cache_block)
    if kernel.one_cache_block:
        offsets = [tables[arguments.origins + k] for k in range(operands)]
    else:
        offsets = _locate(
            f, tables, arguments.outer, arguments.origins, cache_block, operands, (arguments.indexed, step)
        )
    return offsets, Pointer(slots[operands]) + step.value * 2


def _unless_passed_over(
    f: Function, kernel: TileKernel, tables: Pointer, slots: Pointer, cache_block: Value
) -> AbstractContextManager[None]:
    """Run the body only if the cache block lies in one of `kernel.slices`."""
    if kernel.slices == "all":
        return nullcontext()
    _, entry = _within_slice(f, kernel, tables, slots, cache_block)
    is_skipped = entry[SRC].equals(SKIPPED)
    return f.when(is_skipped if kernel.slices == "skipped" else ~is_skipped)


def _locate(
    f: Function,
    tables: Pointer,
    outer: Value,
    origins: Value,
    cache_block: Value,
    operands: int,
    told: tuple[Value, Variable] | None = None,
) -> list[Value]:
    """Each operand's offset at a cache block's start. `told` is where one loop lies, and a variable for its step."""
    rest, offsets = f.variable(cache_block), [f.variable(0) for _ in range(operands)]
    with f.loop(outer, origins, len(OuterLoop._fields) + operands) as at:
        loop, strides = (tables + at).record(OuterLoop), tables + at + len(OuterLoop._fields)
        step = (rest.value % loop.cache_blocks * loop.chunk).min(loop.last)
        rest.value //= loop.cache_blocks
        if told:
            told[1].value = at.equals(told[0]).select(step, told[1].value)
        for operand, offset in enumerate(offsets):
            offset.value += step * strides[operand]
    origin = tables + origins + rest.value * operands
    return [origin[operand] + offset.value for operand, offset in enumerate(offsets)]


def _emit_runs(
    f: Function,
    kernel: TileKernel,
    tables: Pointer,
    arguments: TileArguments[Value],
    bases: Sequence[Cursor],
    next_src: Cursor,
) -> None:
    if kernel.non_temporal:
        with f.loop(arguments.segments, arguments.end, 2) as at:
            prefetch_ends(f, bases[DST] + tables[at + DST], arguments.segment_length)
    with f.loop(arguments.segments, arguments.end, 2) as at:
        dst, src = tables[at + DST], tables[at + SRC]
        ahead = (next_src + src).bytes if kernel.prefetches else None
        emit_flush(
            f,
            bases[DST] + dst,
            bases[SRC] + src,
            arguments.segment_length,
            non_temporal=kernel.non_temporal,
            ahead=ahead,
        )


@contextmanager
def _staging(
    f: Function, kernel: TileKernel, tables: Pointer, arguments: TileArguments[Value], dst: Cursor, stage: Cursor
) -> Iterator[Cursor]:
    """Gives where the tiles are to write, and afterwards flushes that if it is the buffer."""
    segments, length = (arguments.segments, arguments.end), arguments.segment_length
    if kernel.staged and kernel.non_temporal:
        with f.loop(*segments) as at:
            prefetch_ends(f, dst + tables[at], length)
    yield stage if kernel.staged else dst
    if kernel.staged:
        with f.loop(*segments) as at:
            staged = stage + (at - arguments.segments) * arguments.segment_pitch
            emit_flush(f, dst + tables[at], staged, length, non_temporal=kernel.non_temporal)


def _emit_cache_block(
    f: Function,
    kernel: TileKernel,
    tables: Pointer,
    arguments: TileArguments[Value],
    bases: Sequence[Cursor],
    nexts: Sequence[Pointer],
    convert: TileEvaluator,
    write: Write,
) -> None:
    tile, accesses = kernel.tile, kernel.accesses
    row_starts = [0, *accumulate(entry_widths([access.rows for access in accesses], tile.rows))]
    col_starts = [0, *accumulate(entry_widths([access.cols for access in accesses], tile.cols))]
    over_rows = arguments.rows, arguments.cols, row_starts[-1]
    over_cols = arguments.cols, arguments.lines, col_starts[-1]
    outer, inner = (over_rows, over_cols) if kernel.cols_inner else (over_cols, over_rows)
    real = [element for element in elements_of(tile) if is_real(element, kernel)]
    line = f.variable(arguments.lines)
    with f.loop(*outer) as slow, f.loop(*inner) as fast:
        row, col = (tables + slow, tables + fast) if kernel.cols_inner else (tables + fast, tables + slow)
        for ahead, start in enumerate(nexts):
            (start + (tables + line.value)[ahead]).prefetch()
        line.value += len(nexts)
        operands = [
            TileOperand(f, bases[k], access, real, row + row_starts[k], col + col_starts[k], write)
            for k, access in enumerate(accesses)
        ]
        emit_tile(f, kernel, operands, convert)
