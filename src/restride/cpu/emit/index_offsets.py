"""The runner's first step for a take or a put: check the indices, and fill the table of `cpu.index_rules`."""

from __future__ import annotations

from collections.abc import Iterator

from restride.cpu.abi import SKIPPED, IndexRule
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I8, Value, integer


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

    with f.when(~is_put & ~is_blocked):  # One pass will do, and it needs no division.
        dst_stride, src_stride = dst_blocks[1], src_blocks[1]
        for k, index in _checked_indices(f, rule, indices):
            write_entry(k, index, k * dst_stride, index * src_stride)
        f.finish(f.constant(-1))

    for k, index in _checked_indices(f, rule, indices):
        table[k * 2] = index
    with f.when(is_put):
        _refuse_repeats(f, table, rule.length)
    with f.loop(0, rule.length) as k:
        index = table[k * 2]
        dst_offset = _blocked_offset(f, dst_blocks, rule.dst_words, is_put.select(index.max(0), k))
        src_offset = _blocked_offset(f, src_blocks, rule.src_words, is_put.select(k, index.max(0)))
        write_entry(k, index, dst_offset, src_offset)
    f.finish(f.constant(-1))


def _checked_indices(f: Function, rule: IndexRule[Value], indices: Pointer) -> Iterator[tuple[Value, Value]]:
    """Loop over the positions and the indices, wrapping negative ones. Return at one that is out of range."""
    for bits in (8, 16, 32, 64):
        with f.when(rule.bits.equals(bits)), f.loop(0, rule.length) as k:
            raw = (indices + k * rule.stride).to(integer(bits))[0]
            index = f.variable(rule.signed.differs(0).select(raw.resized(64, signed=True), raw.resized(64)))
            with f.when(~rule.size.unsigned_greater(index.value)):  # It is negative, or too large.
                f.finish_if((index.value < rule.least) | (index.value >= rule.size), k)
                index.value += rule.wrap
            yield k, index.value


def _refuse_repeats(f: Function, table: Pointer, length: Value) -> None:
    """Return at the first repeated index. A bitmap of slices follows the table; only its used words are cleared."""
    seen = table + length * 2
    with f.loop(0, length) as k:
        seen[table[k * 2].max(0) >> 6] = 0
    with f.loop(0, length) as k, f.when(table[k * 2] >= 0):  # A skipped index may repeat.
        word = seen + (table[k * 2] >> 6)
        bit = f.constant(1) << (table[k * 2] & 63)
        with f.when((word[0] & bit).differs(0)):
            f.finish(k)
        word[0] |= bit


def _blocked_offset(f: Function, blocks: Pointer, word_count: Value, index: Value) -> Value:
    """Return the offset of an index along an axis whose blocks are given as sizes and strides, innermost first."""
    quotient = f.variable(index)
    offset = f.variable(0)
    with f.loop(0, word_count - 2, 2) as word:
        offset.value += quotient.value % blocks[word] * blocks[word + 1]
        quotient.value //= blocks[word]
    return offset.value + quotient.value * blocks[word_count - 1]
