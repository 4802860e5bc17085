"""The runner's first step for a take or a put: check the indices, and fill the table of `cpu.index_rules`."""

from __future__ import annotations

from collections.abc import Iterator

from restride.cpu.abi import SKIPPED, WORD_BYTES, IndexRule
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I1, I8, I32, I64, PTR, Value, call, integer

_CLEARED_WORDS = 8  # Clearing so many words of a bitmap in bulk takes as long as another pass takes for one index.


def emit_index_offsets(f: Function) -> None:
    """Emit `index_offsets(rule, indices, table)`, which returns the position of an invalid index, or else -1."""
    words = Pointer(f.arguments[0])
    indices = Pointer(f.arguments[1], I8)
    table = Pointer(f.arguments[2])
    rule = words.record(IndexRule)
    dst_blocks = words + len(IndexRule._fields)
    src_blocks = dst_blocks + rule.dst_words
    is_put = rule.puts.differs(0)
    is_blocked = rule.dst_words + rule.src_words > 4

    def write_entry(k: Value, index: Value, dst_offset: Value, src_offset: Value) -> None:
        (table + k * 2).write([dst_offset, (index < 0).select(SKIPPED, src_offset)])

    # A put marks each slice that it names in a bitmap, which follows the table. A sparse put clears only the words
    # that it will use, and so needs its indices first.
    seen = table + rule.length * 2
    bitmap_words = (rule.size >> 6) + 1
    is_sparse = is_put & (bitmap_words > rule.length * _CLEARED_WORDS)
    with f.when(is_put & ~is_sparse):
        f.call("memset", PTR, seen, f.constant(0, I32), bitmap_words * WORD_BYTES)

    with f.when(~is_blocked & ~is_sparse):  # One pass will do, and it needs no division.
        dst_stride, src_stride = dst_blocks[1], src_blocks[1]
        with f.when(is_put):
            for k, index in _checked_indices(f, rule, indices):
                _refuse_repeat(f, seen, k, index)
                write_entry(k, index, index.max(0) * dst_stride, k * src_stride)
            f.finish(f.constant(-1))
        done = _take_by_vectors(f, rule, indices, table, (dst_stride, src_stride))
        for k, index in _checked_indices(f, rule, indices, start=done):
            write_entry(k, index, k * dst_stride, index * src_stride)
        f.finish(f.constant(-1))

    for k, index in _checked_indices(f, rule, indices):
        table[k * 2] = index
        with f.when(is_sparse):
            seen[index.max(0) >> 6] = 0
    with f.loop(0, rule.length) as k:
        index = table[k * 2]
        with f.when(is_put):
            _refuse_repeat(f, seen, k, index)
        dst_offset = _blocked_offset(f, dst_blocks, rule.dst_words, is_put.select(index.max(0), k))
        src_offset = _blocked_offset(f, src_blocks, rule.src_words, is_put.select(k, index.max(0)))
        write_entry(k, index, dst_offset, src_offset)
    f.finish(f.constant(-1))


def _take_by_vectors(
    f: Function, rule: IndexRule[Value], indices: Pointer, table: Pointer, strides: tuple[Value, Value]
) -> Value:
    """Fill a take's table for as long as whole vectors of dense indices are in range, and return how far that got."""
    dst_stride, src_stride = strides
    lanes = f.target.vector_bytes // WORD_BYTES
    done = f.variable(0)
    for bits in (32, 64):
        is_dense = rule.bits.equals(bits) & rule.stride.equals(bits // 8)
        with f.when(is_dense), f.forever() as leave_if:
            k = done.value
            leave_if(k + lanes > rule.length)
            index = (indices.to(integer(bits)) + k).load(lanes).resized(64, signed=True)
            is_inside = (index >= 0) & (index < rule.size)
            leave_if(~call(f.builder, f"llvm.vector.reduce.and.v{lanes}i1", I1, is_inside))
            dst_offsets = f.constants(range(lanes), I64) * dst_stride + k * dst_stride
            pairs = [lane + half for lane in range(lanes) for half in (0, lanes)]
            (table + k * 2).store(dst_offsets.shuffled(pairs, index * src_stride))
            done.value += lanes
    return done.value


def _checked_indices(
    f: Function, rule: IndexRule[Value], indices: Pointer, start: Value | int = 0
) -> Iterator[tuple[Value, Value]]:
    """Loop over the positions and the indices, wrapping negative ones. Return at one that is out of range."""
    for bits in (8, 16, 32, 64):
        with f.when(rule.bits.equals(bits)), f.loop(start, rule.length) as k:
            raw = (indices + k * rule.stride).to(integer(bits))[0]
            index = f.variable(rule.signed.differs(0).select(raw.resized(64, signed=True), raw.resized(64)))
            with f.when(~rule.size.unsigned_greater(index.value)):  # It is negative, or too large.
                f.finish_if((index.value < rule.least) | (index.value >= rule.size), k)
                index.value += rule.wrap
            yield k, index.value


def _refuse_repeat(f: Function, seen: Pointer, position: Value, index: Value) -> None:
    """Mark a slice in the bitmap, or return the index's position if it is marked. A skipped index may repeat."""
    with f.when(index >= 0):
        word = seen + (index >> 6)
        bit = f.constant(1) << (index & 63)
        f.finish_if((word[0] & bit).differs(0), position)
        word[0] |= bit


def _blocked_offset(f: Function, blocks: Pointer, word_count: Value, index: Value) -> Value:
    """Return the offset of an index along an axis whose blocks are given as sizes and strides, innermost first."""
    quotient = f.variable(index)
    offset = f.variable(0)
    with f.loop(0, word_count - 2, 2) as word:
        offset.value += quotient.value % blocks[word] * blocks[word + 1]
        quotient.value //= blocks[word]
    return offset.value + quotient.value * blocks[word_count - 1]
